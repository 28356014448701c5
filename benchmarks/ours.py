"""picklesubmit, from the first call to the last result."""

import itertools
import statistics
import time

import workloads
from measuring import WORKERS, Figures, on_disk, scaled, side, timed
from workloads import Work

import picklesubmit as ps


def run(work: Work, **options: object) -> Figures:
    items = work.items if work.data is None else [(work.data, item) for item in work.items]
    return timed(lambda: work.check(ps.submit_array(work.function, items, **options).results(progress=False)))


@side
def elements_ours() -> Figures:
    return run(workloads.no_ops(100))


@side
def thousand_ours() -> Figures:
    return run(workloads.no_ops(1000), workers=WORKERS)


@side
def packed_ours() -> Figures:
    return run(workloads.no_ops(), workers=WORKERS) | on_disk()


@side
def uneven_ours() -> Figures:
    work = workloads.uneven_sleeps()
    return run(work, workers=WORKERS) | {"ideal seconds": sum(work.items) / WORKERS}


@side
def array_ours() -> Figures:
    return run(workloads.array_reads(), workers=WORKERS)


@side
def local_ours() -> Figures:
    return run(workloads.no_ops(50), backend="local")


@side
def closure_ours() -> Figures:
    """The time from one task's start to the next's, where the function closes over 500,000 entries."""
    kinds = {
        "int": lambda n: n * 2,
        "str": lambda n: f"value {n}",
        "tuple": lambda n: (n, f"value {n}"),
        "list": lambda n: [n, n + 1],
        "dict": lambda n: {"value": n},
    }

    def milliseconds(table: dict[str, object]) -> float:
        starts = ps.submit_array(lambda: table and time.time(), [()] * 40, workers=1, mem="2G")
        times = starts.results(progress=False)
        return 1000 * statistics.mean(later - earlier for earlier, later in itertools.pairwise(times))

    return {
        f"ms a task, {name} values": milliseconds({f"key {n}": value(n) for n in range(scaled(500_000))})
        for name, value in kinds.items()
    }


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
