"""Stand-ins for machines that CI lacks: a Mac, AMD's GPUs, and a clock that is wrong."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, only_file, open_gate, until

import picklesubmit as ps
from picklesubmit.picklerunner.format import rank_info
from picklesubmit.session.store import heartbeats

pytestmark = pytest.mark.one_python

WITHOUT_PROC = """
import os, signal, picklesubmit as ps

assert not os.listdir("/proc")

def task(n):
    print("task", n)
    return 1 / (n + ps.context().attempt)

for packing in ({}, {"workers": 1}):
    sweep = ps.submit_array(task, range(2), backend="local", retries=1, setup_commands="true", **packing)
    assert (sweep.results(120), sweep[1].stdout()) == ([1, 1], "task 1\\n")
crash = ps.submit_array(lambda: os.kill(os.getpid(), signal.SIGKILL), [()], backend="local")
assert isinstance(crash[0].exception(120), ps.TaskCrashed)
"""


def test_local_sweeps_need_no_proc():
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "-"]
    Path("script.py").write_text(WITHOUT_PROC)
    subprocess.run([*hide, sys.executable, "script.py"], check=True, timeout=2 * PATIENCE)


def as_after_sleep(path, **changes):
    """Without /proc there is no start time, and the clock has gone on while no process has."""
    path.write_text(json.dumps(json.loads(path.read_text()) | {"started": None} | changes))
    os.utime(path, (time.time() - 3600,) * 2)


@pytest.mark.parametrize("changes", [{}, {"host": "on-another-network"}], ids=["same name", "new name"])
def test_a_local_run_outlasts_a_laptops_sleep(local, changes):
    sweep = local(gated, ["a"])
    has_started("a")
    path = only_file(sweep, "supervisor.json")
    os.kill(pid := json.loads(path.read_text())["pid"], signal.SIGSTOP)
    as_after_sleep(path, **changes)
    threading.Timer(1, os.kill, [pid, signal.SIGCONT]).start()
    assert ps.load(sweep.folder).status() == {"running": 1}
    open_gate()
    assert sweep.results(PATIENCE) == ["a"]


def test_without_a_start_time_a_process_that_is_gone_or_stays_silent_is_known_so(monkeypatch):
    monkeypatch.setattr(heartbeats, "_SECONDS_TO_WAKE", 0.1)
    (path := Path("beat").absolute()).write_text(json.dumps(heartbeats.this_process()))
    as_after_sleep(path)
    assert heartbeats.Heartbeat.read(path).is_silent_for(60)
    with subprocess.Popen(["true"]) as gone:
        as_after_sleep(path, pid=gone.pid)
    assert heartbeats.Heartbeat.read(path).is_running() is False


def test_a_task_gets_the_variables_that_macos_takes_from_bash(local, monkeypatch):
    monkeypatch.setenv("DYLD_LIBRARY_PATH", "/my libraries")
    prefix = ["env", "-u", "DYLD_LIBRARY_PATH"]
    sweep = local(lambda: {k: v for k, v in os.environ.items() if "DYLD" in k}, [()], command_prefix=prefix)
    assert sweep.results(PATIENCE) == [{"DYLD_LIBRARY_PATH": "/my libraries"}]


@pytest.mark.parametrize(
    ("given", "narrowed"),
    [
        ({}, ["CUDA"]),
        ({"HIP": "0,1"}, ["HIP"]),
        ({"HIP": "0,1", "ROCR": "2,3"}, ["HIP"]),
        ({"HIP": "0,1", "CUDA": "0,1", "ROCR": "0,1"}, ["HIP", "CUDA"]),
        ({"HIP": "", "CUDA": "0,1"}, ["CUDA"]),
        ({"ROCR": "0,1"}, ["ROCR"]),
    ],
)
def test_which_gpu_variables_are_narrowed(given, narrowed):
    environment = {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()}
    assert rank_info.visible_gpus(environment) == ["0", "1"] * bool(given)
    assert rank_info.showing_only(["1"], environment) == {f"{name}_VISIBLE_DEVICES": "1" for name in narrowed}


def test_packed_tasks_share_out_the_gpus_that_only_hip_names(local, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5")
    sweep = local(
        lambda n: gated(n) and os.environ["HIP_VISIBLE_DEVICES"],
        ["a", "b"],
        workers=1,
        tasks_at_once=2,
        gpus=2,
    )
    has_started("a"), has_started("b")
    open_gate()
    assert sorted(sweep.results(PATIENCE)) == ["4", "5"]


def test_gpu_0_of_one_job_is_not_that_of_another(local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for job in (f"{os.getpid()}1", f"{os.getpid()}2"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        local(gated, [job], gpus=1)
        has_started(job)


@pytest.mark.parametrize("arrived", [0, 100_000], ids=["no outcome", "a value with a gap"])
def test_a_client_whose_clock_is_ahead_still_waits_for_a_late_value(local, monkeypatch, arrived):
    sweep = local(lambda: b"x" * 200_000, [()]).wait(PATIENCE)
    until(lambda: "done" in only_file(sweep, "attempts/0.0.marker").read_text())
    whole = (path := only_file(sweep, "attempts/0.0.0.rec")).read_bytes()
    path.write_bytes(whole[:arrived] + bytes(8192) + whole[arrived + 8192 :] if arrived else b"")
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 3600)
    sweep = ps.load(sweep.folder)
    assert sweep.to_dict()["error"] == [None]
    path.write_bytes(whole)
    assert sweep.results(PATIENCE) == [b"x" * 200_000]
