"""Sweeps that commit c886c99 has stored open whole, and go on."""

import json
import subprocess
import sys
import typing

import pytest
import stored_project
from helpers import PATIENCE, until

import picklesubmit as ps

INVERTED = [1, 2, 4, 0, 5, 8, 10, 16]


@pytest.fixture
def trials(isolated):
    with stored_project.unpacked() as module:
        yield module


def outcomes(sweep):
    values = sweep.results(PATIENCE, return_exceptions=True)
    return [type(value) if isinstance(value, BaseException) else value for value in values]


def steps(task):
    return [int(line) for line in (task.workdir / "steps.txt").read_text().split()]


def test_packed_tasks_that_another_element_took_open_whole(trials):
    sweep = ps.load("packed")
    assert outcomes(sweep) == [1 / n if n else ZeroDivisionError for n in INVERTED]
    assert [(task.job_id, task.stdout()) for task in sweep] == [("1_1", f"row {n}\n") for n in range(8)]
    assert sweep.to_dict()["size"] == INVERTED
    assert "return 1 / n" in sweep.failures()[0].traceback


def test_a_fed_sweep_whose_memory_grew_opens_whole(trials):
    sweep = ps.load("fed")
    assert outcomes(sweep) == [(1, 100), (130, 200), (2, 100)]
    assert [(task.job_id, task.attempts) for task in sweep] == [("3_0", 1), ("7_0", 2), ("8_0", 1)]


def test_reports_checkpoints_and_workdirs_of_a_pruned_sweep_open_whole(trials):
    sweep = ps.load("training")
    assert outcomes(sweep) == [(1, 4), (1, 1), trials.Diverged, (1, 4)]
    assert sweep[2].exception().step == 2
    assert sweep.history()[["task", "step", "loss"]].values.tolist() == [
        [index, step, lr / step]
        for index, (lr, last) in enumerate([(2, 4), (3, 1), (1, 2), (0.5, 4)])
        for step in range(1, last + 1)
    ]
    assert sweep.to_dict()["pruned"] == [False, True, False, False]
    assert [task.load_checkpoint()["step"] for task in sweep] == [4, 1, 2, 4]
    assert [steps(task) for task in sweep] == [[1, 2, 3, 4], [1], [1, 2], [1, 2, 3, 4]]
    assert sweep.best("loss").kwargs == {"lr": 0.5}


def test_a_retry_goes_on_from_the_stored_checkpoint_and_workdir(trials):
    """At step 3, what the other tasks stored outranks it."""
    task = ps.load("training").retry()[2]
    assert (task.result(PATIENCE), task.attempts, steps(task)) == ((3, 3), 2, [1, 2, 3])


def test_a_resumed_sweep_opens_with_its_rows_as_they_were_moved(trials):
    sweep = ps.load("resumed")
    assert [(task.id, task.result(0)) for task in sweep] == [(3, "D"), (2, "C"), (0, "A")]
    assert [(task.workdir / "word.txt").read_text() for task in sweep] == list("dca")


def test_a_resume_keeps_the_stored_results_and_brings_back_a_hidden_one(trials, local):
    sweep = local(trials.shout, list("abcde"), name="resumed", resume=True)
    assert outcomes(sweep) == list("ABCDE")
    assert [(task.id, task.attempts) for task in sweep] == [(n, 1) for n in range(5)]
    assert [task.load_checkpoint() for task in sweep] == list("abcde")


def test_a_resume_of_a_pruned_sweep_runs_only_what_had_failed(trials, local):
    settings = [task.kwargs for task in ps.load("training")]
    sweep = local(trials.train, settings, name="training", resume=True, prune=ps.ASHA("loss"))
    assert outcomes(sweep) == [(1, 4), (1, 1), (3, 3), (1, 4)]
    assert [task.attempts for task in sweep] == [1, 1, 2, 1]


def test_pickles_that_name_our_functions_load(trials):
    arguments = [task.args[0] for task in ps.load("pickles")]
    lock, sentinel, config, cached, dispatcher, orphan, paths, sweep, task = arguments
    assert (lock, sentinel, config) == (trials.LOCK, trials.MISSING, trials.CONFIG)
    assert (cached(-1), cached(-1), cached.cache_info().hits) == (1, 1, 1)
    assert (dispatcher(1), dispatcher("text"), orphan) == ("a number", "something", trials.extra.double)
    assert type(paths).__annotations__ == {"data": "Path"}
    assert (sweep.results(0), task.result(0)) == (list("DCA"), "C")
    context, power = ps.load("calls").results(0)
    assert (context.id, context.index, context.world_size, power) == (0, 0, 1, 8)
    shape = type(ps.load("annotated")[0].args[0])
    assert shape.__name__ == "Shape"
    if sys.version_info >= (3, 14):
        assert typing.get_type_hints(shape) == {"width": int}


def test_a_held_sweep_can_be_pruned_extended_released_and_read(custom_slurm, trials):
    """Its jobs, the keeper among them, are queued again with the same ids and arguments."""
    slurm = custom_slurm(FirstJobId=9)
    for line in (stored_project.ROOT / "sbatch-calls.jsonl").read_text().splitlines():
        call = json.loads(line)
        subprocess.run(["sbatch", *call["arguments"]], cwd=call["cwd"], check=True)
    sweep = ps.load("held")
    until(lambda: sweep[0].reason == "JobHeldUser")
    sweep.prune(1)
    sweep.extend(trials.train_queued, [3.0, 0.25])
    slurm.run("scontrol", "release", "9")
    until(lambda: not slurm.live_jobs())  # No client looks, so keepers must queue the rest.
    ran, runners = zip(*ps.load("held").results(0), strict=True)
    assert ran == ((1, 4), (1, 1), (1, 4), (1, 1), (1, 4))
    assert all("/runners/e8e85874/runner.zip/" in runner for runner in runners[:3])
    assert [steps(task)[-1] for task in sweep] == [4, 1, 4, 1, 4]
    assert sweep.best("loss").args == (0.25,)
