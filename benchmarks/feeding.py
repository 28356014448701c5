"""The pace at which keepers feed a sweep, with no client looking."""

import os
import time
from pathlib import Path

from measuring import Figures, scaled, side

import picklesubmit as ps

TIMED_TASKS = 40


def first_tasks_of(count: int) -> Figures:
    os.mkdir("ran")
    sweep = ps.submit_array(lambda index: Path(f"ran/{index}").touch(), range(count), max_queued=4)
    start = time.perf_counter()
    while len(os.listdir("ran")) < min(count, TIMED_TASKS):
        time.sleep(0.1)
    seconds = time.perf_counter() - start
    sweep.cancel()
    return {"seconds": seconds}


@side
def fed_50() -> Figures:
    return first_tasks_of(50)


@side
def fed_5000() -> Figures:
    return first_tasks_of(scaled(5000))
