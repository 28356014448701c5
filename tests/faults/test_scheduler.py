import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster import SCHEDULER
from helpers import (
    PATIENCE,
    gated,
    has_started,
    interval,
    most_at_once,
    open_gate,
    run_script,
    starts,
    until,
)

import picklesubmit as ps


def errors(sweep):
    return [type(task.exception(PATIENCE)) for task in sweep]


def test_scancel_from_a_shell(slurm):
    sweep = ps.submit_array(gated, ["running", "pending", "spared", "last"], array_parallelism=1)
    has_started("running")
    slurm.run("scancel", sweep[1].job_id)
    assert isinstance(sweep[1].exception(PATIENCE), ps.TaskCancelled)
    slurm.run("scancel", sweep[0].job_id)
    open_gate("spared")
    has_started("last")
    slurm.run("scancel", sweep.job_ids[0])
    assert errors(sweep) == [ps.TaskCancelled, ps.TaskCancelled, type(None), ps.TaskCancelled]


def test_scancel_of_an_array_that_never_started(slurm):
    sweep = ps.submit_array(abs, range(3), hold=True)
    slurm.run("scancel", sweep.job_ids[0])
    assert errors(sweep) == [ps.TaskCancelled] * 3


@pytest.mark.parametrize(
    "reaction", [lambda: ps.context().requeue(), lambda: 1 / 0], ids=["requeue", "raise"]
)
def test_a_cancelled_task_is_never_revived(slurm, reaction):
    sweep = ps.submit_array(
        lambda: signal.signal(signal.SIGTERM, lambda *_: reaction()) or gated("a"), [()], retries=3
    )
    has_started("a")
    slurm.run("scancel", sweep.job_ids[0])
    assert errors(sweep) == [ps.TaskCancelled]
    until(lambda: not slurm.live_jobs())
    assert (slurm.job(sweep.job_ids[0])["JobState"], len(starts("a"))) == ("CANCELLED", 1)


def disturb(slurm, event, task):
    if event == "requeue":
        slurm.run("scontrol", "requeue", task.job_id)
    elif event == "node down":
        slurm.fail_node("cpu1")
    else:
        slurm.preempt("cpu1")


@pytest.mark.parametrize("event", ["preemption", "preemption with grace", "requeue", "node down"])
def test_an_interrupted_task_is_pending_again_and_then_has_one_result(slurm, event):
    partition = "graceful" if "grace" in event else "cpu"
    (task,) = ps.submit_array(gated, ["a"], nodelist="cpu1", partition=partition, max_requeues=0)
    has_started("a")
    disturb(slurm, event, task)
    seen = set()
    until(lambda: seen.add(task.state) or len(starts("a")) == 2)
    open_gate()
    assert (task.result(PATIENCE), task.attempts, task.stdout()) == ("a", 2, "a is waiting\n" * 2)
    assert "pending" in seen
    assert seen <= {"pending", "running"}


@pytest.mark.parametrize(
    ("event", "error", "words"),
    [
        ("preemption", ps.TaskPreempted, "preempted"),
        ("preemption with grace", ps.TaskPreempted, "preempted"),
        ("node down", ps.TaskLost, "node failed"),
    ],
)
def test_without_requeue_an_interruption_is_the_matching_error(slurm, event, error, words):
    partition = "graceful" if "grace" in event else "cpu"
    (task,) = ps.submit_array(gated, ["a"], nodelist="cpu1", partition=partition, requeue=False)
    has_started("a")
    disturb(slurm, event, task)
    with pytest.raises(error, match=words):
        task.result(PATIENCE)


def test_a_node_that_fails_under_no_kill_is_not_taken_for_a_crash(slurm):
    (task,) = ps.submit_array(lambda: gated(ps.context().rank), [()], nodes=2, no_kill=True)
    has_started(0), has_started(1)
    slurm.run("scontrol", "update", "NodeName=cpu2", "State=DOWN", "Reason=test")
    slurm.run("scontrol", "update", "NodeName=cpu2", "State=RESUME", check=False)
    with pytest.raises(ps.TaskLost, match="node failed"):
        task.result(PATIENCE)


def test_a_full_queue_is_named(custom_slurm):
    slurm = custom_slurm(MaxJobCount=5)
    ps.settings.command_timeout = 3
    with pytest.raises(ps.SubmitError, match="queue is full.*workers="):
        ps.submit_array(abs, range(9))
    assert (slurm.live_jobs(), ps.sweeps()) == ([], [])


@pytest.mark.long
def test_our_own_files_answer_once_slurm_has_forgotten(custom_slurm):
    slurm = custom_slurm(MinJobAge=2)
    ps.settings.grace = 1

    def task(kind):
        return {"done": lambda: 1, "raises": lambda: 1 / 0}.get(kind, lambda: gated(kind))()

    sweep = ps.submit_array(task, ["done", "raises", "killed", "cancelled", "timed out"])
    seen, unseen = (ps.submit_array(abs, [1], hold=True) for _ in range(2))
    slurm.run("scancel", seen.job_ids[0])
    assert errors(seen) == [ps.TaskCancelled]
    array, unseen_array = sweep.job_ids[0], unseen.job_ids[0]
    pid, *_ = map(has_started, ["killed", "cancelled", "timed out"])
    os.kill(pid, signal.SIGKILL)
    slurm.run("scancel", f"{array}_3", unseen_array)
    slurm.run("scontrol", "update", f"JobId={array}_4", "EndTime=now+1")
    until(lambda: not slurm.run("squeue", "--noheader", "--states=all"), timeout=200)

    expected = [type(None), ZeroDivisionError, ps.TaskCrashed, ps.TaskCancelled, ps.TaskTimedOut]
    assert errors(ps.load(sweep.folder)) == expected
    assert errors(ps.load(seen.folder)) == [ps.TaskCancelled]
    with pytest.raises(ps.TaskLost, match="Slurm has forgotten it"):
        ps.load(unseen.folder).results(PATIENCE)


def test_accounting_answers_for_a_job_that_squeue_has_forgotten(slurm, wrap):
    sweep = ps.submit_array(abs, range(3), hold=True)
    slurm.run("scancel", sweep.job_ids[0])
    wrap("squeue", '"$REAL" "$@" | head -n 1')
    assert errors(ps.load(sweep.folder)) == [ps.TaskCancelled] * 3


def test_one_look_is_enough_for_every_job_that_squeue_has_forgotten(slurm, wrap):
    extended, other = (ps.submit_array(abs, [1], hold=True) for _ in range(2))
    extended.extend(abs, [2], hold=True)
    slurm.run("scancel", *(jobs := [*extended.job_ids, *other.job_ids]))
    for job in jobs:
        slurm.await_record(job, "CANCELLED")
    wrap("squeue", '"$REAL" "$@" | head -n 1')
    look = """
        import picklesubmit as ps
        from picklesubmit.session.scheduler import queue

        queue._SHORTEST_GAP = 600  # Otherwise a slow machine would ask again only because time has passed.
        print(*(task.state for sweep in ps.sweeps() for task in sweep))
    """
    assert run_script(look).split() == ["cancelled"] * 3


@pytest.mark.long
def test_a_wait_outlasts_a_controller_that_is_down(slurm):
    ps.settings.grace = 1
    sweep = ps.submit_array(gated, ["early", "late"])
    has_started("early"), has_started("late")
    slurm.stop_controller()
    try:
        open_gate("early")
        assert sweep[0].result(PATIENCE) == "early"
        with (
            pytest.warns(ps.PickleSubmitWarning, match="Slurm is not answering"),
            pytest.raises(TimeoutError),
        ):
            sweep.wait(20)
        assert sweep[1].state == "running"
    finally:
        slurm.start_controller()
    open_gate()
    assert sweep.results(PATIENCE) == ["early", "late"]
    slurm.release_ended_step(sweep[0].job_id)


@pytest.mark.filterwarnings("ignore:Slurm is not answering")
@pytest.mark.parametrize("fault", ["sleep 250", "exit 1", "exit 0", "echo 'Maintenance on Friday'"])
@pytest.mark.one_release
def test_broken_queries_declare_nothing_dead(slurm, wrap, fault):
    ps.settings.grace = 0
    sweep = ps.submit_array(gated, ["a", "b"], array_parallelism=1)
    ps.settings.command_timeout = 2
    for name in ("squeue", "sacct"):
        wrap(name, fault)
    with pytest.raises(TimeoutError):
        sweep.wait(5)
    sweep[1].cancel()
    assert slurm.live_jobs() == [sweep[0].job_id]
    open_gate()
    assert sweep[0].result(PATIENCE) == "a"


@pytest.mark.one_release
def test_an_unknown_state_is_not_an_end(slurm, wrap):
    ps.settings.grace = 0
    wrap("squeue", '"$REAL" "$@" | sed "s/|RUNNING|/|HIBERNATING|/"')
    sweep = ps.submit_array(gated, ["a"])
    has_started("a")
    with pytest.raises(TimeoutError):
        sweep.wait(4)
    open_gate()
    assert sweep.results(PATIENCE) == ["a"]


@pytest.mark.parametrize("squeue", ['exec "$REAL" "$@"', "exit 1"], ids=["listed", "unlisted"])
def test_another_job_with_our_id_is_neither_believed_nor_cancelled(custom_slurm, wrap, squeue):
    slurm = custom_slurm()
    old = ps.submit_array(abs, [1], hold=True)
    array = old.job_ids[0]
    slurm.stop_controller()
    shutil.rmtree(slurm.folder / "state")
    slurm.start_controller()
    new = ps.submit_array(gated, ["a"])
    assert new.job_ids == [array]
    has_started("a")
    wrap("squeue", squeue)
    ps.load(old.folder).cancel()
    open_gate()
    assert new.results(PATIENCE) == ["a"]


def test_an_older_record_in_accounting_is_not_our_end(slurm, wrap):
    wrap("squeue", '"$REAL" "$@" | head -n 1')
    wrap(
        "sacct",
        'echo "JobID|State|ExitCode|SubmitLine"; echo "${4#*=}_0|TIMEOUT|0:0|sbatch old.sh"; touch asked',
    )
    sweep = ps.submit_array(gated, ["a"])
    until(lambda: not sweep[0].done() and Path("asked").exists())
    with pytest.raises(TimeoutError):
        sweep.wait(2)
    open_gate()
    assert sweep.results(PATIENCE) == ["a"]


@pytest.mark.parametrize(
    "fault",
    [
        '"$REAL" "$@" >/dev/null; sleep 250',
        '"$REAL" "$@" >/dev/null; echo "Socket timed out on send/recv operation" >&2; exit 1',
        'echo "Quota: 93%"; echo 2027; "$REAL" "$@"; echo "Thank you"',
        'echo "Submitted batch job $("$REAL" "$@")"',
        'echo "$("$REAL" "$@");lab"',
    ],
    ids=["hangs", "times out", "chatty", "reworded", "names the cluster"],
)
def test_the_job_is_found_whatever_sbatch_says(slurm, wrap, fault):
    ps.settings.command_timeout = 5
    wrap("sbatch", fault)
    wrap("squeue", 'echo "$*" >>queries; echo "Welcome | to the cluster"; "$REAL" "$@"')
    sweep = ps.submit_array(gated, ["a", "b"])
    has_started("a"), has_started("b")
    assert sorted(slurm.live_jobs()) == [task.job_id for task in sweep]
    sweep[1].cancel()
    until(lambda: len(slurm.live_jobs()) == 1)
    open_gate()
    assert (sweep[0].result(PATIENCE), len(starts("a"))) == ("a", 1)
    assert ("--clusters=lab" in Path("queries").read_text()) == (";lab" in fault)


def test_a_controller_that_stalls_during_sbatch_runs_each_task_once(slurm):
    open_gate()
    slurm.signal_controller(signal.SIGSTOP)
    threading.Timer(13, slurm.signal_controller, [signal.SIGCONT]).start()
    assert ps.submit_array(gated, ["a"]).results(PATIENCE) == ["a"]
    until(lambda: not slurm.live_jobs())
    assert len(starts("a")) == 1


def test_a_submission_in_doubt_keeps_its_folder(slurm, wrap):
    ps.settings.command_timeout = 2
    wrap("sbatch", '"$REAL" "$@" >/dev/null; echo "Socket timed out" >&2; exit 1')
    wrap("squeue", "exit 1")
    with pytest.raises(ps.SubmitError, match="Do not submit again"):
        ps.submit_array(abs, [-1])
    assert ps.load("abs").results(PATIENCE) == [1]


@pytest.mark.parametrize(
    "config",
    [{"MaxArraySize": 3}, {"SchedulerParameters": f"{SCHEDULER},max_array_tasks=3"}],
    ids=["size", "tasks"],
)
def test_a_long_sweep_is_split_unasked(custom_slurm, config):
    custom_slurm(**config)
    sweep = ps.submit_array(lambda x: (x, interval(print(x))), range(8), array_parallelism=2, output="%a.out")
    order, intervals = zip(*sweep.results(PATIENCE), strict=True)
    assert (order, len(sweep.job_ids), Path("7.out").read_text()) == (tuple(range(8)), 3, "7\n")
    assert most_at_once(intervals) <= 2
    held = ps.submit_array(abs, range(8), hold=True)
    assert held[7].job_id == f"{held.job_ids[2]}_1"
    held[4].cancel()
    assert ps.load(held.folder).status() == {"pending": 7, "cancelled": 1}


def test_a_submit_limit_is_filled_and_named_once_nothing_fits(slurm):
    ps.submit_array(abs, range(5), qos="capped", hold=True)
    fed = ps.submit_array(abs, range(30), qos="capped", hold=True)
    with pytest.raises(ps.SubmitError, match="(?s)QOSMaxSubmitJobPerUserLimit.*Wait until some have ended"):
        ps.submit_array(abs, range(30), qos="capped")
    assert (len(slurm.live_jobs()), sum(bool(task.job_id) for task in fed), len(ps.sweeps())) == (20, 14, 2)


def test_a_refused_second_array_takes_the_first_back(custom_slurm, wrap):
    slurm = custom_slurm(MaxArraySize=3)
    wrap(
        "sbatch", '[[ ${!#} == 0 ]] && exec "$REAL" "$@"; echo "Batch job submission failed: No" >&2; exit 1'
    )
    with pytest.raises(ps.SubmitError, match="failed: No"):
        ps.submit_array(gated, range(5))
    until(lambda: not slurm.live_jobs(), timeout=30)
    assert ps.sweeps() == []


def test_a_job_that_can_never_start_warns_at_once(slurm):
    with pytest.warns(ps.PickleSubmitWarning, match="will not start.*Partition"):
        sweep = ps.submit_array(abs, [1], partition="gpu", time="24h", check=False)
    assert sweep[0].reason.startswith("Partition")


@pytest.mark.one_release
def test_sweeps_and_threads_share_queries_that_back_off(slurm, wrap):
    ps.settings.poll_interval = 30
    sweeps = [ps.submit_array(abs, range(50), hold=True) for _ in range(6)]
    for name in ("squeue", "sacct", "scontrol"):
        wrap(name, f'echo {name} >>calls; exec "$REAL" "$@"')

    with ThreadPoolExecutor(2 * len(sweeps)) as pool:
        waits = [pool.submit(sweep.wait, 12) for sweep in sweeps * 2]
        while not all(wait.done() for wait in waits):
            assert {task.state for task in sweeps[0]} == {"pending"}
            time.sleep(0.2)
    for wait in waits:
        with pytest.raises(TimeoutError):
            wait.result()
    calls = Path("calls").read_text().split()
    assert set(calls) == {"squeue"}
    assert len(calls) <= 6


def test_a_site_that_overwrites_the_comment(slurm):
    ps.settings.grace = 0
    for sweep in [ps.submit_array(abs, [1], hold=True) for _ in range(2)]:
        slurm.run("scontrol", "update", f"JobId={sweep.job_ids[0]}", "Comment=billing")
    # The second sweep is judged by the reply that the first one asked for.
    assert [(sweep[0].state, sweep[0].reason) for sweep in ps.sweeps()] == [("pending", "JobHeldUser")] * 2
