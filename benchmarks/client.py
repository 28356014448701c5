"""What large sweeps cost the client: to submit, to open, and to read errors and logs from."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ours
import workloads
from measuring import WORKERS, Figures, on_disk, peak_memory, scaled, side, timed

import picklesubmit as ps

LOAD_AND_STATUS = """
import time
from picklesubmit import load
start = time.perf_counter()
load("lambda").status()
print(time.perf_counter() - start)
"""


def large_sweep(count: int) -> Figures:
    """The sweep is opened by a new process, which knows nothing of it yet."""
    figures = ours.run(workloads.no_ops(count), workers=WORKERS) | peak_memory()
    seconds = float(subprocess.check_output([sys.executable, "-c", LOAD_AND_STATUS]))
    return figures | {"load and status seconds": seconds}


@side
def packed_100000() -> Figures:
    return large_sweep(100_000)


@side
def million_ours() -> Figures:
    return large_sweep(1_000_000)


@side
def million_held() -> Figures:
    work = workloads.no_ops(1_000_000)
    return (
        timed(lambda: ps.submit_array(work.function, work.items, workers=WORKERS, hold=True)) | peak_memory()
    )


@side
def shared_ours() -> Figures:
    import numpy

    data = numpy.random.default_rng(0).random(2_500_000)
    items = [(data, index) for index in range(200)]
    return timed(lambda: ps.submit_array(lambda array, i: array[i], items, hold=True)) | on_disk()


def outcomes(divisor: int) -> Figures:
    """``seconds`` ends when the client knows how every task ended. Fetching the outcomes comes after."""
    items, start = range(scaled(100_000)), time.perf_counter()
    sweep = ps.submit_array(lambda x: x // divisor, items, workers=WORKERS).wait(progress=False)
    seconds = time.perf_counter() - start
    assert sweep.status()["done" if divisor else "failed"] == len(items)
    sweep.results(return_exceptions=True, progress=False)
    return {"seconds": seconds, "seconds with every outcome": time.perf_counter() - start}


@side
def outcomes_failing() -> Figures:
    return outcomes(divisor=0)


@side
def outcomes_succeeding() -> Figures:
    return outcomes(divisor=1)


@side
def logs_ours() -> Figures:
    """``picklesubmit logs``, with the start of its process. Its output is unbuffered, as on a terminal."""
    count = scaled(10_000)
    ps.submit_array(print, range(count), workers=WORKERS).wait(progress=False)
    command = [Path(sys.executable).with_name("picklesubmit"), "logs", "print"]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": "1"}
    ) as logs:
        logs.stdout.readline()
        first = time.perf_counter() - start
        assert len(logs.stdout.readlines()) == count - 1
    return {"seconds to the first line": first, "seconds": time.perf_counter() - start}
