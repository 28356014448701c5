"""What each task has reported, put together over all of its attempts and submissions."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import NamedTuple

from ...options.pruning import Mode
from ...picklerunner.format.reports import STEP, TIME, Columns
from ...picklerunner.metrics.objective import without_prefix
from ..store.reports import Reported
from .snapshots import SweepSnapshot


class Goal(NamedTuple):
    metric: str
    mode: Mode


class Latest(NamedTuple):
    step: int
    values: dict[str, float]


class Curves:
    """One task's reports. ``starts`` has those of each of its starts, oldest first."""

    def __init__(self, starts: list[Reported]) -> None:
        self._starts = starts

    def by_step(self) -> Columns:
        """One report for each step, in their order."""
        first = self._starts[0]
        steps = first[STEP].steps
        has_gaps = any(len(series.steps) < len(steps) for series in first.values())
        if len(self._starts) == 1 and not has_gaps and all(map(operator.lt, steps, steps[1:])):
            return {name: series.values for name, series in first.items()}
        steps = sorted(self._value_by_step(STEP))
        names = dict.fromkeys(name for start in self._starts for name in start)
        return {name: list(map(self._value_by_step(name).get, steps)) for name in names}

    def highest_step(self) -> int:
        return max(max(start[STEP].steps) for start in self._starts)

    def points(self, metric: str) -> list[tuple[int, float]]:
        """They end at the latest value, so a task that has started over has no tail from before."""
        last = next((start for start in reversed(self._starts) if metric in start), None)
        if last is None:
            return []
        end = max(last[metric].steps)
        return sorted(point for point in self._value_by_step(metric).items() if point[0] <= end)

    def latest(self) -> Latest:
        """Each metric's value at its highest step, in the last start that has reported it.

        A task that starts over has then not got as far as its failed attempt did.
        """
        values: dict[str, float] = {}
        for start in self._starts:
            for name, (steps, numbers) in start.items():
                values[name] = numbers[-1 - steps[::-1].index(max(steps))]
        del values[TIME]
        return Latest(int(values.pop(STEP)), values)

    def _value_by_step(self, name: str) -> dict[int, float]:
        """A value that was reported again replaces the earlier."""
        values: dict[int, float] = {}
        for start in self._starts:
            if name in start:
                values.update(zip(*start[name], strict=True))
        return values


def of(sweep: SweepSnapshot, tasks: Collection[int]) -> dict[int, Curves]:
    """By id, for those of the tasks that have reported."""
    starts: dict[int, list[Reported]] = {}
    for submission in sweep.submissions.values():
        for task, own in submission.reports.of(tasks).items():
            if submission.submission.number >= sweep.afresh_since(task):  # Other code's numbers do not count.
                starts.setdefault(task, []).extend(own)
    return {task: Curves(own) for task, own in starts.items()}


def by_row(sweep: SweepSnapshot) -> dict[int, Curves]:
    """By index, in order, for the tasks that are shown and have reported."""
    if not any(submission.reports.version for submission in sweep.submissions.values()):
        return {}
    found = of(sweep, sweep.rows)
    return {index: found[task] for index, task in enumerate(sweep.rows) if task in found}


def rule_of(sweep: SweepSnapshot) -> Goal | None:
    """The metric and the mode of the sweep's latest ``prune=``."""
    latest_first = reversed(list(sweep.submissions.values()))
    rules = (snapshot.submission.options.get("prune") for snapshot in latest_first)
    return next((Goal(rule["metric"], rule["mode"]) for rule in rules if rule), None)


def search_of(sweep: SweepSnapshot) -> Goal | None:
    """The metric and the mode of the search that has the latest rows. A resume may have hidden others."""
    if not any(snapshot.submission.search for snapshot in sweep.submissions.values()):
        return None
    searches = (sweep.owner(task).submission.search for task in reversed(sweep.rows))
    return next((Goal(search["metric"], search["mode"]) for search in searches if search), None)


def goal_of(sweep: SweepSnapshot) -> Goal | None:
    """What the user calls better, as far as the sweep tells."""
    return search_of(sweep) or rule_of(sweep)


def mode_of(sweep: SweepSnapshot, metric: str) -> Mode | None:
    goals = filter(None, [search_of(sweep), rule_of(sweep)])
    return next((goal.mode for goal in goals if without_prefix(goal.metric) == without_prefix(metric)), None)


def objectives(sweep: SweepSnapshot) -> dict[int, float]:
    """By index, the search's metric for each task that is done. The runner notes it, so no pickle is read."""
    if not (goal := search_of(sweep)):
        return {}
    values = {index: sweep.task(task).values for index, task in enumerate(sweep.rows)}
    noted = {index: own[0].facts.get("objective", {}) for index, own in values.items() if own}
    return {index: numbers[goal.metric] for index, numbers in noted.items() if goal.metric in numbers}


def ranked(values: dict[int, float], mode: Mode) -> list[int]:
    """The keys, best first, and in their own order among equals. Those with NaN are left out."""
    known = (key for key, value in values.items() if value == value)
    return sorted(known, key=values.__getitem__, reverse=mode == "max")
