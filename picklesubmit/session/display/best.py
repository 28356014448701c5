"""Finding the task with the best number in a column of the sweep's table."""

from __future__ import annotations

from typing import Any

from ...errors import OptionError
from ...options.pruning import Mode
from ..tracking import curves
from ..tracking.sweep_tracker import SweepTracker
from . import table
from .metrics_table import contenders, no_such_name
from .nested import Outline

_ONLY_FAILED = "comes only from tasks that have failed or were cancelled"


def best(tracker: SweepTracker, name: str, mode: Mode | None) -> tuple[int, int]:
    """Returns the task's index and id."""
    sweep = tracker.refresh_anew()
    mode = mode or curves.mode_of(sweep, name) or curves.mode_of(sweep, name.removeprefix("metric."))
    if mode is None:
        raise OptionError(f"Say which {name!r} is best: add mode='min' for the lowest, or mode='max'.")
    sweep, columns, _ = table.main_columns(tracker, sweep, Outline.of)
    if (bare := name.removeprefix("task.")) in table.OWN_COLUMNS:
        columns[bare] = table.Column("task", bare, list(map(Outline.of, table.own_columns(sweep, {})[bare])))
    # A prefix may be given where the table needs none, and left out where the bare name has no numbers.
    fitting = {
        heading: numbers
        for heading, (kind, own_name, values) in columns.items()
        if name in (heading, own_name, f"{kind}.{own_name}") and (numbers := _numbers(values))
    }
    outcomes = {heading: c for heading, c in columns.items() if c.kind in ("result", "metric")}
    if not fitting:
        metrics_first = sorted(outcomes.values(), key=lambda column: column.kind != "metric")
        names = dict.fromkeys(column.own_name for column in metrics_first if _numbers(column.values))
        lacking = f"reported or returned a number named {name!r}"
        raise no_such_name(sweep.manifest.name, lacking, [known for known in names if known != "step"])
    chosen = name if name in fitting else next(iter(fitting))
    winners = {key: curves.ranked(contenders(sweep, numbers), mode)[:1] for key, numbers in fitting.items()}
    if chosen not in outcomes and (rivals := [key for key in fitting if winners[key] != winners[chosen]]):
        raise OptionError(
            f"The table's column {chosen!r} is neither a result nor a metric. "
            f"Ask for {rivals[0]!r}, or else for '{columns[chosen].kind}.{chosen}'."
        )
    if not winners[chosen]:
        why = "is NaN for all that have it" if contenders(sweep, fitting[chosen]) else _ONLY_FAILED
        raise OptionError(f"No task is best, as {name!r} {why}. See sweep.to_frame().")
    return winners[chosen][0], sweep.rows[winners[chosen][0]]


def _numbers(column: list[Any]) -> dict[int, float]:
    values = (value.number if isinstance(value, Outline) else value for value in column)
    return {index: value for index, value in enumerate(values) if value is not None}
