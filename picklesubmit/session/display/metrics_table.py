"""The tasks' arguments and latest metrics, as a short table for a notebook or a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from ...errors import OptionError
from ..state import State
from ..text import printable
from ..tracking import curves
from ..tracking.curves import Goal, Latest
from ..tracking.snapshots import SweepSnapshot
from . import labels, table

_MOST_ROWS, _MOST_ARGUMENTS, _MOST_METRICS, _LONGEST_TEXT = 10, 6, 6, 40
_MOST_NAMES_OFFERED = 20
# The step of a task that has reported nothing.
_NO_STEP = -1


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


def brief(sweep: SweepSnapshot, goal: Goal | None = None) -> Brief | None:
    """The best tasks come first if the sweep or ``goal`` says what is best, and else the running ones."""
    if not (numbers := _numbers_by_row(sweep)):
        return None
    goal = goal or curves.goal_of(sweep)
    order, which = list(numbers), ""
    if goal and (best_first := _ranked(sweep, numbers, goal)):
        order, which = list(dict.fromkeys([*best_first, *order])), ", best first"
    elif len(order) > _MOST_ROWS and (running := [i for i in order if _is_running(sweep, i)]):
        order, which = list(dict.fromkeys([*running, *order])), ", running first"
    arguments = labels.of_rows(sweep, order[:_MOST_ROWS])
    short_table = _table(sweep, order[:_MOST_ROWS], arguments, numbers, goal)
    remarks = [short_table.caption]
    if len(order) > _MOST_ROWS:
        remarks.insert(0, f"{_MOST_ROWS} of {len(order):,} tasks that have reported{which}")
    if pruned_count := sum(sweep.is_pruned(sweep.rows[index]) for index in order):
        remarks.append(f"{pruned_count:,} pruned")
    return short_table._replace(caption="; ".join(filter(None, remarks)))


def listing(sweep: SweepSnapshot, indices: Sequence[int]) -> Brief:
    """A row for each of these tasks, in their order."""
    varying = labels.varying(labels.columns(sweep), len(sweep.rows))
    arguments = {name: [texts[index] for index in indices] for name, texts in varying.items()}
    return _table(sweep, indices, arguments, _numbers_by_row(sweep), curves.goal_of(sweep), len(arguments))


def details(sweep: SweepSnapshot, indices: Sequence[int]) -> list[dict[str, Any]]:
    """The ``listing`` for a program to read: nothing is cut or left out."""
    numbers = _numbers_by_row(sweep)
    return [
        {
            "task": index,
            "state": sweep.verdict(sweep.rows[index]).state.value,
            "pruned": sweep.is_pruned(sweep.rows[index]),
            "arguments": arguments,
            "metrics": numbers[index].values if index in numbers else {},
        }
        for index, arguments in zip(indices, table.arguments_of(sweep, indices=indices), strict=True)
    ]


def best_so_far(sweep: SweepSnapshot, goal: Goal | None = None) -> str:
    """Words for a line of progress. They are empty unless it is known what is best."""
    goal = goal or curves.goal_of(sweep)
    if not (goal and (best := _ranked(sweep, numbers := _numbers_by_row(sweep), goal)[:1])):
        return ""
    name = _name_of(goal, numbers)
    text = f"best {name} {_number(numbers[best[0]].values[name])} in task {best[0]}"
    if arguments := labels.described(labels.of_rows(sweep, best), 0):
        text += f" ({arguments})"
    return labels.cut(text, 4 * _LONGEST_TEXT)


def _numbers_by_row(sweep: SweepSnapshot) -> dict[int, Latest]:
    """What each task has reported. A search's metric is among that even if the tasks only return it."""
    numbers = {index: own.latest() for index, own in curves.by_row(sweep).items()}
    if search := curves.search_of(sweep):
        name = _name_of(search, numbers)
        for index, value in curves.objectives(sweep).items():
            numbers.setdefault(index, Latest(_NO_STEP, {})).values[name] = value
    return dict(sorted(numbers.items()))


def _name_of(goal: Goal, numbers: dict[int, Latest]) -> str:
    is_reported_so = any(goal.metric in own.values for own in numbers.values())
    return goal.metric if is_reported_so else goal.metric.removeprefix("metric.")


def _ranked(sweep: SweepSnapshot, numbers: dict[int, Latest], goal: Goal) -> list[int]:
    name = _name_of(goal, numbers)
    values = {index: own.values[name] for index, own in numbers.items() if name in own.values}
    return curves.ranked(contenders(sweep, values), goal.mode)


def _is_running(sweep: SweepSnapshot, index: int) -> bool:
    return sweep.verdict(sweep.rows[index]).state is State.RUNNING


def _table(
    sweep: SweepSnapshot,
    indices: Sequence[int],
    arguments: dict[str, list[str]],
    numbers: dict[int, Latest],
    goal: Goal | None,
    most_arguments: int = _MOST_ARGUMENTS,
) -> Brief:
    """``arguments`` has a text for each of the ``indices``."""
    names = list(dict.fromkeys(chain.from_iterable(own.values for own in numbers.values())))
    if goal and (first := _name_of(goal, numbers)) in names:
        names.insert(0, names.pop(names.index(first)))
    own_numbers = [numbers.get(index, Latest(_NO_STEP, {})) for index in indices]
    columns = [
        ("task", list(map(str, indices))),
        ("state", [_state(sweep, sweep.rows[index]) for index in indices]),
        *list(arguments.items())[:most_arguments],
    ]
    if any(own.step != _NO_STEP for own in numbers.values()):
        columns.append(("step", ["" if own.step == _NO_STEP else f"{own.step:,}" for own in own_numbers]))
    columns += [
        (name, [_number(own.values.get(name)) for own in own_numbers]) for name in names[:_MOST_METRICS]
    ]
    limits = (most_arguments, len(arguments), "arguments"), (_MOST_METRICS, len(names), "metrics")
    headings, *rows = zip(*([heading, *cells] for heading, cells in columns), strict=True)
    return Brief(
        [labels.cut(heading, _LONGEST_TEXT) for heading in headings],
        [[labels.cut(cell, _LONGEST_TEXT) for cell in row] for row in rows],
        "; ".join(f"{most} of {count:,} {what}" for most, count, what in limits if count > most),
    )


def _state(sweep: SweepSnapshot, task: int) -> str:
    state = sweep.verdict(task).state.value
    return f"{state}, pruned" if sweep.is_pruned(task) else state


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def no_such_name(sweep_name: str, what_is_lacking: str, names: list[str]) -> OptionError:
    advice = f"There are: {', '.join(names[:_MOST_NAMES_OFFERED])}." if names else "There are none so far."
    return OptionError(printable(f"No task of sweep {sweep_name!r} has {what_is_lacking}. {advice}"))
