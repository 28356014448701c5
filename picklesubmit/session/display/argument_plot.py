"""A metric against the tasks' arguments: a panel for each argument, and a point for each task."""

from __future__ import annotations

import json
import math
import random
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import OptionError, require
from ...options.pruning import Mode
from ...picklerunner.metrics.fields import number_of
from ...picklerunner.search.choice import point_of
from ..text import printable
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from . import best, labels
from .figures import COLOURS, GREY, shown_once, spans_widely
from .metrics_table import contenders
from .overview import Overview

MOST_PANELS = 12

_PANELS_IN_A_ROW = 3
_MOST_CATEGORIES = 30
# An argument with so few values gets a place for each, even if they are numbers.
_FEW_VALUES = 8
_LONGEST_NAME, _LONGEST_CATEGORY = 40, 24
_STYLES: dict[str, dict[str, Any]] = {
    "pruned": {"marker": "x", "color": GREY, "linewidths": 0.9},
    "running": {"marker": "o", "facecolors": "none", "edgecolors": COLOURS[0], "linewidths": 0.9},
    "done": {"marker": "o", "color": COLOURS[0], "linewidths": 0},
}


def plot(tracker: SweepTracker, metric: str | None, mode: Mode | None, by: object) -> Any:
    names = _checked_names(by)
    pyplot = require("matplotlib.pyplot", "plot", "plot()")
    sweep = tracker.refresh_anew()
    metric = metric or best.known_metric(sweep)
    mode = mode or curves.mode_of(sweep, metric)
    sweep, numbers = best.scores(tracker, sweep, metric, mode or "min")
    scores = {index: score for index, score in contenders(sweep, numbers).items() if math.isfinite(score)}
    leaves = labels.columns(sweep)
    columns = {name: _column(sweep, leaves, name) for name in names}

    scales = _searched_scales(sweep)

    across = min(len(columns), _PANELS_IN_A_ROW if len(columns) != 4 else 2)
    down = math.ceil(len(columns) / across)
    figure = pyplot.figure(figsize=(2.8 + 3.2 * across, 0.8 + 3 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    winner = curves.ranked(scores, mode)[:1] if mode else []
    for axes, (name, values) in zip(panels.flat, columns.items(), strict=False):
        _draw_points(axes, sweep, _places(axes, values, scales.get(name)), scores, winner)
        axes.set_xlabel(labels.cut(name, _LONGEST_NAME), parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels.flat[len(columns) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel(labels.cut(metric, _LONGEST_NAME), parse_math=False)
    if spans_widely(scores.values()):
        panels[0, 0].set_yscale("log")
        panels[0, 0].yaxis.set_major_formatter("{x:g}")
    title = f"{Overview.of(sweep).name}: {len(scores):,} of {len(sweep.rows):,} tasks"
    panels[0, 0].set_title(title, loc="left", parse_math=False)
    marks = {mark.get_label(): mark for axes in figure.axes for mark in axes.collections}
    figure.legend(handles=list(marks.values()), loc="outside right upper", frameon=False, fontsize="small")
    return shown_once(pyplot, figure)


def _checked_names(by: object) -> Sequence[str]:
    names: Sequence[Any] = by if isinstance(by, list | tuple) else [by]
    if not (1 <= len(names) <= MOST_PANELS and all(isinstance(name, str) for name in names)):
        raise OptionError(
            f"by={reprlib.repr(by)} is not valid. Expected an argument's name, "
            f"or a list of up to {MOST_PANELS}."
        )
    return names


def _column(sweep: SweepSnapshot, leaves: labels.Columns, name: str) -> dict[int, Any]:
    """By index, the argument's value in each task that has it. A nested one may go by its last name."""
    paths = [name] if name in leaves else [path for path in leaves if path.endswith(f".{name}")]
    if len(paths) == 1:
        return leaves[paths[0]]
    if name == "task":
        return {index: index for index in range(len(sweep.rows))}
    known = ", ".join(paths or [*leaves][: 2 * MOST_PANELS])
    raise OptionError(
        printable(
            f"by={name!r} is not one argument of sweep {sweep.manifest.name!r}. "
            f"Give 'task' for the tasks' order, or one of: {known or 'none so far'}."
        )
    )


def _searched_scales(sweep: SweepSnapshot) -> dict[str, str]:
    """For each number that a search draws from an interval, "log" or "linear"."""
    points = (point_of(choice) for choice in map(sweep.choice, sweep.rows) if choice)
    distributions = {name: text for point in points for name, text in point.distributions.items()}
    attributes = {name: json.loads(text)["attributes"] for name, text in distributions.items()}
    return {name: "log" if own["log"] else "linear" for name, own in attributes.items() if "log" in own}


def _places(axes: Any, values: dict[int, Any], scale: str | None) -> dict[int, float]:
    """Sets up the horizontal axis, and returns each task's place on it. The values may imply a scale."""
    numbers = {
        index: None if isinstance(value, bool) else number_of(value) for index, value in values.items()
    }
    numeric = {
        index: number for index, number in numbers.items() if number is not None and math.isfinite(number)
    }
    are_numbers = len(numeric) == len(values)
    if are_numbers and (scale or len(set(numeric.values())) > _FEW_VALUES):
        is_log = scale == "log" if scale else _is_spread_by_ratios(list(numeric.values()))
        if is_log and all(number > 0 for number in numeric.values()):
            axes.set_xscale("log")
        elif all(isinstance(number, int) for number in numeric.values()):
            axes.xaxis.get_major_locator().set_params(integer=True)
        return numeric
    keys: Mapping[int, Any] = numeric if are_numbers else labels.told_apart(values, labels.short)
    # Numbers come in their order, and anything else after them by its text.
    in_order = sorted(keys, key=lambda index: (numeric.get(index, math.inf), str(keys[index])))
    place_of = {key: place for place, key in enumerate(dict.fromkeys(map(keys.__getitem__, in_order)))}
    ticks = list(place_of)[:: math.ceil(len(place_of) / _MOST_CATEGORIES) or 1]
    texts = [labels.cut(labels.short(key), _LONGEST_CATEGORY) for key in ticks]
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if len("  ".join(texts)) > 36 else {}
    axes.set_xticks([place_of[key] for key in ticks], texts, parse_math=False, **slant)
    axes.set_xlim(-0.6, len(place_of) - 0.4)
    jitter = random.Random(0)  # The points of one category would otherwise hide each other.
    return {index: place_of[key] + jitter.uniform(-0.18, 0.18) for index, key in keys.items()}


def _is_spread_by_ratios(numbers: list[float]) -> bool:
    """Draws from 0 to 1 span a wide factor too, but their median is not near the low end."""
    ordered = sorted(numbers)
    return spans_widely(ordered) and ordered[len(ordered) // 2] < ordered[-1] / 4


def _draw_points(
    axes: Any, sweep: SweepSnapshot, places: dict[int, float], scores: dict[int, float], winner: list[int]
) -> None:
    def kind_of(task: int) -> str:
        return "pruned" if sweep.is_pruned(task) else "done" if sweep.verdict(task).final else "running"

    def scatter(indices: list[int], label: str, **style: Any) -> None:
        if indices := [index for index in indices if index in places]:
            axes.scatter([places[i] for i in indices], [scores[i] for i in indices], label=label, **style)

    size, alpha = (30, 0.85) if len(scores) <= 200 else (11, 0.55)
    for kind, style in _STYLES.items():
        scatter(
            [index for index in scores if kind_of(sweep.rows[index]) == kind],
            kind,
            s=size,
            alpha=alpha,
            **style,
        )
    for index in winner:
        scatter([index], f"best: task {index}", marker="*", s=170, color=COLOURS[1], edgecolors="white")
