"""A curve of one metric for each task. Of many, a few get a colour and a label, and the rest are grey."""

from __future__ import annotations

from typing import Any

from ...errors import require
from ...options.pruning import Mode
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot
from .figures import COLOURS, GREY, shown_once, spans_widely
from .labels import columns, cut, described, varying
from .metrics_table import contenders, no_such_name
from .overview import Overview

SIZE = (9, 4.5)

_LONGEST_LABEL = 60


def plot(sweep: SweepSnapshot, metric: str, mode: Mode | None) -> Any:
    pyplot = require("matplotlib.pyplot", "plot", "plot()")
    names = _names(curves.by_row(sweep))
    metric = metric if metric in names else metric.removeprefix("metric.")
    # A sweep that has only just begun gets empty axes, since its metric may be about to come.
    if metric not in names and (names or not Overview.of(sweep).left):
        raise no_such_name(sweep.manifest.name, f"reported {metric!r}", names)
    figure = pyplot.figure(figsize=SIZE, layout="constrained")
    draw(figure, sweep, metric, mode, labels_of(sweep))
    return shown_once(pyplot, figure)


def has_curves(sweep: SweepSnapshot, metric: str) -> bool:
    return bool({metric, metric.removeprefix("metric.")}.intersection(_names(curves.by_row(sweep))))


def labels_of(sweep: SweepSnapshot) -> list[str]:
    """For each row, its index and the arguments that vary."""
    arguments = varying(columns(sweep), len(sweep.rows))
    texts = (described(arguments, row) for row in range(len(sweep.rows)))
    return [cut(f"{row}: {text}" if text else str(row), _LONGEST_LABEL) for row, text in enumerate(texts)]


def draw(figure: Any, sweep: SweepSnapshot, metric: str, mode: Mode | None, labels: list[str]) -> None:
    every = curves.by_row(sweep)
    points = {index: found for index, own in every.items() if (found := own.points(metric))}
    latest = {index: every[index].latest().values[metric] for index in points}
    chosen, heading = _stand_out(sweep, latest, mode or curves.mode_of(sweep, metric))
    axes = figure.subplots()
    faint = {"color": GREY, "lw": 0.8, "alpha": max(0.25, min(0.7, 50 / max(1, len(points)))), "ms": 4}
    lines = {}
    for index, own in points.items():
        style = faint
        if index in chosen:
            place = chosen.index(index)
            style = {"color": COLOURS[place], "lw": 1.8, "ms": 5, "zorder": 3 + len(chosen) - place}
        # The mark shows where a curve ends, and keeps a curve of one point from being invisible.
        marker = "x" if sweep.is_pruned(sweep.rows[index]) else "o"
        steps, values = zip(*own, strict=True)
        (lines[index],) = axes.plot(
            steps, values, marker=marker, markevery=[-1], label=labels[index], **style
        )
    if spans_widely(value for own in points.values() for _, value in own):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    has_pruned = any(sweep.is_pruned(sweep.rows[index]) for index in points)
    axes.set_xlabel("step (x marks a pruned task)" if has_pruned else "step")
    axes.set_ylabel(cut(metric, _LONGEST_LABEL), parse_math=False)
    axes.set_title(Overview.of(sweep).name, loc="left", parse_math=False)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
    if chosen:
        handles = [lines[index] for index in chosen]
        where = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
        legend = axes.legend(handles=handles, title=heading, frameon=False, fontsize="small", **where)
        for text in legend.get_texts():
            text.set_parse_math(False)
    elif not points:
        text = cut(f"not reported so far; there are: {', '.join(_names(every)) or 'none'}", _LONGEST_LABEL)
        axes.text(0.5, 0.5, text, ha="center", color=GREY, transform=axes.transAxes, parse_math=False)


def _names(every: dict[int, curves.Curves]) -> list[str]:
    return list(dict.fromkeys(name for curve in every.values() for name in curve.latest().values))


def _stand_out(sweep: SweepSnapshot, latest: dict[int, float], mode: Mode | None) -> tuple[list[int], str]:
    """The tasks that get a colour, and the legend's heading. Without a mode, either end may be best."""
    if len(latest) <= len(COLOURS):
        return list(latest), "task"
    order, half = curves.ranked(contenders(sweep, latest), mode or "min"), len(COLOURS) // 2
    if mode or len(order) <= len(COLOURS):
        chosen = order[: len(COLOURS)]
        return chosen, f"{'best ' if mode else ''}{len(chosen)} of {len(latest):,} tasks"
    return order[:half] + order[-half:], f"lowest {half} and highest {half} of {len(latest):,} tasks"
