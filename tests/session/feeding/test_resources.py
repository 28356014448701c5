"""``resources=``, ``max_mem`` and ``max_time``: what each task gets."""

import os
import time
import types
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, interval, most_at_once, open_gate, starts, until

import picklesubmit as ps


def own(name="SIZE"):
    return lambda *_, **__: os.getenv(name)


def sized(size):
    return {"environment": {"SIZE": size}}


def hungry(megabytes):
    """It needs that much memory. Returns what it has, and what its earlier attempts had."""
    context, allowed = ps.context(), int(os.environ["SLURM_MEM_PER_NODE"])
    context.save_checkpoint(seen := [*context.load_checkpoint([]), allowed])
    if allowed < megabytes:
        _ballast = b"x" * (2 * allowed << 20)
        time.sleep(60)
    return seen


def kinds(outcomes):
    return [type(each) if isinstance(each, BaseException) else each for each in outcomes]


def test_each_task_gets_its_own_options_and_equal_ones_share_an_array(slurm):
    def resources(width, deep=False):
        return (
            {"mem": width, "partition": "gpu", "gpus": 1} if deep else {"mem": f"{width}M"} if width else None
        )

    items = [100, {"width": 200, "deep": True}, 0, 100, "100"]
    sweep = ps.submit_array(own("SLURM_MEM_PER_NODE"), items, mem="300M", resources=resources)
    assert sweep.results(PATIENCE) == ["100", "200", "300", "100", "100"]
    assert (len(sweep.job_ids), slurm.job(sweep[1].job_id)["Partition"]) == (3, "gpu")
    assert ps.load(sweep.folder).retry(only=[0, 1]).results(PATIENCE)[:2] == ["100", "200"]


def test_extend_retry_resume_and_plan_take_it_too(local):
    options = {"name": "n", "resume": True, "environment": {"SIZE": "call"}}
    sweep = local(own(), ["a", "b", "a"], resources=sized, workers=1, **options)
    added = sweep.extend(own(), [()]) + sweep.extend(own(), ["c", "d", "c"], resources=sized)
    assert [task.result(PATIENCE) for task in added] == ["call", "c", "d", "c"]
    sweep.wait(PATIENCE).retry(only=[1], resources=lambda size: sized(2 * size))
    assert sweep.results(PATIENCE)[:3] == ["a", "bb", "a"]
    with pytest.raises(ps.OptionError, match=r"1 task has changed: environment\['SIZE'\]"):
        local(own(), ["a", "b"], resources=sized, **options)
    options["resume"] = "anyway"
    assert local(own(), ["e", "b", "f"], resources=sized, **options).results(PATIENCE) == ["e", "bb", "f"]
    plan = ps.plan(own(), ["a", "b", "a"], resources=sized, backend="local")
    assert (plan.elements, len(plan.arrays)) == (3, 2)


def test_the_throttle_holds_for_the_whole_sweep(submit):
    sweep = submit(interval, range(4), resources=lambda n: sized(n % 2), array_parallelism=1)
    assert most_at_once(sweep.results(PATIENCE)) == 1


def test_if_one_array_is_refused_none_stays(slurm):
    with pytest.raises(ps.SubmitError, match="is cancelled"):
        ps.submit_array(gated, ["cpu", "nowhere"], resources=lambda name: {"partition": name})
    assert (until(lambda: not slurm.live_jobs()), ps.sweeps()) == (True, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resources": {"mem": "1G"}}, "Expected a function"),
        ({"resources": lambda: None}, "each task's own arguments. Item 0"),
        ({"resources": lambda n: {"mem": 1000 + 1 // (n - 3)}}, "raised ZeroDivisionError.* for item 3"),
        ({"resources": lambda n: "8G"}, "returned '8G' for item 0"),
        ({"resources": lambda n: {"job_name": "x"}}, "item 0: job_name is for the whole sweep"),
        ({"resources": lambda n: {"mem": "lots"}}, "item 0: mem='lots' is not valid"),
        ({"resources": lambda n: {"mem": 100 + n}}, "more than 100 different sets"),
        ({"resources": lambda n: {"ntasks": 2}, "workers": 1}, "resources of item 0: workers=1 cannot"),
        ({"max_mem": "1G"}, "max_mem='1G' needs a value to start from. Add mem="),
        ({"max_time": "1h", "time": 0}, "max_time='1h' needs a value to start from"),
        ({"max_time": "UNLIMITED", "time": 1}, "max_time cannot be 0 or unlimited"),
        ({"max_mem": "1G", "mem_per_cpu": "2G"}, "below mem_per_cpu='2G'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(local, options, words):
    with pytest.raises(ps.OptionError, match=words):
        local(abs, range(200), **options)
    assert ps.sweeps() == []


def test_a_ceiling_that_can_never_run_is_refused(slurm):
    with pytest.raises(ps.OptionError, match="With max_mem='12G': .*partition='gpu'"):
        ps.submit_array(abs, [1], mem="1G", max_mem="12G")
    plan = ps.plan(abs, [1], mem="1G", max_mem="12G", partition="auto")
    assert (plan.options["partition"], plan.options["mem"]) == ("gpu", "1G")


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_a_task_that_runs_out_of_memory_goes_again_with_more(slurm, options):
    sweep = ps.submit_array(hungry, [0, 150, 9999, 0], mem="100M", max_mem="300M", **options)
    until(lambda: not slurm.live_jobs(), timeout=240)
    outcomes = ps.load(sweep.folder).results(0, return_exceptions=True)
    assert kinds(outcomes) == [[100], [100, 200], ps.TaskOutOfMemory, [100]]
    assert ("(mem=300M)" in str(outcomes[2]), [task.attempts for task in sweep]) == (True, [1, 2, 3, 1])


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_the_keeper_sees_a_later_submissions_task_end_after_it_got_more_memory(slurm, options):
    # The first task fails, so that Slurm is asked for its submission, and the second one shares the reply.
    sweep = ps.submit_array(
        lambda need: hungry(need) and 1 / need and gated(os.environ["SLURM_ARRAY_JOB_ID"]),
        [0, 150],
        resources=lambda need: {"mem": "100M" if need else "120M"},
        max_mem="300M",
        **options,
    )
    (sign,) = until(lambda: list(Path().glob("started-*")))
    slurm.run("scancel", sign.name.removeprefix("started-"))
    until(lambda: not slurm.live_jobs())
    outcomes = ps.load(sweep.folder).results(0, return_exceptions=True)
    assert kinds(outcomes) == [ZeroDivisionError, ps.TaskCancelled]


def test_an_idle_handle_sees_the_end_of_a_later_job_that_squeue_has_forgotten(slurm, wrap):
    def task():
        gated("first") and hungry(150) and gated("second")

    sweep = ps.submit_array(task, [()], mem="100M", max_mem="200M")
    until(lambda: sweep[0].state == "running")
    open_gate("first")
    has_started("second")
    keepers = [job for job in slurm.live_jobs() if "_" not in job]
    slurm.run("scancel", *keepers, *slurm.live_jobs())
    until(lambda: not slurm.live_jobs())
    wrap("squeue", '"$REAL" "$@" | head -n 1')
    assert type(sweep[0].exception(PATIENCE)) is ps.TaskCancelled


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_on_the_far_side_each_task_starts_with_its_own_memory_and_gets_more(slurm, ssh, options):
    ssh.make_default()
    resources = {"resources": lambda need: {"mem": "100M" if need else "120M"}, "max_mem": "300M"}
    # A copy travels by value. The far side could not import this module, as it has no pytest.
    by_value = types.FunctionType(hungry.__code__, {"ps": ps, "os": os, "time": time})
    sweep = ps.submit_array(by_value, [0, 150], host="cluster", **resources, **options)
    until(lambda: not slurm.live_jobs(), timeout=240)
    assert ps.load(sweep.folder).results(PATIENCE) == [[120], [100, 200]]


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_running_out_uses_none_of_the_retries_and_gives_none_back(custom_slurm, options):
    custom_slurm(confined=True)
    sweep = ps.submit_array(
        lambda: 1 / ps.context().attempt and hungry(150) and 1 / 0,
        [()],
        mem="100M",
        max_mem="200M",
        retries=2,
        **options,
    )
    # It raises, runs out, and then raises until its retries are used up.
    assert (type(sweep[0].exception(PATIENCE)), sweep[0].attempts) == (ZeroDivisionError, 4)


@pytest.mark.long
def test_a_task_that_runs_out_of_time_on_slurm_goes_again_with_more(slurm):
    open_gate("quick")
    ways = {"lone": {}, "packed": {"workers": 1}}
    sweeps = {
        name: ps.submit_array(gated, [name, "quick"], time="2m", max_time="3m", **ways[name]) for name in ways
    }
    for name, sweep in sweeps.items():
        has_started(name)
        slurm.run("scontrol", "update", f"JobId={sweep[0].job_id}", "EndTime=now+1")
    for name, sweep in sweeps.items():
        has_started(name, times=2)
        assert slurm.job(ps.load(sweep.folder)[0].job_id)["TimeLimit"] == "00:03:00"
    open_gate()
    assert [sweep.results(PATIENCE) for sweep in sweeps.values()] == [[name, "quick"] for name in ways]
    assert len(starts("quick")) == 2


@pytest.mark.parametrize("options", [{}, {"workers": 2}], ids=["lone", "packed"])
def test_and_so_does_one_on_this_machine(local, options):
    def task(seconds_in_second_attempt):
        time.sleep(seconds_in_second_attempt if ps.context().attempt else 99)

    # A busy machine may take some seconds to start the runner, and those count towards the limit.
    sweep = local(task, [0, 99], time="6s", max_time="8s", **options)
    outcomes = sweep.results(PATIENCE, return_exceptions=True)
    assert (kinds(outcomes), "(time=8s)" in str(outcomes[1])) == ([None, ps.TaskTimedOut], True)
    assert [task.attempts for task in ps.load(sweep.folder)] == [2, 2]
    assert sweep.retry(abs, time="1m").results(PATIENCE) == [None, 99]
