"""What it costs to record and compare a task's inputs. run.py also runs these sides with the last release."""

import time
from pathlib import Path

import workloads
from measuring import WORKERS, Figures, scaled, side, timed

import picklesubmit as ps


@side
def recording_no_ops() -> Figures:
    work = workloads.no_ops(100_000)
    return timed(
        lambda: work.check(
            ps.submit_array(work.function, work.items, workers=WORKERS).results(progress=False)
        )
    )


@side
def recording_resume() -> Figures:
    """A resume that keeps every task."""
    work = workloads.no_ops(100_000)

    def submit() -> ps.Sweep[int]:
        return ps.submit_array(work.function, work.items, name="kept", resume=True, workers=WORKERS)

    jobs = submit().wait(progress=False).job_ids
    figures = timed(submit)
    assert ps.load("kept").job_ids == jobs
    return figures


@side
def recording_small_files() -> Figures:
    """The seconds are those inside the task, so that Slurm's start does not hide the difference."""
    paths = [f"images/{number // 1000}/{number}" for number in range(scaled(100_000))]
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100))

    def read_all(count: int) -> float:
        start = time.perf_counter()
        for number in range(count):
            with open(f"images/{number // 1000}/{number}", "rb") as file:
                file.read()
        return time.perf_counter() - start

    start = time.perf_counter()
    (inside,) = ps.submit_array(read_all, [len(paths)]).results(progress=False)
    return {"seconds": inside, "seconds from the call": time.perf_counter() - start}
