"""A curve of one metric for each task. Of many, a few get a colour and a label, and the rest are grey."""

from __future__ import annotations

import math
import reprlib
from enum import Enum
from typing import Any

from ...options.pruning import Mode
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot
from . import table
from .extras import require, shown_once
from .metrics_table import contenders, no_such_name
from .overview import Overview

SIZE = (9, 4.5)

# They stay apart for the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255")
_GREY = "#8c8c8c"
_LONGEST_LABEL = 60
# Values that span this factor get a logarithmic axis, or one run that diverges would flatten the rest.
_WIDE_SPAN = 20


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


def labels_of(sweep: SweepSnapshot) -> list[str]:
    """For each row, its index and the arguments that vary."""
    leaves = table.leaves_of(table.arguments_of(sweep))
    texts = {name: list(map(_short, values)) for name, values in leaves.items()}
    varying = [name for name, values in texts.items() if len(set(values)) > 1]
    endings = [name.rpartition(".")[2] for name in varying]
    shown = {
        name: end if endings.count(end) == 1 else name for name, end in zip(varying, endings, strict=True)
    }
    described = (
        ", ".join(f"{shown[name]}={texts[name][row]}" for name in varying) for row in range(len(sweep.rows))
    )
    return [
        _cut(f"{row}: {text}" if text else str(row), _LONGEST_LABEL) for row, text in enumerate(described)
    ]


def draw(figure: Any, sweep: SweepSnapshot, metric: str, mode: Mode | None, labels: list[str]) -> None:
    every = curves.by_row(sweep)
    points = {index: found for index, own in every.items() if (found := own.points(metric))}
    latest = {index: every[index].latest().values[metric] for index in points}
    chosen, heading = _stand_out(sweep, latest, mode or curves.mode_of(sweep, metric))
    axes = figure.subplots()
    faint = {"color": _GREY, "lw": 0.8, "alpha": max(0.25, min(0.7, 50 / max(1, len(points)))), "ms": 4}
    lines = {}
    for index, own in points.items():
        style = faint
        if index in chosen:
            place = chosen.index(index)
            style = {"color": _COLOURS[place], "lw": 1.8, "ms": 5, "zorder": 3 + len(chosen) - place}
        # The mark shows where a curve ends, and keeps a curve of one point from being invisible.
        marker = "x" if sweep.is_pruned(sweep.rows[index]) else "o"
        steps, values = zip(*own, strict=True)
        (lines[index],) = axes.plot(
            steps, values, marker=marker, markevery=[-1], label=labels[index], **style
        )
    finite = [value for own in points.values() for _, value in own if math.isfinite(value)]
    if finite and 0 < _WIDE_SPAN * min(finite) < max(finite):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    has_pruned = any(sweep.is_pruned(sweep.rows[index]) for index in points)
    axes.set_xlabel("step (x marks a pruned task)" if has_pruned else "step")
    axes.set_ylabel(_cut(metric, _LONGEST_LABEL), parse_math=False)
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
        text = _cut(f"not reported so far; there are: {', '.join(_names(every)) or 'none'}", _LONGEST_LABEL)
        axes.text(0.5, 0.5, text, ha="center", color=_GREY, transform=axes.transAxes, parse_math=False)


def _names(every: dict[int, curves.Curves]) -> list[str]:
    return list(dict.fromkeys(name for curve in every.values() for name in curve.latest().values))


def _stand_out(sweep: SweepSnapshot, latest: dict[int, float], mode: Mode | None) -> tuple[list[int], str]:
    """The tasks that get a colour, and the legend's heading. Without a mode, either end may be best."""
    if len(latest) <= len(_COLOURS):
        return list(latest), "task"
    order, half = curves.ranked(contenders(sweep, latest), mode or "min"), len(_COLOURS) // 2
    if mode or len(order) <= len(_COLOURS):
        chosen = order[: len(_COLOURS)]
        return chosen, f"{'best ' if mode else ''}{len(chosen)} of {len(latest):,} tasks"
    return order[:half] + order[-half:], f"lowest {half} and highest {half} of {len(latest):,} tasks"


def _short(value: Any) -> str:
    """An object without a text of its own goes by its type, since its address would seem to vary."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str):
        return value
    if name := getattr(value, "__name__", None):
        return str(name)
    text = reprlib.repr(value)
    return type(value).__name__ if text.startswith("<") and not isinstance(value, Enum) else text


def _cut(text: str, most: int) -> str:
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"
