"""A bad node, ``max_failures`` and ``task_time``."""

import ctypes
import os
import time
import warnings
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_there, open_gate, shellcheck, until

import picklesubmit as ps

BAD = "cpu1"


def is_on_bad_node():
    return os.environ["SLURMD_NODENAME"] == BAD


def slow_unless_on_bad_node(x):
    if is_on_bad_node():
        raise RuntimeError("no device")
    return gated(x)


def bad_node_is_known(sweep):
    return list(sweep.folder.glob(f"submissions/0/notes/*-{BAD}.rec"))


def retry_without_bad_node(sweep):
    with pytest.warns(ps.PickleSubmitWarning, match=f"excludes {BAD}.*exclude=None"):
        return sweep.retry().results(PATIENCE)


@pytest.mark.parametrize(
    ("options", "most_failed"),
    [
        ({"workers": 2, "exclusive": True, "retries": 1}, 0),
        ({"workers": 2, "exclusive": True, "tasks_at_once": 5}, 3),
        ({"workers": 2, "exclusive": True, "requeue": False}, 3),
    ],
    ids=["retries", "lanes", "no requeue"],
)
def test_a_bad_node_costs_at_most_three_packed_tasks(slurm, options, most_failed):
    sweep = ps.submit_array(slow_unless_on_bad_node, range(30), **options)
    # No task has succeeded yet when the bad node has had its three.
    until(lambda: len(list(sweep.folder.glob("submissions/0/nodes/failed,*"))) >= 3)
    open_gate()
    assert sweep.wait(PATIENCE).status()["done"] == 30 - most_failed
    if most_failed:
        (group,) = sweep.failures()
        assert f" on {BAD}: RuntimeError" in group.heading
        assert retry_without_bad_node(sweep) == list(range(30))
    assert any(f"leaves {BAD}" in log.read_text() for log in sweep.folder.glob("submissions/0/logs/*.err"))


@pytest.mark.one_release
def test_a_bad_argument_does_not_excuse_a_bad_node_that_raises_the_same(slurm):
    def task(x):
        if is_on_bad_node():
            until(lambda: list(Path().glob(".picklesubmit/*/submissions/0/nodes/harmless,*")))
            Path(f"failed-{x}").touch()
        if is_on_bad_node() or x < 2:
            raise FileNotFoundError(x)
        until(lambda: x < 4 or len(list(Path().glob("failed-*"))) >= 3)

    sweep = ps.submit_array(task, range(20), workers=2, exclusive=True, retries=1).wait(PATIENCE)
    assert [(group.indices, group.nodes) for group in sweep.failures()] == [([0, 1], [])]


@pytest.mark.one_release
def test_retries_are_not_spent_on_a_bad_node_under_max_failures(slurm):
    sweep = ps.submit_array(
        slow_unless_on_bad_node, range(14), workers=2, exclusive=True, retries=1, max_failures=2
    )
    until(
        lambda: len(list(sweep.folder.glob("submissions/0/nodes/failed,*"))) >= 3 or sweep.status()["failed"]
    )
    open_gate()
    assert sweep.results(PATIENCE) == list(range(14))


@pytest.mark.one_release
@pytest.mark.parametrize("tasks_at_once", [1, 2])
def test_bad_arguments_in_one_input_file_do_not_condemn_its_node(slurm, tasks_at_once):
    def task(x):
        Path(os.environ["SLURMD_NODENAME"]).touch()
        until(lambda: is_there("cpu1") and is_there("cpu2"))
        assert x not in (0, 2, 4)
        time.sleep(0.2)

    sweep = ps.submit_array(task, range(16), workers=2, exclusive=True, tasks_at_once=tasks_at_once).wait(
        PATIENCE
    )
    assert [(group.indices, group.nodes) for group in sweep.failures()] == [([0, 2, 4], [])]
    assert not list(sweep.folder.glob("submissions/0/notes/*bad-node*"))


@pytest.mark.one_release
def test_a_node_is_cleared_once_a_retry_has_failed_in_the_same_way_elsewhere(slurm):
    sweep = ps.submit_array(fails_until_mended, [1, 2, 3], exclude="cpu2", workers=1).wait(PATIENCE)
    (sweep.folder / f"submissions/0/notes/once-bad-node-{BAD}.rec").touch()
    sweep.extend(abs, [0], exclude=BAD)
    assert sweep.wait(PATIENCE).failures()[0].nodes == [BAD]
    assert sweep.retry(exclude=BAD).wait(PATIENCE).failures()[0].nodes == []
    with warnings.catch_warnings():
        warnings.simplefilter("error", ps.PickleSubmitWarning)
        sweep.retry(hold=True).cancel()


@pytest.mark.one_release
@pytest.mark.parametrize("fails", [lambda x: True, lambda x: 10 <= x < 30], ids=["all", "range"])
def test_bad_arguments_are_not_taken_for_a_bad_node(slurm, fails):
    def task(x):
        Path(os.environ["SLURMD_NODENAME"]).touch()
        until(lambda: is_there("cpu1") and is_there("cpu2"))
        assert not fails(x)
        time.sleep(0.05)

    sweep = ps.submit_array(task, range(40), workers=2, exclusive=True).wait(PATIENCE)
    assert [group.indices for group in sweep.failures()] == [list(filter(fails, range(40)))]
    assert {task.attempts for task in sweep} == {1}
    assert not list(sweep.folder.glob("submissions/0/notes/*bad-node*"))


def test_lone_tasks_and_their_retries_leave_a_bad_node(slurm):
    sweep = ps.submit_array(slow_unless_on_bad_node, range(7), exclusive=True, retries=1, hold=True)
    slurm.run("scontrol", "update", f"JobId={sweep.job_ids[0]}_0", f"ExcNodeList={BAD}")
    slurm.run("scontrol", "release", f"{sweep.job_ids[0]}_0")
    has_started(0)
    slurm.run("scontrol", "release", f"{sweep.job_ids[0]}_[1-6]")
    until(lambda: bad_node_is_known(sweep))
    open_gate()
    assert sweep.wait(PATIENCE).status() == {"done": 5, "failed": 2}
    assert sweep.failures()[0].nodes == [BAD]
    assert retry_without_bad_node(sweep) == list(range(7))


def test_later_parts_are_kept_off_a_bad_node(slurm):
    sweep = ps.submit_array(slow_unless_on_bad_node, range(3), max_queued=1, exclude="gpu1", hold=True)
    (sweep.folder / f"submissions/0/notes/once-bad-node-{BAD}.rec").touch()
    sweep[0].cancel()
    until(lambda: sweep.status() and len(sweep.job_ids) > 1)
    assert f"ExcNodeList={BAD},gpu1" in slurm.run("scontrol", "show", "job", sweep.job_ids[1])
    sweep.cancel()


@pytest.mark.one_release
def test_a_retry_avoids_a_node_where_the_set_up_has_failed(slurm):
    sweep = ps.submit_array(
        abs, range(5), exclusive=True, hold=True, setup_commands=f'test "$SLURMD_NODENAME" != {BAD}'
    )
    array = sweep.job_ids[0]
    for elements, other in (("[0-2]", "cpu2"), ("[3-4]", BAD)):
        slurm.run("scontrol", "update", f"JobId={array}_{elements}", f"ExcNodeList={other}")
        slurm.run("scontrol", "release", f"{array}_{elements}")
        sweep[int(elements[1])].exception(PATIENCE)
        until(lambda: not sweep.status()["running"] and sweep.status()["pending"] in (0, 2))
    assert [(group.indices, group.nodes) for group in sweep.wait(PATIENCE).failures()] == [([0, 1, 2], [BAD])]
    assert retry_without_bad_node(sweep) == list(range(5))


def fails_until_mended(x):
    with open("calls", "a") as file:
        print(x, file=file)
    assert x == 0 or is_there("mended")
    return x


def check_halted(sweep, count, calls):
    assert sweep.wait(PATIENCE).status() == {"done": 1, "failed": 2, "cancelled": count - 3}
    with pytest.raises(ps.TaskCancelled, match="max_failures=2"):
        sweep[-1].result()
    assert sweep[-1].attempts == 0
    assert len(Path("calls").read_text().split()) == calls
    Path("mended").touch()
    assert sweep.retry().results(PATIENCE) == list(range(count))


@pytest.mark.parametrize("options", [{"array_parallelism": 1}, {"workers": 1}], ids=["lone", "packed"])
def test_max_failures_counts_a_task_once_its_retries_are_spent(submit, options):
    sweep = submit(fails_until_mended, range(5), max_failures=2, retries=1, **options)
    check_halted(sweep, 5, calls=5)


@pytest.mark.one_release
def test_max_failures_needs_no_client_and_ends_the_feeding(slurm):
    sweep = ps.submit_array(fails_until_mended, range(5), max_failures=2, max_queued=1)
    until(lambda: not slurm.live_jobs())
    check_halted(sweep, 5, calls=3)


def test_max_failures_holds_across_the_sets_of_resources(local):
    def task(x):
        until(lambda: x < 2 or list(Path().glob(".picklesubmit/*/submissions/1/notes/once-halted.rec")))
        assert x >= 2

    sweep = local(task, range(9), max_failures=2, workers=1, resources=lambda x: {"retries": int(x >= 2)})
    counts = sweep.wait(PATIENCE).status()
    assert counts["failed"] == 2
    assert counts["cancelled"] >= 6


@pytest.mark.parametrize("options", [{"retries": 1}, {"time": "10m", "max_time": "20m"}], ids=str)
def test_task_time_ends_a_task_that_is_stuck_in_c_code(local, options):
    def task(x):
        while x == 1:
            ctypes.PyDLL(None).pause()  # It keeps the GIL.
        return x

    sweep = local(task, range(3), workers=1, task_time="3s", **options)
    first, error, last = sweep.results(PATIENCE, return_exceptions=True)
    assert (first, last, sweep[1].attempts) == (0, 2, 1)
    assert isinstance(error, ps.TaskTimedOut)
    assert "task_time=3s" in str(error)
    assert "launcher" not in str(error)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"task_time": "1m"}, "Add workers="),
        ({"task_time": "2m", "time": "1m", "workers": 1}, "longer than time="),
        ({"max_failures": 0}, "max_failures=0 is not valid"),
        ({"resources": lambda _: {"max_failures": 1}}, "for the whole sweep"),
    ],
)
def test_refusals(local, options, advice):
    with pytest.raises(ps.OptionError, match=advice):
        local(abs, [1], **options)


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"nodelist": BAD}], ids=str)
def test_the_scripts_pass_shellcheck(options):
    script = ps.to_array_batch_script("dest", abs, [1, 2], max_failures=1, check=False, **options)
    assert shellcheck(*Path("dest").glob("**/launch.sh")) == "", script
