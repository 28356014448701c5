"""What one run of a task leaves behind must not spoil a later run, or the next task."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_there, only_file, open_gate, run_script, starts, until

import picklesubmit as ps

PACKED_OR_NOT = pytest.mark.parametrize("packing", [{}, {"workers": 1}], ids=["lone", "packed"])


@pytest.fixture
def buggy():
    def buggy():
        context = ps.context()
        context.report(loss=-1, only_in_bug=1)
        context.save_checkpoint(context.load_checkpoint("") + "bug")
        (context.workdir / "model").write_text("bug")
        raise ValueError

    return buggy


@pytest.fixture
def fixed():
    def fixed():
        context = ps.context()
        found = context.load_checkpoint(), os.listdir(context.workdir) != []
        context.report(loss=1)
        return found

    return fixed


def test_other_code_starts_afresh_and_the_old_workdir_is_only_set_aside(local, buggy, fixed, capsys):
    sweep = local(buggy, [()]).wait(PATIENCE)
    old = sweep[0].workdir
    assert sweep.retry(buggy).wait(PATIENCE)[0].load_checkpoint() == "bugbug", "the same code goes on"
    assert "keep_checkpoint" not in capsys.readouterr().err
    assert sweep.retry(fixed).results(PATIENCE) == sweep.retry(only=0).results(PATIENCE) == [(None, False)]
    assert capsys.readouterr().err.count("keep_checkpoint=True") == 1
    table = sweep.to_dict()
    assert (table["step"], "only_in_bug" in table, (old / "model").read_text()) == ([1], False, "bug")
    assert sweep.retry(fixed, only=0, keep_checkpoint=True).results(PATIENCE) == [("bugbug", True)]
    assert sweep.retry(only=0, environment={"PRECISION": "half"}).results(PATIENCE) == [(None, False)]


def test_a_resume_gives_a_failed_task_its_checkpoint_only_if_nothing_has_changed(local, buggy, fixed):
    def resume(fn):
        return local(fn, [()], name="n", resume=True).wait(PATIENCE)[0]

    assert [resume(buggy).load_checkpoint() for _ in range(2)] == ["bug", "bugbug"]
    assert (resume(fixed).result(), resume(fixed).id) == ((None, False), 0)


def test_extend_takes_nothing_from_a_retry(local):
    sweep = local(os.getenv, ["MODE"], environment={"MODE": "full"}).wait(PATIENCE)
    sweep.retry(only=0, environment={"MODE": "half"}).extend(os.getenv, ["MODE"])
    assert sweep.results(PATIENCE) == ["half", "full"]


def test_an_executor_runs_a_module_as_this_process_has_it():
    source = """
        import importlib, pathlib, picklesubmit as ps
        def write(n):
            pathlib.Path("objective.py").write_text(f"def loss(): import lazy; return {n}, lazy.N")
            pathlib.Path("lazy.py").write_text(f"N = {n}")
        write(1)
        import objective
        with ps.Executor(backend="local") as executor:
            print(executor.submit(objective.loss).result())
            write(22)
            print(executor.submit(objective.loss).result())
            importlib.reload(objective)
            print(executor.submit(objective.loss).result())
    """
    assert run_script("import warnings; warnings.simplefilter('error')\nif True:" + source).splitlines() == [
        *["(1, 1)"] * 2,
        "(22, 1)",
    ]


@pytest.mark.parametrize("packing", [{}, {"workers": 1, "tasks_at_once": 2}], ids=["lone", "packed"])
def test_a_retry_starts_only_once_its_cancelled_run_has_died(submit, packing, wrap):
    if not packing:  # srun may tire of waiting for a task that ignores TERM. The launcher then ends first.
        wrap("srun", 'trap "exit 0" TERM; "$REAL" "$@" & wait $!')

    def task(is_bystander):
        context = ps.context()
        if is_bystander:
            return gated("bystander")
        if context.attempt == 0:

            def save_and_die(*_):
                while True:
                    (context.workdir / "model").write_text("cancelled")
                    time.sleep(0.02)

            signal.signal(signal.SIGTERM, save_and_die)
            gated("first")
        (context.workdir / "model").write_text("retry")
        time.sleep(0.3)
        return (context.workdir / "model").read_text()

    sweep = submit(task, [False, True] if packing else [False], **packing)
    has_started("first")
    sweep[0].cancel()
    assert sweep.retry()[0].result(PATIENCE / 2) == "retry"
    open_gate()
    assert (sweep[0].workdir / "model").read_text() == "retry"


def test_a_second_copy_of_a_job_neither_loses_its_checkpoint_nor_repeats_a_stored_task(slurm):
    def lone():
        context = ps.context()
        if context.attempt == 0:
            gated("first copy")
        context.save_checkpoint(context.attempt)

    sweep = ps.submit_array(lone, [()])
    has_started("first copy")
    slurm.run("sbatch", only_file(sweep, "launch.sh"))
    until(lambda: sweep[0].load_checkpoint() == 1)
    open_gate("first copy")
    until(lambda: not slurm.live_jobs())
    assert sweep[0].load_checkpoint() == 1

    sweep = ps.submit_array(gated, range(3), workers=1)
    has_started(0)
    slurm.run("sbatch", only_file(sweep, "launch.sh"))
    has_started(1)
    open_gate(0)
    sweep[0].result(PATIENCE)
    open_gate()
    until(lambda: not slurm.live_jobs())
    assert (sweep.results(PATIENCE), len(starts(0))) == ([0, 1, 2], 1)


@PACKED_OR_NOT
def test_an_earlier_job_leaves_a_retried_task_alone(slurm, packing):
    open_gate()
    sweep = ps.submit_array(lambda: gated("a") and 1 / (len(starts("a")) - 1), [()], **packing).wait(PATIENCE)
    script = only_file(sweep, "launch.sh")
    assert sweep.retry().results(PATIENCE) == [1]
    slurm.run("sbatch", script)
    until(lambda: not slurm.live_jobs())
    assert (len(starts("a")), ps.load(sweep.folder).results(0)) == (2, [1])


@pytest.mark.parametrize("kind", ["timer", "daemon", "busy pool", "raising"])
def test_a_thread_that_a_packed_task_leaves_never_acts_for_the_next(local, kind):
    def late():
        give_up_at = time.monotonic() + 1  # Its process waits for it, and so may the next task.
        while not is_there("next") and time.monotonic() < give_up_at:
            time.sleep(0.01)
        if not is_there("next"):
            return
        ps.context().report(loss=0)

    def task(number):
        if number:
            ps.context().report(loss=9)
            Path("next").touch()
            time.sleep(0.5)
        elif kind == "timer":
            threading.Timer(0.2, late).start()
        elif kind == "busy pool":
            ThreadPoolExecutor(1).submit(late)
            time.sleep(0.1)
        else:
            threading.Thread(target=late, daemon=True).start()
            return 1 / (kind != "raising")

    sweep = local(task, range(2), workers=1).wait(PATIENCE)
    assert sweep.to_dict()["loss"] == [None, 9]
    assert type(sweep[0].exception()) is (ZeroDivisionError if kind == "raising" else type(None))


def test_an_idle_pool_keeps_the_process_and_serves_each_task(local, monkeypatch):
    Path("pooled.py").write_text("import concurrent.futures\nPOOL = concurrent.futures.ThreadPoolExecutor(1)")
    monkeypatch.syspath_prepend(Path.cwd())

    def task(number):
        import pooled

        pooled.POOL.submit(lambda: ps.context().report(loss=number)).result()
        return os.getpid()

    sweep = local(task, range(3), workers=1)
    assert (len(set(sweep.results(PATIENCE))), sweep.to_dict()["loss"]) == (1, [0, 1, 2])
