import json
import re
from pathlib import Path

import pytest
from helpers import REPOSITORY, run_script
from images import options_for

import picklesubmit as ps
from picklesubmit.options import profiles

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/**/*.md"))]


def blocks(language):
    """Each with the text block that follows it directly, which is what it prints."""
    pattern = rf"```{language}\n(.*?)```\n(?:\n```text\n(.*?)```)?"
    return [
        pytest.param(
            code, output, id=f"{page.parent.name.replace(REPOSITORY.name, 'top')}-{page.stem}-{number}"
        )
        for page in PAGES
        if page.name != "tutorial.md"  # Its blocks are the cells that test_notebook.py runs.
        for number, (code, output) in enumerate(re.findall(pattern, page.read_text(), re.S))
    ]


@pytest.mark.parametrize(("code", "output"), blocks("python"))
@pytest.mark.usefixtures("no_warnings")
def test_the_code_runs_and_prints_what_the_page_shows(request, slurm, code, output):
    if "host=" in code:
        request.getfixturevalue("ssh").make_default()  # Its ssh config takes any name to the test's own sshd.
    if "container=" in code:
        options = options_for("apptainer", Path("train.sif").absolute())
        lines = (f"{name} = {json.dumps(value, default=str)}\n" for name, value in options.items())
        Path("picklesubmit.toml").write_text("".join(lines))
    printed = re.sub(" +\n", "\n", run_script(code))
    if output:
        assert printed == output
    shows_a_failure = '"failed": ' in code
    assert {bool(sweep.failures()) for sweep in ps.sweeps()} == {shows_a_failure}


@pytest.mark.parametrize(("text", "output"), blocks("toml"))
@pytest.mark.quick
def test_the_profiles_are_read(text, output):
    Path("picklesubmit.toml").write_text(text)
    (profile,) = re.findall(r"\[profiles\.(\w+)\]", text)
    merged = profiles.merge_with_files({"profile": profile})
    assert merged.sources[re.search(rf"\.{profile}\]\n(\w+)", text)[1]].endswith(f"[profiles.{profile}]")


@pytest.mark.quick
def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            content = (
                (page.parent / (target or page.name))
                .read_bytes()
                .lower()
                .replace(b" ", b"-")
                .translate(None, b"`',.")
            )
            assert not anchor or f"#-{anchor}\n".encode() in content, (page.name, target, anchor)


@pytest.mark.quick
def test_the_architecture_names_only_files_that_exist():
    files = [f"/{path}" for folder in ("picklesubmit", "tests") for path in (REPOSITORY / folder).rglob("*")]
    pages = (REPOSITORY / f"docs/internals/{name}.md" for name in ("architecture", "state", "packed-tasks"))
    text = "".join(page.read_text() for page in pages)
    named = re.findall(r"`([\w/]+(?:\.py|\.sh|/))`", text)
    in_a_sweep = {"submissions/0/", "used/", "notes/", "launch.sh", "helper.sh"}
    missing = {name for name in named if not any(file.endswith(f"/{name.rstrip('/')}") for file in files)}
    assert missing - {"picklesubmit/"} == in_a_sweep


@pytest.mark.quick
def test_the_index_lists_every_page_and_the_guide_stays_short():
    docs = REPOSITORY / "docs"
    listed = set(re.findall(r"\]\((.*?\.md)\)", (docs / "index.md").read_text()))
    assert listed == {str(page.relative_to(docs)) for page in docs.glob("*/*.md")}
    assert sum(len(page.read_text().split()) for page in docs.glob("guide/*.md")) <= 10_000
