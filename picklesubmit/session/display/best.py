"""Ranking the tasks by the numbers in a column of the sweep's table."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...errors import OptionError
from ...options.pruning import Mode
from ...picklerunner.metrics.fields import number_of
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from . import table
from .metrics_table import contenders, no_such_name

_ONLY_FAILED = "comes only from tasks that have failed or were cancelled"


class Scores(NamedTuple):
    sweep: SweepSnapshot
    # By index, for every task that has a number.
    numbers: dict[int, float]


def top(tracker: SweepTracker, name: str | None, mode: Mode | None) -> list[tuple[int, int]]:
    """The index and id of each task that has a number, best first. There is at least one."""
    sweep = tracker.refresh_anew()
    name = known_metric(sweep) if name is None else name
    if (mode := mode or curves.mode_of(sweep, name)) is None:
        raise OptionError(f"Say which {name!r} is best: add mode='min' for the lowest, or mode='max'.")
    sweep, numbers = scores(tracker, sweep, name, mode)
    if not (order := curves.ranked(counted := contenders(sweep, numbers), mode)):
        why = "is NaN for all that have it" if counted else _ONLY_FAILED
        raise OptionError(f"No task is best, as {name!r} {why}. See sweep.to_frame().")
    return [(index, sweep.rows[index]) for index in order]


def known_metric(sweep: SweepSnapshot) -> str:
    if goal := curves.goal_of(sweep):
        return goal.metric
    raise OptionError(
        f"Sweep {sweep.manifest.name!r} neither searches nor prunes, so name the metric, as in metric='loss'."
    )


def scores(tracker: SweepTracker, sweep: SweepSnapshot, name: str, mode: Mode) -> Scores:
    """``mode`` only helps to tell whether two columns of that name disagree."""
    sweep, columns, _ = table.main_columns(tracker, sweep, table.Outline.of)
    if (bare := name.removeprefix("task.")) in table.OWN_COLUMNS:
        columns[bare] = table.Column("task", bare, list(map(number_of, table.own_columns(sweep, {})[bare])))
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
        if not names and any(verdict.cause for verdict in sweep.verdicts()):
            lacking += ", and some have failed or were cancelled: see sweep.failures()"
        raise no_such_name(sweep.manifest.name, lacking, [known for known in names if known != "step"])
    if (search := curves.search_of(sweep)) and search.metric == name:
        # As the search does, take each task's returned number, and else the last that it reported.
        by_kind = {columns[heading].kind: numbers for heading, numbers in fitting.items()}
        if merged := by_kind.get("metric", {}) | by_kind.get("result", {}):
            return Scores(sweep, dict(sorted(merged.items())))
    chosen = name if name in fitting else next(iter(fitting))
    winners = {key: curves.ranked(contenders(sweep, numbers), mode)[:1] for key, numbers in fitting.items()}
    if chosen not in outcomes and (rivals := [key for key in fitting if winners[key] != winners[chosen]]):
        raise OptionError(
            f"The table's column {chosen!r} is neither a result nor a metric. "
            f"Ask for {rivals[0]!r}, or else for '{columns[chosen].kind}.{chosen}'."
        )
    return Scores(sweep, fitting[chosen])


def _numbers(column: list[Any]) -> dict[int, float]:
    values = (value.number if isinstance(value, table.Outline) else value for value in column)
    return {index: value for index, value in enumerate(values) if value is not None}
