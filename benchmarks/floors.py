"""Bare job arrays, which do the least that any library must."""

import os
import subprocess
import sys
import time
from pathlib import Path

from measuring import WORKERS, Figures, on_disk, scaled, side, timed

BARE_ELEMENT = "import cloudpickle, os; open('done/' + os.environ['SLURM_ARRAY_TASK_ID'], 'wb').close()"
BARE_LOOP = f"""
import cloudpickle, os
for task in range(int(os.environ["SLURM_ARRAY_TASK_ID"]), {scaled(10_000)}, {WORKERS}):
    with open(f"done/{{task}}", "wb") as file:
        cloudpickle.dump(task, file)
"""


def bare_array(elements: int, source: str, results: int) -> Figures:
    Path("done").mkdir()
    Path("task.py").write_text(source)
    Path("job.sh").write_text(f"#!/bin/bash\nsrun {sys.executable} task.py\n")

    def run() -> None:
        subprocess.run(["sbatch", "--quiet", f"--array=0-{elements - 1}", "job.sh"], check=True)
        while len(os.listdir("done")) < results:
            time.sleep(0.05)

    return timed(run)


@side
def elements_floor() -> Figures:
    return bare_array(scaled(100), BARE_ELEMENT, scaled(100))


@side
def packed_floor() -> Figures:
    return bare_array(WORKERS, BARE_LOOP, scaled(10_000)) | on_disk()
