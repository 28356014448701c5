"""Collected only with --site: an ordinary user, under PrivateData and cgroups, on a folder that lags."""

import os
import subprocess
import sys
import time

import pytest
from helpers import PATIENCE, REPOSITORY, cli, gated, has_started, open_gate, starts, until

import picklesubmit as ps


def test_the_site_is_what_it_claims_to_be(slurm):
    if not (slurm.lag and slurm.confined):
        pytest.skip("NOT PROVIDED by this machine: see the summary")
    assert not os.path.exists("early")

    def task():
        open("early", "w").close()
        with open("/proc/self/cgroup") as groups:
            return os.getuid(), "/step_0" in groups.read()

    sweep = ps.submit_array(task, [()])
    assert sweep.results(PATIENCE) == [(os.getuid(), True)]
    assert (os.getuid() != 0, slurm.job(sweep[0].job_id)["Requeue"]) == (True, "0")
    assert [os.path.exists("early"), "early" in os.listdir(), os.path.exists("early")] == [False, True, True]


def test_a_task_is_watched_cancelled_and_retried(slurm):
    ps.settings.grace = 1
    sweep = ps.submit_array(gated, ["a"], time="10m", mem="200M", partition="auto")
    has_started("a")
    with pytest.raises(TimeoutError):
        sweep.wait(5)
    assert (sweep.retry().status(), len(slurm.live_jobs())) == ({"running": 1}, 1)
    sweep.cancel()
    until(lambda: not slurm.live_jobs())
    assert isinstance(sweep[0].exception(), ps.TaskCancelled)
    open_gate()
    assert (sweep.retry().results(PATIENCE), len(starts("a"))) == (["a"], 2)


def test_a_colleagues_tasks_are_not_lost_for_being_hidden(slurm):
    source = (
        f"import os, sys, time, picklesubmit as ps; os.chdir({os.getcwd()!r});"
        "print(ps.submit_array(time.sleep, [250]).folder)"
    )
    folder = slurm.run(sys.executable, "-c", source).strip()
    slurm.run("chmod", "-R", "go+rX", folder)
    ps.settings.grace = 0
    sweep = ps.load(folder, trust=True)
    with pytest.warns(ps.PickleSubmitWarning, match="PrivateData"), pytest.raises(TimeoutError):
        sweep.wait(5)
    until(lambda: sweep.status() == {"running": 1})
    with pytest.raises(ps.PickleSubmitError, match="Could not cancel"):
        sweep.cancel()
    assert len(slurm.live_jobs()) == 1


def test_the_doctor_finds_the_site_sound(slurm):
    assert cli("doctor").count("\nok ") == 5


@pytest.mark.one_release
@pytest.mark.long
def test_the_sweep_example_gives_its_table(slurm):
    printed = subprocess.check_output([sys.executable, REPOSITORY / "examples/sweep.py"], text=True)
    (sweep,) = ps.sweeps()
    assert sweep.status() == {"done": len(sweep)}
    assert len(printed.splitlines()) > len(sweep)


@pytest.mark.long
def test_sweeps_are_fed_share_their_work_and_grow_with_no_client(slurm):
    def task(n):
        if n == 7 and os.environ["SLURM_MEM_PER_NODE"] == "100":
            return len(b"x" * (300 << 20))
        return n, os.environ["SLURM_MEM_PER_NODE"]

    fed = ps.submit_array(task, range(24), qos="capped", mem="100M", max_mem="200M")
    packed = ps.submit_array(task, range(100), workers=3, hold=True, mem="100M", max_mem="200M")
    slurm.run("scontrol", "release", f"{packed.job_ids[0]}_1")
    until(lambda: time.sleep(0.5) or not slurm.live_jobs())
    for sweep in (fed, packed):
        expected = [(n, "200" if n == 7 else "100") for n in range(len(sweep))]
        assert ps.load(sweep.folder).results(PATIENCE) == expected
    assert not list(fed.folder.glob("*/*/notes/once-stranded.rec"))
