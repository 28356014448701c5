"""One timed run of one side of a benchmark, in a process of its own: ``python sides.py NAME``.

Imports are done before the clock starts. The figures are printed as JSON.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import picklesubmit as ps

Figures = dict[str, float]
SIDES: dict[str, Callable[[], Figures]] = {}

BARE_ELEMENT = "import cloudpickle, os; open('done/' + os.environ['SLURM_ARRAY_TASK_ID'], 'wb').close()"
BARE_LOOP = """
import cloudpickle, os
for task in range(int(os.environ["SLURM_ARRAY_TASK_ID"]), 10_000, 8):
    with open(f"done/{task}", "wb") as file:
        cloudpickle.dump(task, file)
"""


def side(function: Callable[[], Figures]) -> Callable[[], Figures]:
    SIDES[function.__name__] = function
    return function


def timed(action: Callable[[], object]) -> Figures:
    start = time.perf_counter()
    action()
    return {"seconds": time.perf_counter() - start}


def on_disk() -> Figures:
    sizes = [path.stat().st_size for path in Path().rglob("*") if path.is_file()]
    return {"files": len(sizes), "megabytes": sum(sizes) / 1e6}


def no_ops(count: int, **options: object) -> Figures:
    def run() -> None:
        assert ps.submit_array(lambda x: x, range(count), **options).results(progress=False) == list(
            range(count)
        )

    return timed(run)


def bare_array(elements: int, source: str, results: int) -> Figures:
    Path("done").mkdir()
    Path("task.py").write_text(source)
    Path("job.sh").write_text(f"#!/bin/bash\nsrun {sys.executable} task.py\n")

    def run() -> None:
        subprocess.run(["sbatch", "--quiet", f"--array=0-{elements - 1}", "job.sh"], check=True)
        while len(os.listdir("done")) < results:
            time.sleep(0.05)

    return timed(run)


def submitit_no_ops(count: int, cluster: str) -> Figures:
    import submitit

    executor = submitit.AutoExecutor("submitit", cluster=cluster)

    def run() -> None:
        assert [job.result() for job in executor.map_array(lambda x: x, range(count))] == list(range(count))

    return timed(run)


@side
def elements_ours() -> Figures:
    return no_ops(100)


@side
def elements_floor() -> Figures:
    return bare_array(100, BARE_ELEMENT, 100)


@side
def elements_submitit() -> Figures:
    return submitit_no_ops(100, "slurm")


@side
def packed_ours() -> Figures:
    return no_ops(10_000, workers=8) | on_disk()


@side
def packed_floor() -> Figures:
    return bare_array(8, BARE_LOOP, 10_000) | on_disk()


@side
def packed_100000() -> Figures:
    figures = no_ops(100_000, workers=8)
    return figures | {
        "client megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "load and status seconds": timed(lambda: ps.load("lambda").status())["seconds"],
    }


@side
def shared_ours() -> Figures:
    import numpy

    data = numpy.random.default_rng(0).random(2_500_000)
    items = [(data, index) for index in range(200)]
    return timed(lambda: ps.submit_array(lambda array, i: array[i], items, hold=True)) | on_disk()


@side
def shared_submitit() -> Figures:
    import numpy
    import submitit

    data = numpy.random.default_rng(0).random(2_500_000)
    executor = submitit.AutoExecutor("submitit", cluster="slurm")
    executor.update_parameters(slurm_additional_parameters={"hold": True})
    return timed(lambda: executor.map_array(lambda array, i: array[i], [data] * 200, range(200))) | on_disk()


@side
def local_ours() -> Figures:
    return no_ops(50, backend="local")


@side
def local_submitit() -> Figures:
    import submitit

    executor = submitit.AutoExecutor("submitit", cluster="local")
    return timed(lambda: [job.result() for job in executor.map_array(lambda x: x, range(50))])


@side
def latency_ours() -> Figures:
    """Each task returns the time, a moment before that is stored."""
    start = time.time()
    sweep = ps.submit_array(lambda: time.sleep(1.37) or time.time(), [()] * 60, workers=1)
    delays = [
        (stored - start, time.time() - stored)
        for stored in (t.result() for t in sweep.as_completed(progress=False))
    ]
    return {
        "seconds in the first minute": statistics.median(delay for age, delay in delays if age < 60),
        "seconds later": statistics.median(delay for age, delay in delays if age >= 60),
    }


if __name__ == "__main__":
    # Loads the whole client, and starts nothing.
    ps.submit_array(abs, [], backend="local", folder="warm-up").delete()
    print(json.dumps(SIDES[sys.argv[1]]()))
