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
    """All cells are text that is safe to print."""

    headings: list[str]
    rows: list[list[str]]
    caption: str


def latest(sweep: SweepSnapshot) -> list[TaskMetrics]:
    """One for each task that has reported, by index."""
    return [
        TaskMetrics(index, sweep.verdict(task).state.value, sweep.is_pruned(task), *own.latest())
        for index, own in curves.by_row(sweep).items()
        for task in [sweep.rows[index]]
    ]


def contenders(sweep: SweepSnapshot, values: dict[int, float]) -> dict[int, float]:
    """Of values by index, those that may be best. A task that crashed often had a good value just before."""
    reporters = {number: set(owner.reports.tasks()) for number, owner in sweep.submissions.items()}

    def counts(task: int) -> bool:
        if (verdict := sweep.verdict(task)).final:
            return not verdict.cause
        # A task that is being retried shows the numbers of its failed run until it reports anew.
        return task in reporters[sweep.owners[task]]

    return {index: value for index, value in values.items() if counts(sweep.rows[index])}


def brief(sweep: SweepSnapshot) -> Brief | None:
    """The best tasks come first where ``prune=`` says what is best. Of too many others, those that run do."""
    if not (every := latest(sweep)):
        return None
    names, which = list(dict.fromkeys(chain.from_iterable(each.metrics for each in every))), ""
    if (rule := curves.rule_of(sweep)) and (metric := rule[0]) in names:
        by_index = {standing.task: standing for standing in every}
        values = {index: own.metrics[metric] for index, own in by_index.items() if metric in own.metrics}
        order = curves.ranked(contenders(sweep, values), rule[1])
        every = [by_index[index] for index in dict.fromkeys([*order, *by_index])]
        names, which = list(dict.fromkeys([metric, *names])), ", best first"
    elif len(every) > _MOST_ROWS and any(each.state == State.RUNNING for each in every):
        which = ", running first"
        every.sort(key=lambda each: each.state != State.RUNNING)
    shown = names[:_MOST_METRICS]
    rows = [
        [str(task), _state(state, pruned), f"{step:,}", *(_number(metrics.get(name)) for name in shown)]
        for task, state, pruned, step, metrics in every[:_MOST_ROWS]
    ]
    remarks = []
    if len(every) > _MOST_ROWS:
        remarks.append(f"{_MOST_ROWS} of {len(every):,} tasks that have reported{which}")
    if len(names) > _MOST_METRICS:
        remarks.append(f"{_MOST_METRICS} of {len(names):,} metrics")
    if pruned_count := sum(each.pruned for each in every):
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
