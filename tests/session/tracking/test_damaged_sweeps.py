"""A sweep whose JSON is damaged fails alone, and names the file."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import PATIENCE

import picklesubmit as ps

DAMAGE = {
    "empty": lambda path: path.write_text(""),
    "missing": Path.unlink,
    "cut short": lambda path: path.write_text(path.read_text()[:30]),
    "without its keys": lambda path: path.write_text("{}"),
    "of a wrong type": lambda path: path.write_text(
        re.sub(r'"(rows|created)":', r'"\1":{},"x":', path.read_text())
    ),
    "no object": lambda path: path.write_text("[]"),
}


@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_damage_is_named_and_no_other_sweep_stands_in_or_suffers(local, is_of_first_release):
    older = local(abs, [], name="a b")
    hurt = local(abs, [-1], name="a b")
    hurt.extend(abs, [-2])
    hurt.wait(PATIENCE)
    for path in hurt.folder.glob("submissions/*/transaction.*") if is_of_first_release else ():
        path.unlink()
    for name in ("manifest.json", "submissions/0/submission.json", "submissions/1/submission.json"):
        path = hurt.folder / name
        whole = path.read_bytes()
        for damage in DAMAGE.values():
            damage(path)
            with pytest.warns(ps.PickleSubmitWarning, match=re.escape(str(path))):
                assert [sweep.folder for sweep in ps.sweeps()] == [older.folder]
            for key in ("a b", hurt.folder):
                with pytest.raises(ps.PickleSubmitError, match=re.escape(str(path))):
                    ps.load(key)
            with pytest.raises(ps.PickleSubmitError, match=re.escape(str(path))):
                local(abs, [-1], name="a b", resume=True)
            path.write_bytes(whole)
    assert ps.load("a b").results() == [1, 2]

    (hurt.folder / "submissions/1/runner.json").write_text("")
    with pytest.raises(ps.PickleSubmitError, match="1/runner.json is empty"):
        hurt.retry(only=1)
    for name in ("submissions/0", "submissions"):
        shutil.rmtree(hurt.folder / name)
        with pytest.raises(ps.PickleSubmitError, match="0/submission.json is missing"):
            ps.load("a b")


def test_what_a_killed_client_of_the_first_release_left_is_no_damage(local):
    sweep = local(abs, [-1])
    (sweep.folder / "submissions/1/notes").mkdir(parents=True)
    (sweep.folder / "submissions/1/attempts").mkdir()
    sweep.extend(abs, [-2])
    assert ps.load(sweep.folder).results(PATIENCE) == [1, 2]
