"""What a stage costs beside plain tasks: to submit, and from an input's end to its follower's start."""

import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from measuring import Figures, scaled, side, timed

import picklesubmit as ps

FOLLOWERS = 10_000


def submitting(items: Any) -> Figures:
    """A wrapper counts the calls to sbatch."""
    Path("bin").mkdir()
    Path("bin/sbatch").write_text(
        f'#!/bin/sh\necho >>{Path.cwd()}/calls\nexec {shutil.which("sbatch")} "$@"\n'
    )
    Path("bin/sbatch").chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}/bin:{os.environ['PATH']}"
    figures = timed(lambda: ps.submit_array(lambda item: item, items, hold=True))
    return figures | {"sbatch calls": len(Path("calls").read_text())}


@side
def stage_plain() -> Figures:
    return submitting(range(scaled(FOLLOWERS)))


@side
def stage_followers() -> Figures:
    return submitting(
        ps.submit_array(lambda n, seed: n, ps.grid(n=range(scaled(FOLLOWERS)), seed=0), hold=True)
    )


@side
def stage_latency() -> Figures:
    """The inputs end eight seconds apart, on an idle cluster and with no client."""
    first = ps.submit_array(lambda seconds: time.sleep(seconds) or time.time(), [8, 16, 24, 32])
    later = ps.submit_array(lambda earlier: time.time() - earlier.result(), first)
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(1)
    return {"seconds": statistics.median(later.results(progress=False))}
