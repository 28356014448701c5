"""What the set-up commands do holds for the task, as in a batch script."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_running, until

import picklesubmit as ps

TRAP = ["set -eu", "echo $$ >helper", """trap 'echo "$? $(cat out)" >draft; mv draft trapped' EXIT"""]
VERSION = f"python3.{sys.version_info.minor}"


def trapped():
    until(Path("trapped").exists)
    return Path("trapped").read_text().split()


@pytest.mark.one_python
@pytest.mark.parametrize(
    ("end", "options", "status", "words"),
    [
        (lambda: "fine", {}, "0", "fine"),
        (lambda: "fine", {"workers": 1}, "0", "fine"),
        (lambda: 1 / 0, {}, "1", "division by zero"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {}, "137", "killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), {}, "139", "killed by SIGSEGV"),
        (lambda: signal.raise_signal(signal.SIGINT), {}, "1", "KeyboardInterrupt"),
    ],
    ids=["done", "packed", "raised", "killed", "crashed", "interrupted"],
)
def test_an_exit_trap_runs_after_the_task_however_that_ends(local, end, options, status, words):
    sweep = local(lambda: (Path("out").write_text("last"), end()), [()], setup_commands=TRAP, **options)
    assert words in repr(sweep.results(PATIENCE, return_exceptions=True))
    assert trapped() == [status, "last"]


@pytest.mark.one_python
def test_the_trap_runs_when_a_later_command_fails_which_is_still_named(local):
    with pytest.raises(ps.SetupFailed, match="command failed: false"):
        local(abs, [1], setup_commands=[*TRAP, "false"]).results(PATIENCE)
    assert trapped() == ["78"]


@pytest.mark.one_python
@pytest.mark.parametrize(("name", "options"), [("URG", {}), ("USR1", {"workers": 1})])
def test_signals_for_the_helper_alone_reach_the_task_before_the_traps_run(local, name, options):
    def task():
        print("listening")
        until(lambda: ps.context().stop_requested)
        Path("out").write_text("warned")
        gated("a")

    setup = [*TRAP, "trap 'echo stopped >>out' TERM"]
    (running,) = local(task, [()], setup_commands=setup, signal=name, **options)
    until(running.stdout)
    helper = int(Path("helper").read_text())
    os.kill(helper, signal.Signals[f"SIG{name}"])  # As under proctrack/cgroup.
    has_started("a")
    os.kill(helper, signal.SIGTERM)
    assert trapped() == ["143", "warnedstopped"]


@pytest.mark.one_python
def test_the_trap_runs_after_a_cancel(submit):
    Path("out").write_text("kept")
    sweep = submit(gated, ["a"], setup_commands=TRAP)
    has_started("a")
    sweep.cancel()
    assert (trapped(), sweep[0].state) == (["143", "kept"], "cancelled")


@pytest.mark.one_python
def test_a_task_does_not_outlive_a_helper_that_stays(local):
    local(gated, ["a"], setup_commands=TRAP)
    task, helper = has_started("a"), Path("helper").read_text().strip()
    supervisor = int(Path(f"/proc/{helper}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(supervisor, signal.SIGKILL)
    until(lambda: not is_running(task))


def test_each_task_starts_where_the_set_up_left_off_and_a_resume_follows_its_files(local):
    def task(name):
        text = Path(f"{name}.txt").read_text()
        os.chdir("/")
        return text

    def results(**options):
        sweep = local(task, ["a", "b"], name="cd", workers=1, setup_commands="cd staged", **options)
        return sweep.results(PATIENCE), [task.id for task in sweep]

    os.mkdir("staged")
    for name in "ab":
        Path("staged", f"{name}.txt").write_text("old")
    assert results() == (["old", "old"], [0, 1])
    Path("a.txt").write_text("never read")
    Path("staged/b.txt").write_text("new")
    assert results(resume=True) == (["old", "new"], [0, 2])


def where_from():
    import solver

    return solver.ORIGIN, sys.prefix


def install_solver(folder, origin):
    os.makedirs(folder, exist_ok=True)
    Path(folder, "solver.py").write_text(f"ORIGIN = {origin!r}")
    return os.path.abspath(folder)


def test_an_activated_environment_comes_before_the_submitters(local, monkeypatch):
    def task():
        import hypothesis  # noqa: F401  Only the submitter's environment has it.

        return where_from()

    venv.create("other", symlinks=True)
    install_solver(f"other/lib/{VERSION}/site-packages", "other")
    # Setting PYTHONPATH is what a module does, and `module purge` undoes.
    monkeypatch.syspath_prepend(loaded := install_solver("loaded/site-packages", "loaded"))
    monkeypatch.setenv("PYTHONPATH", loaded)
    setup = ["unset PYTHONPATH", "source other/bin/activate"]
    sweep = local(task, [()], setup_commands=setup)
    assert sweep.results(PATIENCE) == [("other", os.path.abspath("other"))]
    assert sweep.retry(only=0).results(PATIENCE) == [("other", os.path.abspath("other"))]
    assert sweep.retry(only=0, python=sys.executable).results(PATIENCE) == [("loaded", sys.prefix)]


def test_a_module_comes_after_the_scripts_folder_and_before_the_submitters_module(monkeypatch):
    source = """
        import os, picklesubmit as ps
        def task():
            import solver, beside
            return solver.ORIGIN, beside.ORIGIN
        setup = f"export PYTHONPATH={os.getcwd()}/2:$PYTHONPATH"
        print(*ps.submit_array(task, [()], backend="local", setup_commands=setup).results()[0])
    """
    for version in "12":
        install_solver(version, version)
    Path("beside.py").write_text("ORIGIN = 'script'")
    Path("2/beside.py").write_text("ORIGIN = 'module'")
    Path("main.py").write_text(f"if True:{source}")
    monkeypatch.setenv("PYTHONPATH", f"{os.getcwd()}/1:{os.getcwd()}")
    assert subprocess.check_output([sys.executable, "main.py"], text=True, timeout=PATIENCE) == "2 script\n"


@pytest.mark.one_python
def test_a_python_that_a_module_brings_is_used_unless_it_is_the_base_of_ours(local, monkeypatch):
    venv.create("apps", symlinks=True)
    os.mkdir("base")
    Path("base", VERSION).symlink_to(os.path.realpath(sys.executable))
    setups = [f"export PATH=$PWD/{folder}:$PATH" for folder in ("apps/bin", "base")]
    sweeps = [local(lambda: sys.prefix, [()], setup_commands=setup) for setup in setups]
    assert [sweep[0].result(PATIENCE) for sweep in sweeps] == [os.path.abspath("apps"), sys.prefix]
    monkeypatch.setenv(
        "PATH", f"{os.getcwd()}/apps/bin/:{os.environ['PATH']}"
    )  # The set-up has not brought it.
    assert local(lambda: sys.prefix, [()], setup_commands="true").results(PATIENCE) == [sys.prefix]
