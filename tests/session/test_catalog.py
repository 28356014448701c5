import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import PATIENCE, run_script

import picklesubmit as ps


def test_a_name_gives_its_newest_real_sweep(local):
    dry = ps.submit_array(abs, [-1], name="tune", dry_run=True)
    assert ps.load("tune").folder == dry.folder
    old, new = local(abs, [-2], name="tune"), local(abs, [-3], name="tune")
    others = [ps.submit_array(abs, [], name="tune", dry_run=True), local(abs, [], name="tune-more")]
    assert ps.load("tune").results(PATIENCE) == [3]
    assert [sweep.folder for sweep in ps.sweeps()] == [sweep.folder for sweep in (dry, old, new, *others)]
    for key in (old.folder, str(old.folder), old.folder.name, os.path.relpath(old.folder)):
        assert ps.load(key).folder == old.folder


def test_an_unknown_name_says_what_there_is(local):
    assert ps.sweeps() == []
    with pytest.raises(ps.PickleSubmitError, match="pass folder="):
        ps.load("tune")
    local(abs, [], name="tune", folder="elsewhere")
    with pytest.raises(ps.PickleSubmitError, match="Did you mean 'tune'"):
        ps.load("tuen", folder="elsewhere")


def test_the_folder_is_private_named_and_unseen_by_git(local):
    subprocess.run(["git", "init", "--quiet"], check=True)
    sweep = local(abs, [1], name="../a b").wait(PATIENCE)
    local(abs, [1], folder="results").wait(PATIENCE)
    Path("results/mine.txt").touch()
    assert re.fullmatch(r"\.picklesubmit/a-b-\d{8}-\d{6}-[0-9a-f]{6}", os.path.relpath(sweep.folder))
    assert (sweep.folder.stat().st_mode & 0o777, sweep.name) == (0o700, "../a b")
    assert (
        subprocess.check_output(["git", "status", "--short", "-uall"], text=True) == "?? results/mine.txt\n"
    )


def test_a_moved_folder_still_opens(local):
    local(abs, [-1]).wait(PATIENCE).folder.rename("archive")
    assert ps.load("archive").results(PATIENCE) == [1]


def test_a_newer_format_is_refused_and_spoils_no_listing(local):
    newer, usual = local(abs, []), local(abs, [])
    manifest = newer.folder / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "requires": ["teleport"]}))
    with pytest.raises(ps.PickleSubmitError, match="requires 'teleport'.*Upgrade"):
        ps.load(newer.folder)
    with pytest.warns(ps.PickleSubmitWarning, match="requires 'teleport'"):
        assert [sweep.folder for sweep in ps.sweeps()] == [usual.folder]


def test_listing_and_status_never_unpickle(local):
    class Loud:
        def __reduce__(self):
            return print, ("unpickled",)

    local(lambda _: Loud(), [Loud()]).wait(PATIENCE)
    source = "import picklesubmit as ps; [sweep] = ps.sweeps(); print(dict(sweep.status())); sweep.results()"
    assert run_script(source) == "{'done': 1}\nunpickled\n"


@pytest.mark.parametrize("time_in_name", ["as it is", "in another zone"])
def test_an_older_sweep_never_stands_in_for_one_that_cannot_be_read(local, monkeypatch, time_in_name):
    with tempfile.TemporaryDirectory() as shared:
        old, new = (local(abs, [], name="tune", folder=shared).folder for _ in range(2))
        if time_in_name == "in another zone":
            old, new = (
                path.rename(f"{shared}/tune-20200101-12000{n}-abcdef") for n, path in enumerate((old, new))
            )
        subprocess.run(["chmod", "-R", "a+rX", shared], check=True)
        new.chmod(0)
        monkeypatch.chdir(shared)
        owner = os.geteuid()
        os.seteuid(owner or 65534)  # Nothing is closed to root.
        try:
            with pytest.raises(ps.PickleSubmitError, match=f"Cannot read {new}, the newest"):
                ps.load("tune", folder=shared, trust=True)
            with pytest.raises(ps.PickleSubmitError, match=f"Cannot read {new}, the newest"):
                local(abs, [], name="tune", folder=shared, resume=True)
            with pytest.warns(ps.PickleSubmitWarning, match=new.name):
                assert [sweep.folder for sweep in ps.sweeps(shared)] == [old]
        finally:
            os.seteuid(owner)
            new.chmod(0o700)


def test_an_earlier_stage_is_found_after_the_project_has_moved(local, monkeypatch):
    os.mkdir("project")
    monkeypatch.chdir("project")
    near, far = (local(abs, [-1], folder=folder).wait(PATIENCE) for folder in (None, "runs/early"))
    local(lambda task, sweep, lr: lr, [(near[0], far, 0.5)], name="second").wait(PATIENCE)
    monkeypatch.chdir("..")
    os.rename("project", "moved")
    second = ps.load("second", folder="moved/.picklesubmit")
    table = second.to_dict()
    assert (table["task"][0].result(), table["sweep"][0].results(), table["lr"]) == (1, [1], [0.5])
    assert second[0].args[1].folder == Path("moved/runs/early", far.folder.name).absolute()
