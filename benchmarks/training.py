"""What a report costs the task and the client, and what pruning saves on the tutorial's model."""

import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from measuring import Figures, scaled, side

import picklesubmit as ps

NOTEBOOK = Path(__file__).parents[1] / "examples/sweep.ipynb"
SEEDS = 10
LOAD_HISTORY = """
import time, pandas
from picklesubmit import load
start = time.perf_counter()
count = len(load("reports").history())
print(count, time.perf_counter() - start)
"""


def million_reports(tasks: int, **options: Any) -> Figures:
    """The floor is a bare append of a line as long as a report's, measured in the same task."""
    each = scaled(1_000_000) // tasks

    def task(seed: int) -> tuple[float, float]:
        context, start = ps.context(), time.perf_counter()
        for step in range(1, each + 1):
            context.report(loss=1 / (step + seed), accuracy=step / (step + seed + 1))
            if context.pruned:
                pass  # Every report is wanted here, but the cost of asking counts.
        middle = time.perf_counter()
        with open("floor", "ab", buffering=0) as file:
            for _ in range(each):
                file.write(b"x" * 110)
        return middle - start, time.perf_counter() - middle

    sweep = ps.submit_array(task, range(tasks), name="reports", workers=1, **options)
    ours, floor = map(sum, zip(*sweep.results(progress=False), strict=True))
    count, seconds = subprocess.check_output([sys.executable, "-c", LOAD_HISTORY]).split()
    assert int(count) == tasks * each
    return {
        "microseconds a report": 1e6 * ours / int(count),
        "microseconds a bare write": 1e6 * floor / int(count),
        "seconds to load": float(seconds),
    }


@side
def reports_of_500_tasks() -> Figures:
    return million_reports(500)


@side
def reports_of_500_tasks_with_asha() -> Figures:
    return million_reports(500, prune=ps.ASHA("loss"))


@side
def reports_of_10000_tasks() -> Figures:
    return million_reports(10_000)


def asha(trials: int) -> Figures:
    """The CPU time of the process that runs the trials, which other work on the machine hardly changes."""

    def trial(seed: int) -> float:
        context, level = ps.context(), random.Random(seed).random()
        for step in range(1, 28):
            context.report(loss=level + 1 / step)
            if context.pruned:
                break
        return time.process_time()

    times = ps.submit_array(trial, range(scaled(trials)), workers=1, prune=ps.ASHA("loss")).results(
        progress=False
    )
    return {"CPU seconds": max(times) - min(times)}


@side
def asha_3000() -> Figures:
    return asha(3000)


@side
def asha_30000() -> Figures:
    return asha(30_000)


def tutorial_names() -> dict[str, Any]:
    """What the notebook's first cell defines: the model's ``train`` and its ``space``."""
    names: dict[str, Any] = {"__name__": "__main__"}
    cells = json.loads(NOTEBOOK.read_text())["cells"]
    exec("".join(next(cell["source"] for cell in cells if cell["cell_type"] == "code")), names)
    return names


@side
def pruning() -> Figures:
    """A grid of the tutorial's model with pruning and without, then its best setting with other seeds."""
    train = tutorial_names()["train"]
    grid = ps.grid(
        lr=[0.001, 0.01, 0.1], width=[8, 16, 32, 48, 64, 96, 128, 192, 256], alpha=[1e-4, 0.01, 1.0]
    )
    pruned = ps.submit_array(train, grid, workers=2, prune=ps.ASHA("loss")).wait(progress=False)
    full = ps.submit_array(train, grid, workers=2).wait(progress=False)
    setting = full.best("loss", mode="min").kwargs
    seeds = ps.submit_array(train, ps.grid(**setting, seed=range(SEEDS)), workers=2).wait(progress=False)
    figures = {"epochs": len(pruned.history()), "epochs of the full grid": len(full.history())}
    for metric, choose in (("loss", min), ("accuracy", max)):
        figures |= {
            f"{metric} of the winner": pruned.to_dict()[metric][pruned.best("loss").index],
            f"best {metric} with pruning": choose(pruned.to_dict()[metric]),
            f"best {metric} of the full grid": choose(full.to_dict()[metric]),
            f"standard deviation of {metric} over seeds": statistics.stdev(seeds.to_dict()[metric]),
        }
    return figures
