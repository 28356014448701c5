"""What it costs to give tasks the script's state. run.py also runs these sides with the last release."""

import importlib
import os
import sys
import time
from pathlib import Path

import workloads
from measuring import Figures, side, timed

import picklesubmit as ps


@side
def starting_lone_tasks() -> Figures:
    """They run locally and one after another, so the time is all starts, and no scheduler's pace hides it."""
    work = workloads.no_ops(50)
    options = {"backend": "local", "array_parallelism": 1}
    return timed(
        lambda: work.check(ps.submit_array(work.function, work.items, **options).results(progress=False))
    )


@side
def starting_submissions() -> Figures:
    """The seconds are those of a later submission, whose function is in a module that takes 1 s to import."""
    Path("slow.py").write_text("import numpy, time\ntime.sleep(1)\nRATE = 1\ndef work(n): return n * RATE")
    os.utime("slow.py", (1e9, 1e9))
    sys.path.insert(0, os.getcwd())
    work = importlib.import_module("slow").work
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        ps.submit_array(work, [1], hold=True)
        seconds.append(time.perf_counter() - start)
    return {"seconds": sum(seconds[1:]) / 3, "seconds of the first": seconds[0]}
