"""Ids and indices, tasks in the place of indices, and what extend keeps."""

import numpy
import pytest
from helpers import PATIENCE, gated, has_started, open_gate

import picklesubmit as ps

RESUMING = {"name": "tune", "resume": True, "workers": 1}


def test_an_id_stays_with_its_task_and_is_never_given_to_another(local):
    def task(_):
        return ps.context().id

    first = local(task, ["a", "b"], **RESUMING)
    assert first.results(PATIENCE) == [0, 1]
    sweep = local(task, ["c", "b"], **RESUMING)
    assert sweep.results(PATIENCE) == [task.id for task in sweep] == [2, 1]
    (added,) = sweep.extend(task, ["d"])
    assert (added.index, added.id, added.result(PATIENCE), added.debug()) == (2, 3, 3, 3)


def test_no_two_tasks_get_the_same_index(local):
    def task(_):
        return ps.context().index

    local(task, ["old"], **RESUMING).wait(PATIENCE)
    assert local(task, ["old", "last"], **RESUMING).results(PATIENCE) == [0, 1]
    sweep = local(task, ["new", "old"], **RESUMING)
    assert sweep.results(PATIENCE) == sweep.retry(only=[0, 1]).results(PATIENCE) == [2, 0]
    (added,) = sweep.extend(task, ["more"])
    assert added.result(PATIENCE) == added.debug() == 3


def test_tasks_are_taken_wherever_indices_are_even_after_they_have_moved(local):
    a, b, c = local(gated, ["a", "b", "c"], **RESUMING)
    has_started("a")
    sweep = local(gated, ["b", "a"], **RESUMING)
    assert (sweep[a].index, sweep[b].args) == (1, ("b",))
    sweep.cancel(only=[b, c])
    assert [task.state for task in sweep] == ["cancelled", "running"]
    assert isinstance(c.exception(PATIENCE), ps.TaskCancelled)
    sweep.cancel(only=numpy.int64(1))
    assert sweep[a].state == "cancelled"
    open_gate()
    assert sweep.retry(only=b)[0].result(PATIENCE) == "b"
    with pytest.raises(ps.OptionError, match="left out by a resume"):
        sweep.retry(only=[c])
    other = local(abs, [1])
    for method in (other.cancel, other.prune, other.retry):
        with pytest.raises(ps.OptionError, match="this sweep's own tasks"):
            method(only=[a])
        with pytest.raises(ps.OptionError, match="True"):
            method(only=[True])


def test_extend_keeps_the_options_but_not_the_hold_and_a_wait_under_way_does_not_see_it(slurm):
    def task(x):
        return x, ps.context().world_size

    sweep = ps.submit_array(task, [0], hold=True, time="7m", resources=lambda _: {"ntasks": 2})
    under_way = sweep.as_completed(PATIENCE)
    (added,) = sweep.extend(task, [1], comment="more")
    assert added.result(PATIENCE) == (1, 1)
    assert slurm.job(added.job_id)["TimeLimit"] == "00:07:00"
    slurm.run("scontrol", "release", sweep.job_ids[0])
    assert [task.result() for task in under_way] == [(0, 2)]
    assert len(list(sweep.as_completed(0))) == 2
