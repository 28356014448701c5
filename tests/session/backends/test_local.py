"""What only the local back end does."""

import json
import os
import signal
from pathlib import Path

import pytest
from helpers import (
    PATIENCE,
    gated,
    has_started,
    interval,
    is_running,
    most_at_once,
    only_file,
    open_gate,
    starts,
    until,
)

import picklesubmit as ps
from picklesubmit.session.supervisor import loop


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)


def gated_gpus(name):
    gated(name)
    return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.every_python
def test_auto_falls_back_with_one_line_at_the_callers_place(without_slurm):
    with pytest.warns(ps.PickleSubmitWarning, match="sbatch was not found") as caught:
        sweep = ps.submit_array(abs, [-1])
    assert [(warning.filename, "\n" in str(warning.message)) for warning in caught] == [(__file__, False)]
    assert sweep.results(PATIENCE) == [1]


@pytest.mark.parametrize(
    "options", [{"partition": "p"}, {"account": "a"}, {"qos": "q"}, {"backend": "slurm"}]
)
def test_naming_a_cluster_without_slurm_points_to_a_dry_run(without_slurm, options):
    with pytest.raises(ps.OptionError, match="dry_run=True"):
        ps.submit_array(abs, [1], **options)


@pytest.mark.parametrize(
    ("options", "at_once"), [({}, 4), ({"cpus_per_task": 2}, 2), ({"array_parallelism": 3}, 3)]
)
def test_elements_fill_the_cores_and_no_more(local, four_cores, options, at_once):
    sweep = local(gated, range(6), **options)
    for index in range(at_once):
        has_started(index)
    # Once a freed place has been filled, every other element has had its chance to start too early.
    open_gate(0)
    sweep[0].result(PATIENCE)
    has_started(at_once)
    assert sweep.status() == {"done": 1, "running": at_once, "pending": 5 - at_once}


def test_numerical_libraries_keep_to_the_tasks_cores(local, four_cores, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert local(os.getenv, ["OMP_NUM_THREADS"], cpus_per_task=3).results(PATIENCE) == ["3"]


def test_each_element_gets_gpus_of_its_own(local, four_cores, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    sweep = local(gated_gpus, ["a", "b", "c"], gpus=2)
    has_started("b")
    open_gate("b")
    has_started("c")
    open_gate()
    assert sweep.results(PATIENCE) == ["4,5", "6,7", "6,7"]


def test_two_sweeps_keep_off_each_others_gpus(local, wrap):
    wrap("nvidia-smi", "printf '0\\n1\\n'")
    sweeps = []
    for name in "ab":
        sweeps.append(local(gated_gpus, [name], gpus=1))
        has_started(name)
    sweeps.append(local(gated_gpus, ["c"], gpus=2))
    open_gate("a")
    open_gate("d")
    # It comes later, so by its end the sweep that needs both GPUs has had its chance to start too early.
    sweeps.append(local(gated_gpus, ["d"], gpus=1).wait(PATIENCE))
    assert starts("c") == []
    open_gate()
    assert [sweep.results(PATIENCE) for sweep in sweeps] == [["0"], ["1"], ["0,1"], ["0"]]


def test_a_dry_run_queues_nothing_and_runs_one_at_a_time(slurm, four_cores):
    options = {"hold": True, "begin": "now+1day", "dependency": "afterok:1", "partition": "gpu", "time": "1h"}
    sweep = ps.submit_array(interval, range(3), dry_run=True, **options)
    assert most_at_once(sweep.results(PATIENCE)) == 1
    assert str(sweep.folder) not in slurm.run("squeue", "--states=all", "--format=%o")
    assert "#SBATCH --partition=gpu" in sweep.script


def test_a_dry_run_widens_with_array_parallelism(four_cores):
    ps.submit_array(gated, ["a", "b"], dry_run=True, array_parallelism=2)
    assert has_started("a") != has_started("b")


def test_missing_gpus_and_cores_warn_and_never_block(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.warns(ps.PickleSubmitWarning) as caught:
        sweep = ps.submit_array(abs, [-1], dry_run=True, gpus=8, cpus_per_task=9999)
    assert ["9999 cores" in str(caught[0].message), "8 GPUs" in str(caught[1].message)] == [True, True]
    assert sweep.results(PATIENCE) == [1]


def test_a_real_local_run_does_not_ignore_a_dependency(local):
    with pytest.raises(ps.OptionError, match="dependency='afterok:1' needs Slurm"):
        local(abs, [1], dependency="afterok:1")


def test_the_time_limit_ends_even_a_task_that_ignores_sigterm(local):
    sweep = local(lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN) or gated("a"), [()], time="3s")
    with pytest.raises(ps.TaskTimedOut, match="time=3s"):
        sweep.results(PATIENCE)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGKILL, ps.TaskLost), (signal.SIGTERM, ps.TaskCancelled)]
)
def test_the_supervisors_death_ends_the_wait_and_the_tasks(local, number, error):
    sweep = local(gated, ["a", "b"], array_parallelism=1)
    pid = has_started("a")
    os.kill(json.loads(only_file(sweep, "supervisor.json").read_text())["pid"], number)
    assert [type(task.exception(PATIENCE)) for task in sweep] == [error] * 2
    until(lambda: not is_running(pid))


def test_the_supervisor_ends_with_its_tasks(local):
    sweep = local(abs, [1]).wait(PATIENCE)
    pid = json.loads(only_file(sweep, "supervisor.json").read_text())["pid"]
    assert until(lambda: not is_running(pid))


@pytest.mark.every_python
def test_a_folder_that_moves_back_while_the_supervisor_looks_is_not_taken_for_deleted(monkeypatch):
    os.makedirs(where := os.path.abspath("away/submissions/0"))
    os.chdir(where)
    gone = where.replace("away", "gone")
    # After another host has deleted the folder, this one may go on giving its old path.
    for answers, is_removed in (([gone, where], False), ([gone, gone], True)):
        with monkeypatch.context() as patch:
            patch.setattr(loop, "_working_directory", map(Path, answers).__next__)
            verdict = loop._is_being_removed()
        assert verdict == is_removed
    os.rmdir(where)
    assert loop._is_being_removed()
