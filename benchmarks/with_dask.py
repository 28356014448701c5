"""The same work in Dask, with a job for each worker from dask-jobqueue. The workers start cold.

The scheduler, the nannies, the workers and their HTTP servers listen only on loopback. Each is given its
host, since Dask would otherwise look for a route to the internet in order to choose one.
"""

import os
import time

import workloads
from measuring import WORKERS, Figures, side
from workloads import Work

HOST = "127.0.0.1"


def run(work: Work) -> Figures:
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    start = time.perf_counter()
    with (
        SLURMCluster(
            cores=1,
            processes=1,
            memory="900MB",
            walltime="01:00:00",
            local_directory=os.getcwd(),
            scheduler_options={"host": HOST, "dashboard": False, "dashboard_address": f"{HOST}:0"},
            worker_extra_args=["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"],
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=WORKERS)
        columns = [work.items]
        if work.data is not None:
            client.wait_for_workers(WORKERS, timeout=300)  # A broadcast reaches only those that are there.
            columns.insert(0, [client.scatter(work.data, broadcast=True)] * len(work.items))
        # Dask would run equal calls only once, and would spend time on hashing them.
        work.check(client.gather(client.map(work.function, *columns, pure=False)))
        return {"seconds": time.perf_counter() - start}


@side
def packed_dask() -> Figures:
    return run(workloads.no_ops())


@side
def uneven_dask() -> Figures:
    return run(workloads.uneven_sleeps())


@side
def array_dask() -> Figures:
    return run(workloads.array_reads())
