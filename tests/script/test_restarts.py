"""The context, requeues and retries, which need no client."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, open_gate, run_script, starts, until

import picklesubmit as ps


def test_outside_a_task_the_context_is_a_harmless_stand_in():
    context = ps.context()
    context.save_checkpoint(1)
    context.requeue()
    (context.workdir / "file").touch()
    assert (context.index, context.attempt, context.rank, context.world_size) == (0, 0, 0, 1)
    assert (context.load_checkpoint("fresh"), context.stop_requested, os.listdir()) == ("fresh", False, [])


def test_a_requeue_restarts_that_task_alone_with_its_checkpoint_and_workdir(submit):
    def task(requeues):
        context = ps.context()
        history = [*context.load_checkpoint([]), context.attempt]
        (context.workdir / f"file-{context.attempt}").touch()
        if context.attempt < requeues:
            context.save_checkpoint(history)
            try:
                sys.exit(42) if context.attempt else context.requeue()
            except Exception:
                return "swallowed"
        return context.index, history, sorted(path.name for path in context.workdir.glob("file-*"))

    # The last element shares its raw job id with the whole array.
    sweep = submit(task, [0, 2])
    assert sweep.results(PATIENCE) == [(0, [0], ["file-0"]), (1, [0, 1, 2], ["file-0", "file-1", "file-2"])]
    assert [task.attempts for task in sweep] == [1, 3]


def test_requeues_are_limited(submit):
    sweep = submit(lambda code: os._exit(code), [7, 42], requeue_on_exit_code=7, max_requeues=1)
    with pytest.raises(ps.TaskError, match="max_requeues=1"):
        sweep[0].result(PATIENCE)
    assert isinstance(sweep[1].exception(PATIENCE), ps.TaskCrashed)
    assert [task.attempts for task in sweep] == [2, 1]


def test_requeue_false_refuses_a_requeue(submit):
    with pytest.raises(ps.TaskError, match="requeue=False forbids"):
        submit(lambda: ps.context().requeue(), [()], requeue=False).results(PATIENCE)


def test_every_rank_saves_before_a_requeue(submit):
    def task():
        context = ps.context()
        if context.attempt == 0:
            time.sleep(context.rank)
            context.save_checkpoint(f"rank {context.rank}")
            context.requeue()
        return context.load_checkpoint()

    assert submit(task, [()], ntasks=2)[0].rank_results(PATIENCE) == ["rank 0", "rank 1"]


def test_retries_rerun_what_raised_or_crashed_with_no_client_alive(backend):
    source = """
        import os, sys, picklesubmit as ps

        def task(failures):
            attempt = ps.context().attempt
            if attempt < failures:
                [lambda: os._exit(0), lambda: os.kill(os.getpid(), 9), lambda: 1 / 0][attempt]()
            return attempt

        ps.submit_array(task, [0, 2, 3], retries=2, backend=sys.argv[1])
    """
    run_script(source, backend)
    until(lambda: len(list(Path().glob(".picklesubmit/*/submissions/0/attempts/*.rec"))) == 7)
    sweep = ps.load("task")
    *values, error = sweep.results(PATIENCE, return_exceptions=True)
    assert (values, type(error), [task.attempts for task in sweep]) == ([0, 2], ZeroDivisionError, [1, 3, 3])


def test_no_failure_shows_while_a_retry_remains(submit):
    (task,) = submit(lambda: 1 / (ps.context().attempt // 3), [()], retries=3)
    assert until(lambda: task.done() and task.state) == "done"


def test_a_late_failure_is_retried_with_a_whole_time_limit(slurm):
    (task,) = ps.submit_array(lambda: time.sleep(2) or 1 / ps.context().attempt, [()], retries=1, time="9s")
    assert (task.result(PATIENCE), slurm.job(task.job_id)["Restarts"]) == (1.0, "1")


def test_a_preemption_uses_up_neither_budget(slurm):
    def task():
        context = ps.context()
        signal.signal(signal.SIGTERM, lambda *_: context.requeue())
        return [lambda: gated("a"), lambda: 1 / 0, context.requeue, lambda: "end"][context.attempt]()

    sweep = ps.submit_array(task, [()], nodelist="cpu1", partition="graceful", retries=1, max_requeues=1)
    has_started("a")
    slurm.preempt("cpu1")
    assert sweep.results(PATIENCE) == ["end"]


def test_a_finished_task_is_never_run_again(slurm):
    open_gate()
    (task,) = ps.submit_array(gated, ["a"]).wait(PATIENCE)
    until(lambda: not slurm.live_jobs())
    slurm.run("scontrol", "requeue", task.job_id)
    until(lambda: not slurm.live_jobs())
    assert (task.result(), len(starts("a"))) == ("a", 1)
    assert "not run again" in task.stderr()


@pytest.mark.parametrize("name", ["URG", "USR1"])
def test_the_warning_is_only_a_notice(submit, name):
    sweep = submit(
        lambda: (ps.context().stop_requested, gated("a"), ps.context().stop_requested), [()], signal=name
    )
    os.kill(has_started("a"), signal.Signals[f"SIG{name}"])
    open_gate()
    assert sweep.results(PATIENCE) == [(False, "a", True)]


@pytest.mark.parametrize(("name", "remembered"), [("URG", True), ("USR1", False)])
def test_a_warning_during_set_up_does_no_harm(submit, name, remembered):
    sweep = submit(lambda: ps.context().stop_requested, [()], signal=name, setup_commands=f"kill -{name} $$")
    assert sweep.results(PATIENCE) == [remembered]


def test_the_local_back_end_warns_before_its_time_limit(local):
    sweep = local(lambda: until(lambda: ps.context().stop_requested), [()], time="60s", signal_delay=57)
    assert sweep.results(PATIENCE) == [True]
