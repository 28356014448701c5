"""A resume refuses to keep results of another program, and says how many tasks that touches."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, open_gate, run_script

import picklesubmit as ps


@pytest.fixture
def resume(local):
    def resume(fn, items, mode=True, **options):
        return local(fn, items, name="n", resume=mode, **options).results(PATIENCE)

    return resume


def refused(words):
    return pytest.raises(ps.OptionError, match=words)


def test_options_that_decide_a_result_are_compared_and_limits_are_not(resume):
    os.mkdir("elsewhere")
    Path("setup.sh").write_text("export B=1")
    first = {"environment": {"A": "secret"}, "setup_commands": "source setup.sh; date +%N > log"}
    assert resume(os.getenv, ["A"], **first) == resume(
        os.getenv, ["A"], **first, time=5, retries=1, comment="c"
    )
    for changes, words in [
        ({"environment": {"A": "other"}}, r"environment\['A'\]"),
        ({"setup_commands": None}, "setup_commands"),
        ({"chdir": "elsewhere"}, "the working directory"),
        ({"resources": lambda _: {"environment": {"C": 1}}}, r"environment\['C'\]"),
    ]:
        with refused(f"of 1 task has changed: {words}. Pass"):
            resume(os.getenv, ["A"], **first | changes)
    Path("setup.sh").write_text("export B=2")
    with refused(r"changed: file \S+setup.sh. Pass"):
        resume(os.getenv, ["A"], **first)
    assert len(ps.load("n").job_ids) == 1


def test_anyway_accepts_one_change_for_the_tasks_at_hand_and_changed_leaves_no_old_result(resume):
    def run(items, value, mode=True):
        return resume(lambda _: os.environ["V"], list(items), mode, environment={"V": value}, workers=1)

    assert run("abc", "1") == ["1"] * 3
    assert run("a", "2", "anyway") == run("a", "2") == ["1"]
    with refused("of 1 task has"):
        run("a", "3")
    assert run("ab", "2", "changed") == ["1", "2"]
    with refused("of 1 task has"):
        run("abc", "2")


def test_only_inherited_variables_that_the_users_code_read_count(resume, monkeypatch):
    def task(name):
        os.getenv("SSH_TTY"), os.getenv("SLURM_JOB_ID")
        return os.environ.get(name)

    monkeypatch.setenv("SPLIT", secret := os.urandom(8).hex())
    assert resume(task, ["SPLIT", "UNSET"]) == [secret, None]
    stored = [
        path for path in ps.load("n").folder.rglob("*") if path.is_file() and "attempts" not in path.parts
    ]
    assert [path for path in stored if secret.encode() in path.read_bytes()] == []
    for name in ("SSH_TTY", "SLURM_JOB_ID", "unread".upper()):
        monkeypatch.setenv(name, "another")
    resume(task, ["SPLIT", "UNSET"])
    monkeypatch.setenv("UNSET", "set")
    with refused("of 1 task has changed: variable UNSET. Pass"):
        resume(task, ["SPLIT", "UNSET"])
    assert resume(task, ["SPLIT", "UNSET"], "changed") == [secret, "set"]
    assert [task.id for task in ps.load("n")] == [0, 2]


def test_a_variable_counts_however_the_users_code_has_reached_it(resume, monkeypatch):
    def task(way):
        if way == "config":
            from omegaconf import OmegaConf

            return OmegaConf.create({"scale": "${oc.env:MY_SCALE}"}).scale
        return dict(os.environ)["MY_SCALE"] if way == "copy" else subprocess.getoutput("echo $MY_SCALE")

    ways = ["config", "copy", "shell"]
    monkeypatch.setenv("MY_SCALE", "1")
    resume(task, ways)
    monkeypatch.setenv("unread".upper(), "1")
    resume(task, ways)
    monkeypatch.setenv("MY_SCALE", "2")
    with refused("of 3 tasks has changed: variable MY_SCALE. Pass"):
        resume(task, ways)


def test_a_task_that_has_yet_to_read_a_variable_is_not_kept_blindly(local, monkeypatch):
    def task():
        return gated("a") and os.getenv("DATA_SPLIT")

    local(task, [()], name="n")
    monkeypatch.setenv("DATA_SPLIT", "test")
    with refused("variable DATA_SPLIT"):
        local(task, [()], name="n", resume=True)
    open_gate()


def test_the_versions_of_imported_packages_count(resume, monkeypatch):
    packages = Path("env/site-packages").absolute()

    def install(name, module, version):
        for old in packages.glob(f"{name}-*"):
            shutil.rmtree(old)
        (info := packages / f"{name}-{version}.dist-info").mkdir(parents=True)
        (info / "RECORD").write_text(f"{module}.py,,\n")
        (packages / f"{module}.py").write_text(f"VERSION = {version!r}")

    def task(module):
        return __import__(module).VERSION

    for name, module in [("scikit_score", "skscore"), ("steady", "steady"), ("unused", "unused")]:
        install(name, module, "1.0")
    monkeypatch.syspath_prepend(packages)
    resume(task, ["skscore", "steady"])
    install("unused", "unused", "2.0")
    resume(task, ["skscore", "steady"])
    install("scikit_score", "skscore", "2.0.1")
    with refused(r"of 1 task has changed: package scikit_score \(1.0, now 2.0.1\). Pass"):
        resume(task, ["skscore", "steady"])
    assert resume(task, ["skscore", "steady"], "changed") == ["2.0.1", "1.0"]
    monkeypatch.setattr("platform.python_version", "{}.{}.99".format(*sys.version_info).strip)
    with refused(r"of 2 tasks has changed: Python \(\S+, now \S+99\)"):
        resume(task, ["skscore", "steady"])


SCRIPT = """
import sys, picklesubmit as ps

class Small:
    def score(self): return 1
class Large:
    def score(self): return 2
def task(model):
    return __import__(model).SCORE if isinstance(model, str) else model.score()

items = [Small(), Large(), "model_a", "model_b"]
sweep = ps.submit_array(task, items, name="n", resume="changed", backend="local")
print(sweep.results(120), [task.id for task in sweep])
"""


def test_changed_runs_just_the_tasks_that_reach_the_edited_code():
    Path("model_a.py").write_text("SCORE = 3")
    Path("model_b.py").write_text("SCORE = 4")
    assert run_script(SCRIPT) == "[1, 2, 3, 4] [0, 1, 2, 3]\n"
    Path("model_b.py").write_text("SCORE = 40")
    assert run_script(SCRIPT.replace("return 2", "return 20")) == "[1, 20, 3, 40] [0, 4, 2, 5]\n"


def test_a_retry_with_a_function_accepts_it_but_an_extension_does_not(resume, local):
    def fixed(x):
        return 6 // x if x else "fixed"

    sweep = local(lambda x: 6 // x, [1, 0], name="n", workers=1).wait(PATIENCE)
    sweep.retry(fixed).extend(str, [2])[0].result(PATIENCE)
    assert resume(fixed, [1, 0]) == [6, "fixed"]
    with refused("of 2 tasks has changed: function str"):
        resume(str, [1, 0, 2])


def test_a_data_file_of_a_package_counts_only_for_the_tasks_that_read_it(resume, monkeypatch):
    os.mkdir("kit")
    Path("kit/__init__.py").write_text("def read(name): return open(f'{__path__[0]}/{name}.txt').read()")
    for name in ("a", "b", "readme"):
        Path(f"kit/{name}.txt").write_text(name)
    monkeypatch.syspath_prepend(Path.cwd())

    def task(name):
        import kit

        return kit.read(name)

    resume(task, ["a", "b"])
    for name in ("b", "readme"):
        Path(f"kit/{name}.txt").write_text("edited")
    assert (resume(task, ["a", "b"]), [task.id for task in ps.load("n")]) == (["a", "edited"], [0, 2])
