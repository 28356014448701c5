"""What a sweep has cost, what its tasks used, and whether the advice works."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, cli, gated, has_started, until

import picklesubmit as ps
from picklesubmit.options.allowances import Allowance
from picklesubmit.picklerunner.format.rank_info import expand_counts
from picklesubmit.session.cost.advice import Finished, Killed, advise
from picklesubmit.session.cost.measures import Measure


def hold(megabytes, seconds=0.0):
    hog = b"x" * (megabytes << 20)
    time.sleep(seconds)
    return len(hog) >> 20


def spin(seconds):
    until_then = time.process_time() + seconds
    while time.process_time() < until_then:
        pass


@pytest.mark.one_release
def test_the_hours_agree_with_sacct_over_all_attempts(custom_slurm):
    slurm = custom_slurm(accounting=True)

    def task(kind):
        time.sleep(4)
        if kind == "retried" and not ps.context().attempt:
            raise ValueError
        if kind == "cancelled":
            gated(kind)

    kinds, setup = ["plain", "retried", "cancelled"], "sleep 2"
    sweep = ps.submit_array(
        task, kinds, cpus_per_task=2, gpus=1, partition="gpu", retries=1, setup_commands=setup
    )
    sweep.extend(task, ["plain"] * 2, workers=1, gpus=None, cpus_per_task=1)
    has_started("cancelled")
    sweep[2].cancel()
    until(lambda: not slurm.live_jobs())

    def accounted():
        words = "sacct", "-nPXD", "-oState,ElapsedRaw,AllocCPUS,AllocTRES", "-j", ",".join(sweep.job_ids)
        rows = [line.split("|") for line in slurm.run(*words).splitlines()]
        return len(rows) >= 4 and not any(row[0] in ("RUNNING", "PENDING") for row in rows) and rows

    rows, usage = until(accounted), sweep.usage()
    assert usage.cpu_hours * 3600 == pytest.approx(sum(int(r[1]) * int(r[2]) for r in rows), rel=0.1)
    assert usage.gpu_hours * 3600 == pytest.approx(sum(int(r[1]) for r in rows if "gpu" in r[3]), rel=0.1)


@pytest.mark.parametrize("packing", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_the_advice_is_lower_and_works(slurm, packing):
    options = {"mem": "3G", "time": "2h", "cpus_per_task": 4, **packing}
    usage = ps.submit_array(hold, [(150, 1.5), (20, 1.5)], **options).wait(PATIENCE).usage()
    assert (150 < usage.peak_memory_mb < 220, usage.asked_memory_mb, usage.asked_seconds) == (
        True,
        3072,
        7200,
    )
    assert (usage.longest_seconds >= 1.5, usage.cpu_efficiency < 0.2, usage.remarks) == (True, True, [])
    assert (usage.advice["mem"] in ("350M", "400M"), usage.advice["cpus_per_task"]) == (True, 1)
    assert usage.advice["time"] in ("3m", "4m")
    assert ps.submit_array(hold, [(150, 2.5)], **options | usage.advice).results(PATIENCE) == [150]


def test_after_a_memory_kill_the_advice_is_a_guess_that_says_so(slurm):
    sweep = ps.submit_array(hold, [(1, 0), (160, 100)], mem="150M", name="s").wait(PATIENCE)
    usage = json.loads(cli("usage", "s", "--json"))
    assert usage["advice"]["mem"] == "300M"
    assert usage["remarks"][:2] == [
        "The advice rests on the 1 task that ran to the end, and not on the rest (1 failed or cancelled).",
        "1 task ran out of memory, so the advice is a guess: twice their limit.",
    ]
    assert cli("usage", "s") == f"{sweep.usage()}\n"
    assert "For the next run: mem=&#x27;300M&#x27;" in sweep.usage()._repr_html_()


def test_a_task_that_has_grown_is_shown_beside_what_it_got(slurm):
    def hungry():
        return hold(160, 100 if os.environ["SLURM_MEM_PER_NODE"] == "150" else 0)

    usage = ps.submit_array(hungry, [()], mem="150M", max_mem="600M").wait(PATIENCE).usage()
    assert (usage.asked_memory_mb, usage.advice["mem"]) == (300, "300M")


def test_pruned_tasks_do_not_shorten_the_advice(local):
    def train(loss):
        ps.context().report(1, loss=loss)

    usage = local(train, range(4), prune=ps.ASHA("loss"), workers=1).wait(PATIENCE).usage()
    assert usage.remarks == [
        "The advice rests on the 1 task that ran to the end, and not on the rest (3 pruned)."
    ]


def test_a_sweep_without_a_finished_task_has_no_advice(slurm):
    usage = ps.submit_array(abs, [1], hold=True, mem="1G").usage()
    assert (usage.cpu_hours, usage.cpu_efficiency, usage.peak_memory_mb, usage.advice) == (0, None, None, {})
    assert "No task has run to its end (1 not ended yet)" in str(usage)
    assert ps.submit_array(abs, []).usage().advice == {}


def test_a_running_task_counts_until_now(local):
    sweep = local(gated, ["a"])
    has_started("a")
    before = sweep.usage().cpu_hours
    time.sleep(0.5)
    assert (sweep.usage().cpu_hours - before) * 3600 >= 0.5


def test_a_packed_tasks_peak_is_its_own(local):
    peaks = local(hold, [200, 1, 100], workers=1).wait(PATIENCE).to_dict()["peak_memory_mb"]
    assert [round((peak - peaks[1]) / 100) for peak in peaks] == [2, 0, 1]


@pytest.mark.parametrize("kind", ["own", "ended child", "live child"])
def test_the_cpu_time_of_children_counts(local, kind):
    def task():
        if kind == "own":
            spin(1)
        elif kind == "ended child":
            subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 1: pass"])
        else:
            sys.pool = multiprocessing.get_context("fork").Pool(1)
            sys.pool.apply(spin, [1])

    sweep = local(task, [()], mem="2G").wait(PATIENCE)
    until(lambda: not sweep._tracker.finishing())
    usage = sweep.usage()
    assert 0.95 < usage.cpu_efficiency * usage.cpu_hours * 3600 < 2.5
    assert (usage.advice["mem"] == "2G") == (kind == "ended child") == bool(usage.remarks)


def test_gpu_load_and_memory_come_from_nvml_where_the_node_has_it(slurm):
    os.mkdir("driver")
    Path("driver/pynvml.py").write_text(
        "from types import SimpleNamespace as Reply\n"
        "nvmlInit, nvmlDeviceGetHandleByIndex = list, int\n"
        "def nvmlDeviceGetUtilizationRates(device): return Reply(gpu=30 + 20 * (device % 2))\n"
        "def nvmlDeviceGetMemoryInfo(device): return Reply(used=(1 + device % 2) << 30)\n"
    )
    watched = ps.submit_array(
        time.sleep, [2], gpus="v100:2", partition="gpu", environment={"PYTHONPATH": os.path.abspath("driver")}
    )
    unwatched = ps.submit_array(time.sleep, [2], gpus=1, partition="gpu")
    usages = [sweep.wait(PATIENCE).usage() for sweep in (watched, unwatched)]
    assert [(usage.gpu_load, usage.gpu_memory_mb) for usage in usages] == [(0.4, 2048), (None, None)]
    assert "40%, 2G" in str(usages[0])


def finished(megabytes=1000, seconds=600, cpu_seconds=600):
    return [Finished(Measure(cpu_seconds, megabytes, megabytes, False, None, None), seconds, seconds)]


@pytest.mark.parametrize(
    ("options", "tasks", "killed", "advice"),
    [
        ({}, finished(), {}, {"mem": "1536M", "time": "18m"}),
        ({"mem": 1350, "time": 960}, finished(), {}, {"mem": "1536M", "time": "16m"}),
        ({"ntasks": 4, "nodes": 2, "ntasks_per_node": 2}, finished(), {}, {"mem": "2816M", "time": "18m"}),
        (
            {"workers": 1, "tasks_at_once": 4, "cpus_per_task": 8},
            finished(),
            {},
            {"mem": "6G", "time": "18m"},
        ),
        (
            {"mem_per_cpu": 4096, "cpus_per_task": 8},
            finished(cpu_seconds=1000),
            {},
            {"mem_per_cpu": "700M", "time": "30m", "cpus_per_task": 2},
        ),
        (
            {"mem": 500, "max_mem": 1000, "time": 3600, "time_min": "00:30:00"},
            finished(),
            {},
            {"mem": "1536M", "max_mem": "1536M", "time": "18m", "time_min": "18m"},
        ),
        ({"time": 60}, [], {"time": [Allowance(None, 120)]}, {"time": "4m"}),
        ({}, finished(), {"memory": [Allowance(None, None)]}, {"time": "18m"}),
        ({"workers": 1, "task_time": 600}, [], {"task_time": [600]}, {"time": "33m", "task_time": "20m"}),
    ],
)
def test_the_advice_fits_the_shape_of_the_request(options, tasks, killed, advice):
    assert advise(options, tasks, Killed([], [], [])._replace(**killed)).options == advice


def test_slurms_list_of_cpus_is_added_up():
    assert [sum(expand_counts(text)) for text in ("4", "4(x2),8", "0")] == [4, 16, 0]
