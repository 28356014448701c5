"""``workers=``: many tasks in few elements."""

import ctypes
import gc
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_running, only_file, open_gate, run_script, starts, until

import picklesubmit as ps
from picklesubmit.picklerunner.format import events, records
from picklesubmit.picklerunner.packed.variables import Variables
from picklesubmit.session.submitting.batch import distribute


def kinds(sweep):
    return [type(each) if isinstance(each, BaseException) else each for each in sweep.results(PATIENCE, True)]


def test_many_tasks_take_few_elements_and_few_files(submit):
    sweep = submit(lambda x: (x, ps.context().index), range(10_000), workers=8)
    assert sweep.results(PATIENCE) == [(x, x) for x in range(10_000)]
    assert len({task.job_id for task in sweep}) <= 8
    assert sum(1 for _ in sweep.folder.rglob("*")) <= 150
    assert ps.load(sweep.folder)[9999].args == (9999,)


def test_no_corner_of_a_grid_lands_on_one_element():
    shares = distribute(list(range(800)), 8)
    assert {len(share) for share in shares.values()} == {100}
    for slow in (range(7, 800, 8), range(0, 800, 7), range(700, 800)):
        assert max(len(set(share).intersection(slow)) for share in shares.values()) <= len(slow) / 4
    assert distribute([4, 9], 8) == {0: [4], 1: [9]}


@pytest.mark.parametrize(
    "options", [{}, {"tasks_at_once": 3, "output_file": "logs/%a.txt"}], ids=["one", "three"]
)
@pytest.mark.quick
@pytest.mark.every_python
def test_each_task_keeps_its_own_outcome_and_output(submit, options):
    def task(x):
        print("out", x)
        print("err", x, file=sys.stderr)
        mishaps = {
            1: lambda: 1 / 0,
            2: lambda: ctypes.string_at(0),
            3: lambda: os._exit(0),
            4: lambda: sys.exit(1),
        }
        return mishaps.get(x, lambda: x)()

    sweep = submit(task, range(7), workers=1, **options)
    assert kinds(sweep) == [0, ZeroDivisionError, ps.TaskCrashed, ps.TaskCrashed, ps.TaskCrashed, 5, 6]
    assert [task.stdout() for task in sweep] == [f"out {x}\n" for x in range(7)]
    assert sweep[5].stderr() == "err 5\n"
    crash = str(sweep[2].exception())
    assert ("SIGSEGV" in crash, "in string_at" in crash, "err 1" in crash) == (True, True, False)
    assert sweep.retry(abs).results(PATIENCE) == list(range(7))


def test_slurm_shows_an_element_with_a_failed_task_as_failed(slurm):
    sweep = ps.submit_array(lambda x: 1 / x, [0, 1, 1, 1], workers=2).wait(PATIENCE)
    until(lambda: not slurm.live_jobs())
    states = [slurm.job(task.job_id)["JobState"] for task in sweep]
    assert states == ["FAILED" if task.job_id == sweep[0].job_id else "COMPLETED" for task in sweep]


def test_results_are_stored_as_they_come(local):
    open_gate("a")
    sweep = local(gated, list("abc"), workers=1)
    until(lambda: [task.state for task in sweep] == ["done", "running", "pending"])
    assert (sweep[0].result(0), sweep[2].reason, sweep[2].attempts) == (
        "a",
        "waits for a free element",
        0,
    )


def test_cancelling_packed_tasks_spares_their_neighbours(submit):
    sweep = submit(gated, ["running", "waiting", "spared", "last"], workers=1)
    pid = has_started("running")
    assert (sweep[1].cancel(), sweep[0].cancel()) == (True, True)
    until(lambda: not is_running(pid))
    open_gate("spared")
    pid = has_started("last")
    sweep.cancel()
    until(lambda: not is_running(pid))
    assert kinds(ps.load(sweep.folder)) == [ps.TaskCancelled, ps.TaskCancelled, "spared", ps.TaskCancelled]
    assert starts("waiting") == []


def test_task_processes_share_out_the_elements_cpus_and_gpus(submit, backend, monkeypatch):
    def task(name):
        gated(name)
        return os.environ["CUDA_VISIBLE_DEVICES"], ps.context().gpus, os.environ["OMP_NUM_THREADS"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    sweep = submit(task, list("ab"), workers=1, tasks_at_once=2, cpus_per_task=4, gpus=4, partition="gpu")
    assert has_started("a") != has_started("b")
    open_gate()
    assert sweep.results(PATIENCE) == [("0,1", ["0", "1"], "2"), ("2,3", ["2", "3"], "2")]


def test_retries_are_per_task(local):
    def task(failures):
        attempt = ps.context().attempt
        return attempt if attempt >= failures else os._exit(1) if attempt % 2 else 1 / 0

    sweep = local(task, [2, 3, 0, 2], workers=1, tasks_at_once=2, retries=2)
    assert (kinds(sweep), [task.attempts for task in sweep]) == ([2, ZeroDivisionError, 0, 2], [3, 3, 1, 3])


@pytest.mark.every_python
def test_after_the_warning_the_rest_run_in_a_new_allocation_at_no_cost(submit):
    def task(name):
        if name == "warned":
            os.kill(os.getppid(), signal.SIGURG)
            until(lambda: ps.context().stop_requested)
        return os.getenv("SLURM_RESTART_COUNT"), ps.context().attempt

    sweep = submit(task, ["first", "warned", "rest"], workers=1, max_requeues=0)
    assert sweep.results(PATIENCE) == [(None, 0), (None, 0), ("1", 0)]


def test_a_task_that_requeues_for_ever_fails_alone(submit):
    sweep = submit(lambda x: x or ps.context().requeue(), [0, 1], workers=1, max_requeues=0)
    assert (kinds(sweep), sweep[0].attempts) == ([ps.TaskError, 1], 2)


@pytest.mark.long
def test_a_task_that_runs_into_the_limit_does_not_take_its_neighbours(submit, backend):
    limit = "8s" if backend == "local" else "1m"
    # It comes first, as on a busy machine even the second task may begin late and so run twice.
    sweep = submit(lambda x: x or time.sleep(250), [0, 1, 2], workers=1, time=limit, max_requeues=0)
    assert (kinds(sweep), [task.attempts for task in sweep]) == ([ps.TaskTimedOut, 1, 2], [1, 1, 1])


def test_nor_does_one_that_runs_into_a_limit_that_was_moved(slurm):
    open_gate("next")
    sweep = ps.submit_array(gated, ["slow", "next"], workers=1)
    has_started("slow")
    slurm.run("scontrol", "update", f"JobId={sweep[0].job_id}", "EndTime=now+1")
    assert kinds(sweep) == [ps.TaskTimedOut, "next"]


def test_a_preempted_element_resumes_where_it_was(slurm):
    open_gate("a")
    task = lambda name: [signal.signal(signal.SIGTERM, lambda *_: 1 / 0), gated(name)][1]  # noqa: E731
    sweep = ps.submit_array(task, list("abc"), workers=1, nodelist="cpu1")
    has_started("b")
    time.sleep(1)  # After a shorter run, the process would wait less long for the packer's signal.
    slurm.preempt("cpu1")
    until(lambda: sweep[1].state == "pending")
    open_gate()
    assert sweep.results(PATIENCE) == list("abc")
    assert ([len(starts(name)) for name in "abc"], sweep[1].stdout().count("b is waiting")) == ([1, 2, 1], 2)


def test_an_error_is_final_only_once_a_signal_for_the_job_could_have_reached_the_packer(local):
    sweep = local(lambda: time.sleep(1) or 1 / 0, [()], workers=1).wait(PATIENCE)
    stored = records.read_all(only_file(sweep, "attempts/0.0.0.rec"))
    raised, final = (each.facts["time"] for each in stored if each.event in (events.ERROR, events.FAILED))
    assert final - raised >= 0.3


def test_an_error_stands_if_the_time_runs_out_during_that_wait(local):
    def task():
        sys.modules["picklesubmit.picklerunner.packed.task_process"]._let_signal_reach_packer = lambda _: (
            time.sleep(99)
        )
        return 1 / 0

    assert kinds(local(task, [()], workers=1, time="8s")) == [ZeroDivisionError]


def test_a_task_that_gets_its_whole_element_killed_fails_alone(slurm):
    sweep = ps.submit_array(
        lambda x: x or [b"x" * (400 << 20), time.sleep(99)], [1, 0, 2], workers=1, mem="150M"
    )
    assert kinds(sweep) == [1, ps.TaskOutOfMemory, 2]


def test_a_failed_set_up_fails_every_task_of_the_element(submit):
    sweep = submit(abs, range(3), workers=1, setup_commands="false")
    assert kinds(sweep) == [ps.SetupFailed] * 3
    assert "failed: false" in str(sweep[2].exception())


@pytest.mark.every_python
def test_a_task_sees_nothing_that_its_neighbour_changed():
    source = """
        import concurrent.futures, multiprocessing, os, picklesubmit as ps
        SEEN = []
        class Cache:
            entries = []
        def index():
            return ps.context().index
        def task(x):
            SEEN.append(x), Cache.entries.append(x), os.chdir("folder")
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return SEEN, Cache.entries, pool.submit(index).result()
        print(ps.submit_array(task, "x y".split(), workers=1, backend="local").results(120))
    """
    Path("folder").mkdir()
    assert run_script(source) == "[(['x'], ['x'], 0), (['y'], ['y'], 1)]\n"


def test_what_a_task_leaves_in_its_process_does_not_fail_the_next(local):
    class Cache:
        pass

    def task(x):
        time.sleep(1.5 * x)
        print(x)
        Cache.first = getattr(Cache, "first", x)
        sys.stdout.close()
        signal.alarm(1)
        return Cache.first

    sweep = local(task, [0, 1], workers=1)
    assert (sweep.results(PATIENCE), sweep[1].stdout()) == ([0, 1], "1\n")


def test_cancelling_a_packed_task_ends_its_subprocess(submit):
    sweep = submit(lambda x: x or os.system("echo $$ >started-child; exec sleep 250"), [0, 1], workers=1)
    pid = has_started("child")
    sweep[0].cancel()
    until(lambda: not is_running(pid))
    assert kinds(sweep) == [ps.TaskCancelled, 1]


def test_packed_tasks_do_not_use_up_one_anothers_requeues(local):
    def task():
        if ps.context().attempt == 0:
            os.kill(os.getppid(), signal.SIGURG)
            until(lambda: ps.context().stop_requested)
            ps.context().requeue()
        return ps.context().attempt

    assert local(task, [()] * 4, workers=1, max_requeues=1).results(PATIENCE) == [1] * 4


def test_a_packed_script_that_is_queued_again_retries_its_failures(slurm):
    sweep = ps.submit_array(lambda name: name and Path(name).read_text(), ["input", ""], workers=1).wait(
        PATIENCE
    )
    until(lambda: not slurm.live_jobs())
    Path("input").write_text("now there")
    slurm.run("sbatch", "--begin=now+2", only_file(sweep, "launch.sh"))
    sweep = ps.load(sweep.folder)
    assert (sweep.results(PATIENCE), [task.attempts for task in sweep]) == (["now there", ""], [2, 1])


def test_one_damaged_outcome_costs_its_neighbours_nothing(local):
    sweep = local(str.upper, ["first", "second", "third"], workers=1).wait(PATIENCE)
    until(lambda: "done" in only_file(sweep, "attempts/0.0.marker").read_text())
    path = only_file(sweep, "attempts/0.0.0.rec")
    path.write_bytes(path.read_bytes().replace(b"SECOND", b"SECONd"))
    assert kinds(ps.load(sweep.folder)) == ["FIRST", ps.TaskLost, "THIRD"]


@pytest.mark.every_python
def test_among_quick_tasks_each_runs_once_and_a_failure_is_pinned_on_its_own(local):
    def task(n):
        with open("calls", "a") as calls:
            print(n, file=calls)
        if n == 150:
            gated("slow")
        return os._exit(9) if n % 37 == 36 else 1 / (n % 23)

    sweep = local(task, range(300), workers=1)
    has_started("slow")
    assert sweep[150].cancel()
    kinds = {0: ZeroDivisionError}
    expected = [ps.TaskCrashed if n % 37 == 36 else kinds.get(n % 23, float) for n in range(300)]
    expected[150] = ps.TaskCancelled
    assert list(map(type, sweep.results(PATIENCE, return_exceptions=True))) == expected
    assert Path("calls").read_text().split() == list(map(str, range(300)))


def test_each_task_starts_with_the_same_variables(local):
    def task(_):
        seen = [os.environ.get(name) for name in ("ADDED", "CHANGED", "REMOVED")], time.timezone, os.getpid()
        os.environ.update(ADDED="x", CHANGED="x", TZ="EST5")
        del os.environ["REMOVED"]
        time.tzset()
        return seen

    given = {"CHANGED": "a", "REMOVED": "b", "TZ": "UTC0"}
    first, second = local(task, range(2), workers=1, environment=given).results(PATIENCE)
    assert first == second == ([None, "a", "b"], 0, first[2])


def test_a_variable_that_an_import_sets_is_kept(monkeypatch):
    for name in ("BY_IMPORT", "BY_TASK"):
        monkeypatch.setenv(name, "old")
    variables = Variables()
    os.environ["BY_TASK"] = "new"
    with variables.importing():
        os.environ["BY_IMPORT"] = "new"
    variables.put_back()
    assert (os.environ["BY_IMPORT"], os.environ["BY_TASK"]) == ("new", "old")


def test_a_task_does_not_hold_the_memory_of_those_before(local):
    def task(how):
        megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
        cycle = [b"x" * (50 << 20)]
        cycle.append(cycle)
        if how == "old":
            gc.collect()
        return megabytes / (how != "raising")

    first, *rest = local(task, ["young", "old", "old", "raising", "young"], workers=1).results(
        PATIENCE, return_exceptions=True
    )
    assert isinstance(rest.pop(2), ZeroDivisionError)
    assert max(rest) < first + 25


def test_fresh_process_gives_each_task_and_each_retry_its_own(local):
    def task(number):
        import json

        json.seen = seen = [*getattr(json, "seen", ()), number]
        return seen, 1 / (number or ps.context().attempt)

    sweep = local(task, range(3), workers=1, fresh_process=True, retries=1)
    assert [seen for seen, _ in sweep.results(PATIENCE)] == [[0], [1], [2]]
