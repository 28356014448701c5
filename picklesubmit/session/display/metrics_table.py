"""The latest metrics of a sweep's tasks, as a short table for a notebook or a terminal."""

from __future__ import annotations

from itertools import chain
from typing import NamedTuple

from ...errors import OptionError
from ..state import State
from ..text import printable
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot

_MOST_ROWS, _MOST_METRICS, _LONGEST_NAME = 10, 6, 40
_MOST_NAMES_OFFERED = 20


class TaskMetrics(NamedTuple):
    task: int
    state: str
    pruned: bool
    step: int
    metrics: dict[str, float]


class Brief(NamedTuple):
    """The short table. All its cells are text that is safe to print."""

    headings: list[str]
    rows: list[list[str]]
    caption: str


def latest(sweep: SweepSnapshot) -> list[TaskMetrics]:
    """The latest metrics of each task that has reported, in the order of the tasks' indices."""
    return [
        TaskMetrics(index, sweep.verdict(task).state.value, sweep.is_pruned(task), *own.latest())
        for index, own in curves.by_row(sweep).items()
        for task in [sweep.rows[index]]
    ]


def contenders(sweep: SweepSnapshot, values: dict[int, float]) -> dict[int, float]:
    """Those of the values, by index, whose tasks may count as the best.

    Failed and cancelled tasks do not: a task that crashed often had a good value just before.
    """
    reporters = {number: set(owner.reports.tasks()) for number, owner in sweep.submissions.items()}

    def counts(task: int) -> bool:
        if (verdict := sweep.verdict(task)).final:
            return not verdict.cause
        # A task that is being retried shows the numbers of its failed run until it reports anew.
        return task in reporters[sweep.owners[task]]

    return {index: value for index, value in values.items() if counts(sweep.rows[index])}


def brief(sweep: SweepSnapshot) -> Brief | None:
    """The best tasks come first if ``prune=`` names a metric. Otherwise, if not all fit, the running ones."""
    if not (reported := latest(sweep)):
        return None
    names, which = list(dict.fromkeys(chain.from_iterable(entry.metrics for entry in reported))), ""
    if (rule := curves.rule_of(sweep)) and (metric := rule[0]) in names:
        by_index = {entry.task: entry for entry in reported}
        values = {index: own.metrics[metric] for index, own in by_index.items() if metric in own.metrics}
        order = curves.ranked(contenders(sweep, values), rule[1])
        reported = [by_index[index] for index in dict.fromkeys([*order, *by_index])]
        names, which = list(dict.fromkeys([metric, *names])), ", best first"
    elif len(reported) > _MOST_ROWS and any(entry.state == State.RUNNING for entry in reported):
        which = ", running first"
        reported.sort(key=lambda entry: entry.state != State.RUNNING)
    shown = names[:_MOST_METRICS]
    rows = [
        [str(task), _state(state, pruned), f"{step:,}", *(_number(metrics.get(name)) for name in shown)]
        for task, state, pruned, step, metrics in reported[:_MOST_ROWS]
    ]
    remarks = []
    if len(reported) > _MOST_ROWS:
        remarks.append(f"{_MOST_ROWS} of {len(reported):,} tasks that have reported{which}")
    if len(names) > _MOST_METRICS:
        remarks.append(f"{_MOST_METRICS} of {len(names):,} metrics")
    if pruned_count := sum(entry.pruned for entry in reported):
        remarks.append(f"{pruned_count:,} pruned")
    headings = ["task", "state", "step", *(printable(name[:_LONGEST_NAME]) for name in shown)]
    return Brief(headings, rows, "; ".join(remarks))


def _state(state: str, pruned: bool) -> str:
    return f"{state}, pruned" if pruned else state


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def no_such_name(sweep_name: str, what_is_lacking: str, names: list[str]) -> OptionError:
    advice = f"There are: {', '.join(names[:_MOST_NAMES_OFFERED])}." if names else "There are none so far."
    return OptionError(printable(f"No task of sweep {sweep_name!r} has {what_is_lacking}. {advice}"))
