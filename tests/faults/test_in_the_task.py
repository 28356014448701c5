import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_running, only_file, open_gate, run_script, until

import picklesubmit as ps


def test_a_scripts_exception_comes_back_whole():
    source = """
        import picklesubmit as ps

        class Diverged(ArithmeticError):
            def __init__(self, step, *, loss):
                super().__init__(f"loss {loss} at step {step}")
                self.step = step

        def train():
            raise Diverged(7, loss=1e9)

        sweep = ps.submit_array(train, [()], backend="local")
        try:
            sweep.results(120)
        except Diverged as error:
            print(error, error.step, "in train" in str(error.__cause__), "in train" in sweep[0].stderr())
    """
    assert run_script(source) == "loss 1000000000.0 at step 7 7 True True\n"


@pytest.mark.parametrize("failure", [lambda: 1 / 0, lambda: os._exit(0), lambda: sys.exit(1)])
def test_slurm_shows_a_failed_task_as_failed(slurm, failure):
    sweep = ps.submit_array(lambda fails: fails and failure(), [True, False]).wait(PATIENCE)
    until(lambda: not slurm.live_jobs())
    assert [slurm.job(task.job_id)["JobState"] for task in sweep] == ["FAILED", "COMPLETED"]


def test_what_cannot_travel_fails_that_task_alone(local):
    def task(kind):
        if kind == "exception":
            raise KeyError("bad key", threading.Lock())
        if kind == "value":
            return threading.Lock()
        sys.path.append("hidden")
        import node_only

        if kind == "foreign exception":
            raise node_only.Problem("only there")
        return node_only.Problem() if kind == "foreign value" else kind

    Path("hidden").mkdir()
    Path("hidden/node_only.py").write_text("class Problem(Exception): pass")
    sweep = local(task, ["exception", "value", "foreign exception", "foreign value", "fine"])
    *errors, value = sweep.results(PATIENCE, return_exceptions=True)
    assert (value, {type(error) for error in errors}) == ("fine", {ps.SerializationError})
    assert "KeyError: ('bad key'" in str(errors[0])
    assert "in task" in str(errors[0].__cause__)
    assert "cannot pickle '_thread.lock'" in str(errors[1])
    assert "node_only.Problem: only there" in str(errors[2])
    assert "No module named 'node_only'" in str(errors[3])
    assert str(only_file(sweep, "attempts/3.0.0.rec")) in str(errors[3])


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os._exit(139), "exited with code 139"),
        (lambda: ctypes.string_at(0), "(?s)killed by SIGSEGV.*in string_at"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "killed by SIGTERM"),
    ],
    ids=["sys.exit", "os._exit", "exit-139", "segfault", "SIGKILL", "SIGTERM"],
)
def test_a_crash_is_named(submit, crash, words):
    with pytest.raises(ps.TaskCrashed, match=words):
        submit(crash, [()]).results(PATIENCE)


@pytest.mark.one_release
def test_a_kill_is_reported_without_waiting_for_the_next_regular_query(submit, monkeypatch):
    monkeypatch.setattr(ps.settings, "poll_interval", 9999)
    sweep = submit(gated, ["a"])
    pid = has_started("a")
    for tracker in sweep._tracker._trackers.values():
        tracker.answer_needed_after -= 9999  # As if the task had run for hours.
    os.kill(pid, signal.SIGKILL)
    assert isinstance(sweep[0].exception(PATIENCE), ps.TaskCrashed)


@pytest.mark.parametrize("stage", ["input", "value"])
@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        ((divmod, (1, 0)), ps.SerializationError),
        ((sys.exit, (3,)), ps.TaskCrashed),
        ((os.abort, ()), ps.TaskCrashed),
    ],
    ids=["raises", "exits", "crashes"],
)
def test_a_mishap_while_loading_or_dumping_is_explained(local, stage, mishap, error):
    class Mishap:
        def __reduce__(self):
            return mishap if stage == "input" else mishap[0](*mishap[1])

    sweep = local(id, [Mishap()]) if stage == "input" else local(Mishap, [()])
    assert type(sweep[0].exception(PATIENCE)) is error


def test_too_much_memory_where_slurm_only_logs_it(slurm):
    sweep = ps.submit_array(lambda: [b"x" * (300 << 20), time.sleep(100)], [()], mem="100M")
    with pytest.raises(ps.TaskOutOfMemory, match=r"mem=100M"):
        sweep.results(PATIENCE)


@pytest.mark.one_release
def test_too_much_memory_where_slurm_says_so(slurm, wrap):
    wrap("squeue", '"$REAL" "$@" | sed "s/|FAILED|/|OUT_OF_MEMORY|/"')  # As under cgroups.
    sweep = ps.submit_array(lambda: os.kill(os.getpid(), signal.SIGKILL), [()], mem_per_cpu="1G")
    with pytest.raises(ps.TaskOutOfMemory, match="mem_per_cpu=1G"):
        sweep.results(PATIENCE)


@pytest.mark.long
@pytest.mark.one_release
def test_the_time_limit_ends_only_a_task_that_exceeds_it(slurm):
    sweep = ps.submit_array(lambda name: gated(name) if name else time.sleep(35), [None, "slow"], time=1)
    has_started("slow")
    slurm.run("scontrol", "update", f"JobId={sweep[1].job_id}", "EndTime=now+2")
    with pytest.raises(ps.TaskTimedOut, match="time=1m"):
        sweep[1].result(PATIENCE)
    assert sweep[0].result(PATIENCE) is None


@pytest.mark.one_release
def test_pools_work_as_in_a_plain_script(backend):
    source = """
        import concurrent.futures, multiprocessing, os, pickle, sys
        import picklesubmit as ps

        class Box:
            def __init__(self, size):
                self.size = size

        def prepare(value):
            global OFFSET
            OFFSET = value

        def grow(box):
            return Box(box.size + OFFSET)

        def task(method):
            if not os.fork():
                sys.exit(1)
            os.wait()
            context = multiprocessing.get_context(method)
            with concurrent.futures.ProcessPoolExecutor(1, context, prepare, [10]) as pool:
                return pickle.loads(pickle.dumps(pool.submit(grow, Box(1)).result()))

        if __name__ == "__main__":
            sweep = ps.submit_array(task, ["fork", "spawn", "forkserver"], backend=sys.argv[1])
            print([box.size for box in sweep.results(120)])
    """
    assert run_script(source, backend) == "[11, 11, 11]\n"


def test_leftovers_do_not_hold_the_allocation(submit, backend, request):
    def task():
        import atexit
        import multiprocessing

        from picklesubmit.picklerunner import shutdown

        shutdown.MOST_SECONDS = 1
        atexit.register(Path("exit-handler").touch)
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[250])
        child.start()
        threading.Thread(target=time.sleep, args=[250]).start()
        return os.getpid(), child.pid, subprocess.Popen(["sleep", "250"]).pid

    [(pid, child, program)] = submit(task, [()]).results(PATIENCE)
    until(lambda: not is_running(pid) and not is_running(child), timeout=50)
    assert Path("exit-handler").exists()
    if backend == "slurm":
        until(lambda: not request.getfixturevalue("slurm").live_jobs())
        with contextlib.suppress(ProcessLookupError):  # Only a cluster with cgroups ends orphans.
            os.kill(program, signal.SIGKILL)
    until(lambda: not is_running(program))


def test_bytes_that_are_not_utf8_leave_logs_readable(local):
    (task,) = local(lambda: os.write(1, b"a\xffb") + os.write(2, b"c\xfe") and os._exit(1), [()])
    assert "c\ufffd" in str(task.exception(PATIENCE))
    assert task.stdout() == "a\ufffdb"


def test_an_error_reads_only_the_tail_of_a_huge_log(local):
    def task():
        os.truncate(2, 1 << 30)
        os.write(2, b"\nlast words\n")
        os._exit(1)

    sweep = local(task, [()]).wait(PATIENCE)
    tracemalloc.start()
    message, peak = str(sweep[0].exception()), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ("last words" in message, len(message) < 5000, peak < 10 << 20) == (True, True, True)


@pytest.mark.parametrize(
    ("die", "error", "words"),
    [(lambda: 1 / 0, ZeroDivisionError, "division"), (lambda: os._exit(5), ps.TaskCrashed, "rank 2.*code 5")],
    ids=["raises", "crashes"],
)
def test_the_first_rank_to_die_ends_the_rest_and_gives_the_error(submit, die, error, words):
    def task():
        rank = ps.context().rank
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: [][0])  # As when a collective call breaks.
        gated(rank)
        die()

    sweep = submit(task, [()], ntasks=3, nodes=2)
    pids = [has_started(rank) for rank in range(3)]
    open_gate(2)
    with pytest.raises(error, match=words):
        sweep.results(PATIENCE)
    until(lambda: not any(map(is_running, pids)))
