"""Each task's wait and run, and the memory that it used against what it asked for."""

from __future__ import annotations

import time
from typing import Any

from ...errors import require
from ...options import shape
from .. import report
from ..state import State
from ..store.descriptions import Submission
from ..tracking.snapshots import SweepSnapshot
from .figures import shown_once
from .overview import COLOURS, Overview


def plot(sweep: SweepSnapshot) -> Any:
    pyplot = require("matplotlib.pyplot", "plot", "plot()")
    overview, now = Overview.of(sweep), time.time()
    timings = [report.timing(sweep, task) for task in sweep.rows]
    origin = min((timing.submitted for timing in timings), default=now)
    bars: dict[State, list[tuple[int, float, float]]] = {state: [] for state in COLOURS}
    for index, (state, (submitted, started, ended, _, _)) in enumerate(
        zip(overview.states, timings, strict=True)
    ):
        if started or state is State.PENDING:
            bars[State.PENDING].append((index, submitted - origin, (started or now) - origin))
        if started:
            bars[state].append(
                (index, started - origin, (ended or (now if state is State.RUNNING else started)) - origin)
            )

    height = min(6.0, 2.0 + 0.12 * len(timings))
    figure, (when, memory) = pyplot.subplots(
        1, 2, sharey=True, figsize=(9, height), width_ratios=[2, 1], layout="constrained"
    )
    thickness = max(0.5, min(8.0, 36 * height / max(1, len(timings))))
    longest = max((end for spans in bars.values() for _, _, end in spans), default=0)
    unit, scale = (
        ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    )
    for state, spans in bars.items():
        if spans:
            rows, starts, ends = zip(*spans, strict=True)
            # A task that took no time should still be seen.
            ends = tuple(max(end, start + longest / 200) for start, end in zip(starts, ends, strict=True))
            label = "waiting" if state is State.PENDING else state.value
            when.hlines(
                rows,
                [s / scale for s in starts],
                [e / scale for e in ends],
                COLOURS[state],
                lw=thickness,
                label=label,
            )
    when.set(
        xlabel=f"{unit} since submission",
        ylabel="task",
        xlim=(0, None),
        ylim=(max(1, len(timings)) - 0.5, -0.5),
    )
    when.yaxis.get_major_locator().set_params(integer=True)
    when.set_title(overview.name, loc="left", parse_math=False)

    used = [(index, timing.peak_memory_mb) for index, timing in enumerate(timings) if timing.peak_memory_mb]
    asked = [(i, mb) for i, task in enumerate(sweep.rows) if (mb := _asked(sweep.owner(task).submission))]
    if used:
        memory.hlines(
            [i for i, _ in used], 0, [mb for _, mb in used], "#0072b2", lw=thickness, label="memory used"
        )
    if asked:
        rows = tuple(index for index, _ in asked)
        memory.vlines(
            [mb for _, mb in asked],
            [r - 0.5 for r in rows],
            [r + 0.5 for r in rows],
            "black",
            label="memory asked",
        )
    memory.set(xlabel="peak MiB", xlim=(0, None))
    for axes in (when, memory):
        axes.spines[["top", "right"]].set_visible(False)
    if longest:
        figure.legend(loc="outside upper right", ncols=7, frameon=False, handlelength=1)
    return shown_once(pyplot, figure)


def _asked(submission: Submission) -> int | None:
    """MiB for each node."""
    options = submission.options
    layout = shape.resolve(options)
    cpus = (layout.cpus_per_rank or 1) * (layout.ranks_per_node or -(-layout.ranks // (layout.nodes or 1)))
    amounts = (
        options.get("mem"),
        options.get("mem_per_cpu", 0) * cpus,
        options.get("mem_per_gpu", 0) * layout.gpus_per_node,
    )
    return next(filter(None, amounts), None)
