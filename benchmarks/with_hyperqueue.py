"""The same work in HyperQueue, started cold on this machine, so that it waits for no scheduler.

Its Python tasks return nothing, so each writes its result to a file. Its server listens on every address,
so it runs in a network of its own.
"""

import pickle
import sys
import time
from pathlib import Path

import workloads
from measuring import WORKERS, Figures, keep_to_loopback, side
from workloads import Work


def run(work: Work) -> Figures:
    keep_to_loopback()
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    from hyperqueue.task.function import PythonEnv

    function, folder = work.function, Path("results").absolute()
    folder.mkdir()

    def task(place: int, item: object) -> None:
        (folder / str(place)).write_bytes(pickle.dumps(function(item)))

    start = time.perf_counter()
    with LocalCluster(worker_config=WorkerConfig(cores=WORKERS)) as cluster:
        client, job = cluster.client(python_env=PythonEnv(python_bin=sys.executable)), Job()
        for numbered in enumerate(work.items):
            job.function(task, args=numbered, stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(job)])
        work.check([pickle.loads((folder / str(place)).read_bytes()) for place in range(len(work.items))])
        return {"seconds": time.perf_counter() - start}


@side
def thousand_hyperqueue() -> Figures:
    """Each task starts a Python of its own, so 10,000 would take most of the benchmark's time."""
    return run(workloads.no_ops(1000))


@side
def uneven_hyperqueue() -> Figures:
    return run(workloads.uneven_sleeps())
