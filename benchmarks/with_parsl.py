"""The same work in Parsl's high-throughput executor, with a job for each worker. The workers start cold.

Everything listens only on loopback. Given an address, Parsl does not ask the internet for its own.
It has nothing like ``scatter``, and would send the shared array with each task, so it sits that one out.
"""

import os
import sys
import time

import workloads
from measuring import WORKERS, Figures, side
from workloads import Work

HOST = "127.0.0.1"


def run(work: Work) -> Figures:
    import parsl
    from parsl.executors import HighThroughputExecutor
    from parsl.providers import SlurmProvider

    # Parsl starts its own programs by name, and its workers import the function's module.
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = os.path.dirname(workloads.__file__)
    start = time.perf_counter()
    provider = SlurmProvider(
        init_blocks=WORKERS, max_blocks=WORKERS, cores_per_node=1, exclusive=False, walltime="01:00:00"
    )
    executor = HighThroughputExecutor(
        address=HOST, loopback_address=HOST, max_workers_per_node=1, provider=provider
    )
    # By default it would log every task, and could wait five seconds before it queued its jobs.
    config = parsl.Config([executor], usage_tracking=0, initialize_logging=False, strategy_period=0.5)
    with parsl.load(config):
        app = parsl.python_app(work.function)
        work.check([future.result() for future in [app(item) for item in work.items]])
        return {"seconds": time.perf_counter() - start}


@side
def packed_parsl() -> Figures:
    return run(workloads.no_ops())


@side
def uneven_parsl() -> Figures:
    return run(workloads.uneven_sleeps())
