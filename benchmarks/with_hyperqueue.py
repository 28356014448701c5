"""The same work in HyperQueue, started cold on this machine, so that it waits for no scheduler.

Its Python tasks return nothing, so each writes its result to a file. Its server listens on every address,
so it runs in a network of its own.
"""

import pickle
import time
from pathlib import Path

import workloads
from measuring import WORKERS, Figures, keep_to_loopback, side
from workloads import Work


def run(work: Work) -> Figures:
    keep_to_loopback()
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    function, folder = work.function, Path("results").absolute()
    folder.mkdir()

    def task(place: int, item: object) -> None:
        (folder / str(place)).write_bytes(pickle.dumps(function(item)))

    start = time.perf_counter()
    with LocalCluster(worker_config=WorkerConfig(cores=WORKERS)) as cluster:
        client, job = cluster.client(), Job()
        for numbered in enumerate(work.items):
            job.function(task, args=numbered, stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(job)])
        work.check([pickle.loads((folder / str(place)).read_bytes()) for place in range(len(work.items))])
        return {"seconds": time.perf_counter() - start}


@side
def packed_hyperqueue() -> Figures:
    return run(workloads.no_ops())


@side
def uneven_hyperqueue() -> Figures:
    return run(workloads.uneven_sleeps())
