"""Under cgroups the kernel kills one process, but Slurm blames the whole step, and only as it ends."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import PATIENCE, gated, has_started, open_gate, until

import picklesubmit as ps

HOG = "b'x' * (900 << 20)"


@pytest.fixture
def confined(custom_slurm):
    return custom_slurm(confined=True)


def make_task():
    def task(*steps):
        for step in steps:
            if step == "hog":
                eval(HOG)
            elif step == "child hogs":
                subprocess.run([sys.executable, "-c", HOG])
            elif step == "kill itself":
                os.kill(os.getpid(), signal.SIGKILL)
            elif step == "raise":
                raise ValueError("its own")
            else:
                gated(step)

    return task


def errors(tasks):
    return [type(task.exception(PATIENCE)) for task in tasks]


def test_only_the_kernels_victim_in_a_packed_element_is_out_of_memory_from_first_to_last(confined):
    fates = [("hog",), ("kill itself",), ("child hogs", "raise"), ("kill itself",), ("a",), ("b",)]
    sweep = ps.submit_array(make_task(), fates, workers=1, mem="200M")
    expected = [ps.TaskOutOfMemory, ps.TaskCrashed, ValueError, ps.TaskCrashed]
    has_started("a")
    assert errors(sweep[:4]) == expected
    confined.run("scancel", sweep.job_ids[0])
    until(lambda: not confined.live_jobs())
    assert errors(ps.load(sweep.folder)) == [*expected, ps.TaskCancelled, ps.TaskCancelled]

    fates = [("child hogs", "c"), ("d", "kill itself")]
    side_by_side = ps.submit_array(make_task(), fates, workers=1, tasks_at_once=2, mem="200M")
    has_started("c")
    time.sleep(2)  # Two deaths between the same two looks at the kernel's count cannot be told apart.
    open_gate("d")
    assert errors(side_by_side[1:]) == [ps.TaskCrashed]


def test_a_lone_task_is_out_of_memory_only_if_that_is_what_ended_it(confined):
    fates = [("hog",), ("child hogs", "raise"), ("child hogs",), ("child hogs", "a")]
    sweep = ps.submit_array(make_task(), fates, mem="200M")
    has_started("a")
    confined.run("scancel", sweep[3].job_id)
    assert errors(sweep) == [ps.TaskOutOfMemory, ValueError, type(None), ps.TaskCancelled]
    assert "the kernel killed one of its processes" in str(sweep[1].exception().__cause__)

    def ranks(task):
        signal.signal(signal.SIGTERM, lambda *_: [][0])  # As when a collective call breaks.
        task(*[("zero",), ("one", "hog")][ps.context().rank])

    sweep = ps.submit_array(ranks, [make_task()], ntasks=2, nodes=2, mem="200M")
    has_started("zero")
    open_gate("one")
    with pytest.raises(ps.TaskOutOfMemory, match=r"(?s)rank 1\) exceeded.*0\.1\.err"):
        sweep.results(PATIENCE)
