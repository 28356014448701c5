"""A task's process ends as a script does: after its threads, its children and its exit handlers."""

import atexit
import json
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import PATIENCE, cli, gated, has_started, is_there, open_gate, until

import picklesubmit as ps


def save():
    gated("save")
    Path("saved").touch()


def save_in_background(kind):
    if kind == "thread":
        threading.Thread(target=save, name="saver").start()
    elif kind == "process":
        multiprocessing.get_context("fork").Process(target=save, name="saver").start()
    else:
        atexit.register(save)
    return kind


@pytest.mark.parametrize(
    ("kind", "options", "awaited"),
    [
        ("thread", {}, "thread 'saver'"),
        ("process", {"workers": 1}, "process 'saver'"),
        ("handler", {"workers": 1}, "exit handler test_finishing.save"),
    ],
)
def test_the_value_comes_at_once_and_followers_wait_for_the_save(submit, kind, options, awaited):
    first = submit(save_in_background, [kind], **options)
    assert first.results(PATIENCE) == [kind]
    later = submit(is_there, ["saved"], dependency=first)
    assert until(first.finishing) == {0: awaited}
    assert awaited in first[0].stderr()
    assert submit(abs, [-1]).results(PATIENCE) == [1]  # By now `later` has had its chance to start too early.
    assert later[0].state == "pending"
    open_gate()
    assert later.results(PATIENCE) == [True]
    assert first.finishing() == {}


def test_status_names_the_wait_and_clean_spares_the_sweep(local):
    sweep = local(save_in_background, ["thread"], name="saving")
    until(sweep.finishing)
    assert "finishing: task 0 waits for thread 'saver'" in cli("status", "saving")
    assert json.loads(cli("status", "saving", "--json"))["finishing"] == {"0": "thread 'saver'"}
    assert "keep (finishing)" in cli("clean", "--yes")
    open_gate()
    until(lambda: not sweep.finishing())


@pytest.mark.parametrize("kind", ["process", "thread", "pool"])
def test_a_crash_of_the_next_packed_task_does_not_end_a_librarys_save(local, kind):
    def task(number):
        if number:
            os._exit(3)
        command = "sleep 0.3; touch saved"
        if kind == "pool":
            ThreadPoolExecutor(1).submit(os.system, command)
        else:
            start = threading.Thread if kind == "thread" else multiprocessing.get_context("fork").Process
            start(target=os.system, args=[command]).start()

    assert isinstance(local(task, range(2), workers=1)[1].exception(PATIENCE), ps.TaskCrashed)
    assert Path("saved").exists()


def test_cancelling_the_rest_spares_a_packed_tasks_save(local):
    sweep = local(save_in_background, ["thread"] * 2, workers=1)
    until(sweep.finishing)
    sweep.cancel()
    open_gate()
    until(lambda: not sweep.finishing())
    assert (sweep.status(), Path("saved").exists()) == ({"done": 1, "cancelled": 1}, True)


@pytest.mark.one_python
def test_a_long_save_does_not_hold_up_the_next_packed_task(local):
    sweep = local(lambda number: number or save_in_background("thread"), range(2), workers=1)
    assert sweep.results(PATIENCE) == ["thread", 1]
    later = local(is_there, ["saved"], dependency=sweep)
    assert sweep.finishing() == {0: "thread 'saver'"}
    open_gate()
    assert later.results(PATIENCE) == [True]


def test_an_error_is_not_held_back_for_long(local):
    def task():
        from picklesubmit.picklerunner import shutdown

        shutdown._SECONDS_AFTER_FAILURE = 1
        threading.Thread(target=time.sleep, args=[10 * PATIENCE], name="stuck").start()
        raise KeyError

    (failed,) = local(task, [()])
    assert isinstance(failed.exception(PATIENCE), KeyError)
    assert "no time is left to wait for thread 'stuck'" in failed.stderr()


def test_the_wait_ends_before_the_time_limit_so_that_followers_start(slurm):
    def task():
        gated("task")
        save_in_background("thread")

    first = ps.submit_array(task, [()], time="10m")
    later = ps.submit_array(abs, [-1], dependency=first)
    has_started("task")
    slurm.run("scontrol", "update", f"JobId={first[0].job_id}", "EndTime=now+9")
    open_gate("task")
    assert later.results(PATIENCE) == [1]
    assert "no time is left to wait for thread 'saver'" in first[0].stderr()
