import re

import pytest
from helpers import REPOSITORY, run_script

import picklesubmit as ps

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
SNIPPETS = {
    page.name: code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
}


@pytest.mark.parametrize("page", SNIPPETS)
def test_the_code_runs(slurm, page):
    run_script(SNIPPETS[page])
    assert not ps.sweeps()[0].failures()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            content = (page.parent / target).read_bytes().lower().replace(b" ", b"-")
            assert not anchor or f"#-{anchor}\n".encode() in content, (page.name, target, anchor)
