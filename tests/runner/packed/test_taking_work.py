"""Packed elements take work as they free up."""

import os
import signal
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, only_file, open_gate, starts, until
from hypothesis import given
from hypothesis import strategies as st

import picklesubmit as ps
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.picklerunner.packed import claims, progress


def counted(n, slow=()):
    with open(f"call-{n}", "a") as file:
        print(os.environ["PICKLESUBMIT_ELEMENT"], file=file)
    return gated(n) if n in slow else n


def callers(count):
    """For each task, the elements that have called it."""
    names = set(os.listdir())
    return [Path(f"call-{n}").read_text().split() if f"call-{n}" in names else [] for n in range(count)]


def release(slurm, sweep, *indices):
    slurm.run("scontrol", "release", ",".join(f"{sweep.job_ids[0]}_{index}" for index in indices))


@given(st.integers(1, 5000), st.integers(1, 40))
def test_the_ranges_of_an_input_file_are_few_and_have_each_task_once(size, processes):
    ranges = claims.ranges_of(size, processes)
    assert sorted(position for positions in ranges for position in positions) == list(range(size))
    assert min(size, processes) <= len(ranges) <= 7 * processes


@pytest.mark.parametrize("processes", [1, 2])
def test_no_task_waits_behind_a_slow_neighbour(submit, processes):
    sweep = submit(lambda n: counted(n, slow=[6]), range(200), workers=2, tasks_at_once=processes)
    until(lambda: sweep.status() == {"done": 199, "running": 1})
    open_gate()
    assert sweep.results(PATIENCE) == list(range(200))
    assert [[task.job_id.rpartition("_")[2]] for task in sweep] == callers(200)


def test_on_the_far_side_one_element_takes_the_work_of_those_that_never_start(slurm, ssh):
    ssh.make_default()
    sweep = ps.submit_array(abs, range(200), host="cluster", workers=4, hold=True)
    release(slurm, sweep, 2)
    until(lambda: not slurm.live_jobs())
    assert ps.load(sweep.folder).results(PATIENCE) == list(range(200))


def test_elements_that_never_start_strand_nothing_and_leave_the_queue(slurm):
    sweep = ps.submit_array(lambda n: print(n) or n, range(200), workers=4, hold=True)
    later = ps.submit_array(lambda: sum(sweep.results(0)), [()], dependency=sweep)
    assert {task.job_id for task in sweep} == {f"{sweep.job_ids[0]}_{index}" for index in range(4)}
    release(slurm, sweep, 2)
    until(lambda: not slurm.live_jobs())
    assert later.results(0) == [sum(range(200))]
    assert {(task.job_id, task.stdout() == f"{task.index}\n") for task in sweep} == {
        (f"{sweep.job_ids[0]}_2", True)
    }


def test_spare_elements_stay_for_a_job_that_needs_their_success(slurm):
    sweep = ps.submit_array(abs, range(8), workers=2, hold=True)
    later = ps.submit_array(abs, [-1], dependency=f"afterok:{sweep.job_ids[0]}")
    release(slurm, sweep, 0)
    until(lambda: slurm.job(f"{sweep.job_ids[0]}_0")["JobState"] == "COMPLETED")
    release(slurm, sweep, 1)
    assert later.results(PATIENCE) == [1]


def test_an_element_that_is_cancelled_costs_only_the_task_that_it_was_running(slurm):
    sweep = ps.submit_array(lambda n: counted(n, slow=[0]), range(40), workers=2, hold=True)
    release(slurm, sweep, 0)
    has_started(0)
    slurm.run("scancel", sweep[0].job_id)
    until(sweep[0].done)
    assert sweep.status() == {"cancelled": 1, "pending": 39}
    release(slurm, sweep, 1)
    assert sweep.results(PATIENCE, return_exceptions=True)[1:] == list(range(1, 40))
    assert list(map(len, callers(40))) == [1] * 40


@pytest.mark.parametrize("has_marker_ended", [True, False], ids=["by its marker", "by Slurm's word"])
def test_the_run_of_a_dead_element_is_taken_up_where_it_was_left(slurm, has_marker_ended):
    sweep = ps.submit_array(lambda n: counted(n, slow=[0]), range(10), workers=2, hold=True)
    release(slurm, sweep, 0)
    has_started(0)
    slurm.run("scancel", sweep[0].job_id)
    until(lambda: len(slurm.live_jobs()) == 1)
    # This is how it would have been left by a node that failed just as the task began.
    folder = SweepFolder(sweep.folder).submission(0)
    only_file(sweep, "claims/run.0.0.4").rename(
        folder.claims / claims.Claim(0, 0, 5, claims.Holder(0, 0)).name
    )
    if not has_marker_ended:
        folder.marker(0, 0).write_text(f"start {sweep[0].job_id}\n")
    release(slurm, sweep, 1)
    assert sweep.results(PATIENCE, return_exceptions=True)[1:] == list(range(1, 10))
    assert callers(10) == [["0"], *[["1"]] * 9]


def test_a_claim_is_not_taken_from_an_element_that_is_only_slow(slurm, wrap):
    wrap("squeue", '[[ $PICKLESUBMIT_ELEMENT == 1 ]] && echo "$*" >>questions; exec "$REAL" "$@"')
    (questions := Path("questions")).touch()
    sweep = ps.submit_array(lambda n: counted(n, slow=[0]), range(10), workers=2, hold=True)
    release(slurm, sweep, 0)
    has_started(0)
    held = SweepFolder(sweep.folder).submission(0).claims / claims.Claim(0, 0, 4, claims.Holder(0, 0)).name
    until(held.with_name("run.0.0.4").exists)
    held.with_name("run.0.0.4").rename(held)
    release(slurm, sweep, 1)
    until(lambda: sweep.status()["done"] == 5)
    # By its second question about the holder, the idle element has acted on Slurm's first answer.
    until(lambda: questions.read_text().count(f"--jobs={sweep[0].job_id} ") >= 2)
    assert (held.exists(), sweep.status()) == (True, {"done": 5, "running": 1, "pending": 4})


def test_a_task_that_was_taken_is_found_again_after_a_requeue(local):
    def task(n):
        return n if ps.context().attempt else ps.context().requeue()

    sweep = local(task, range(6), workers=3, array_parallelism=1)
    assert (sweep.results(PATIENCE), [task.attempts for task in sweep]) == (list(range(6)), [2] * 6)
    assert len({task.job_id for task in sweep}) == 1


def test_a_task_that_began_late_runs_again_with_the_whole_limit(local):
    def task(seconds):
        time.sleep(0 if ps.context().attempt else seconds)
        return os.getenv("SLURM_RESTART_COUNT")

    sweep = local(task, [0.5, 250], workers=1, time="10s", signal=None)
    assert (sweep.results(PATIENCE), [task.attempts for task in sweep]) == ([None, "1"], [1, 2])


@pytest.mark.parametrize(
    ("delay", "limit", "is_late"), [(0.2, 4, False), (0.3, 4, True), (30, 3600, False), (40, 3600, True)]
)
def test_a_task_began_late_only_if_it_lost_a_noticeable_share_of_the_limit(delay, limit, is_late):
    assert progress.is_late(100 + delay, first_began=100, cut_off=100 + limit) == is_late


def test_a_killed_packer_runs_no_task_twice_but_the_one_in_hand(local):
    sweep = local(lambda n: counted(n, slow=[50]), range(100), workers=1, retries=1)
    packer = Path(f"/proc/{has_started(50)}/stat").read_text().rpartition(")")[2].split()[1]
    os.kill(int(packer), signal.SIGKILL)
    has_started(50, times=2)
    open_gate()
    assert sweep.results(PATIENCE) == list(range(100))
    assert ([len(each) for each in callers(100)].count(1), len(starts(50))) == (99, 2)
