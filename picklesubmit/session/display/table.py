"""A sweep as a table with a row for each task: arguments, results, metrics, and how the task went."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...picklerunner.format.records import DamagedRecord
from ...picklerunner.metrics.fields import column_name, number_of, parts_of, spread
from ...picklerunner.pickling import load_errors
from ...picklerunner.search.choice import labels_in
from ..payload.partial_loading import Salvager
from ..report import timing
from ..stages.columns import Reader
from ..store.attempt_log import may_be_arriving
from ..tracking import arguments, curves
from ..tracking.explain import Failure
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker

Table = dict[str, list[Any]]
Row = Mapping[Any, Any]
Keep = Callable[[Any], Any]

OWN_COLUMNS = ("state", "error", "seconds", "peak_memory_mb", "node", "attempts")
# In the order shown. An "input" column has an argument of the task that is this task's argument.
_KINDS = ("arg", "input", "result", "metric", "task")
# Rows whose keys all differ would otherwise give a column each.
_MOST_DOTTED_COLUMNS = 1000
_NO_COLUMNS: Row = {}


class Column(NamedTuple):
    # One of ``_KINDS``.
    kind: str
    # Its name before any prefix was added to keep it apart from another.
    own_name: str
    values: list[Any]


class Outline(NamedTuple):
    """What is left of a value once all but its numbers are dropped. It gives the same columns."""

    number: float | None
    parts: dict[str, float | None]

    @classmethod
    def of(cls, value: Any) -> Outline | float | None:
        parts = {path: number_of(part) for path, part in parts_of(value).items()}
        return cls(number_of(value), parts) if parts else number_of(value)


def table(tracker: SweepTracker) -> Table:
    """Columns by name. ``None`` stands for what is not there."""
    sweep, columns, load_errors = main_columns(tracker, tracker.refresh())
    roles: Table = {"role": [sweep.roles[task] for task in sweep.rows]} if sweep.roles else {}
    named = {name: column.values for name, column in columns.items()}
    last = {name: named.pop(name) for name, column in columns.items() if column.kind == "task"}
    return roles | named | own_columns(sweep, load_errors) | last


def main_columns(
    tracker: SweepTracker, sweep: SweepSnapshot, keep: Keep = lambda value: value
) -> tuple[SweepSnapshot, dict[str, Column], dict[int, str]]:
    """Returns the snapshot without any damaged values, the columns, and why a row's value did not load.

    Of each argument and each field of a result, only what ``keep`` makes of it stays in memory.
    """
    tracker.require_trust()
    tracker.note_use()
    sweep, results, load_errors = _results(tracker, sweep, keep)
    own, inherited = _own_and_inherited(sweep, keep, sweep.rows)
    groups = {"arg": _columns(own), "result": _columns(results)}
    if not any(results):
        groups["result"] = [("result", [None] * len(results))]
    # Names are given out in this order, so that a newer kind of column never renames an older one.
    taken = {*OWN_COLUMNS, *["role"] * bool(sweep.roles)}
    named = [
        (free_name(name, kind, taken), Column(kind, name, values))
        for kind, group in groups.items()
        for name, values in group
    ]
    columns = {}
    for name, (kind, own_name, values) in named:
        columns[name] = Column(kind, own_name, values)
        for path, parts in _dotted(name, values).items():
            columns[free_name(path, kind, taken)] = Column(kind, own_name + path.removeprefix(name), parts)
    for name, values in _metrics(sweep):
        columns[free_name(name, "metric", taken)] = Column("metric", name, values)
    if curves.rule_of(sweep) or any(submission.pruned_by_hand for submission in sweep.submissions.values()):
        pruned = list(map(sweep.is_pruned, sweep.rows))
        columns[free_name("pruned", "task", taken)] = Column("task", "pruned", pruned)
    for name, values in leaves_of(inherited).items():
        columns[free_name(name, "input", taken)] = Column("input", name, values)
    return sweep, dict(sorted(columns.items(), key=lambda item: _KINDS.index(item[1].kind))), load_errors


def arguments_of(sweep: SweepSnapshot, indices: Iterable[int] | None = None) -> list[Row]:
    """Each row's own arguments, and those of its input."""
    tasks = sweep.rows if indices is None else map(sweep.rows.__getitem__, indices)
    return list(map(with_inherited, *_own_and_inherited(sweep, lambda value: value, tasks)))


def with_inherited(own: Row, inherited: Row) -> Row:
    return {**own, **{f"input.{name}" if name in own else name: value for name, value in inherited.items()}}


def _own_and_inherited(sweep: SweepSnapshot, keep: Keep, tasks: Iterable[int]) -> tuple[list[Row], list[Row]]:
    # One of each for all rows, so that a shared object is loaded once.
    loader, reader = Salvager(sweep.folder), Reader()
    own, inherited = [], []
    for task in tasks:
        own.append(_kept(row := _arguments(sweep, task, loader), keep))
        has_inputs = sweep.owner(task).submission.upstream
        inherited.append(_kept(reader.for_table(sweep, task, row), keep) if has_inputs else _NO_COLUMNS)
    return own, inherited


def _results(
    tracker: SweepTracker, sweep: SweepSnapshot, keep: Keep
) -> tuple[SweepSnapshot, list[Row], dict[int, str]]:
    loader = Salvager(sweep.folder)
    results: list[Row] = []
    errors = {}
    for index, task in enumerate(sweep.rows):
        row: Row = {}
        try:
            if stored := sweep.task(task).values:
                row = _kept(spread(loader.load(stored[0])), keep)
        except DamagedRecord:
            sweep = sweep if may_be_arriving(stored[0]) else tracker.reject(sweep, task, stored[0])
        except (Exception, SystemExit) as trouble:
            where = load_errors.locate(trouble, "result")["where"]
            errors[index] = f"SerializationError: its value cannot be loaded here, at {where}: {trouble!r}"
            with contextlib.suppress(Exception):
                row = _kept(spread(loader.salvage(stored[0])), keep)
        results.append(row)
    return sweep, results, errors


def _kept(row: Row, keep: Keep) -> Row:
    return {key: keep(value) for key, value in row.items()}


def leaves_of(rows: list[Row]) -> Table:
    """The rows' columns, with each nested one replaced by its parts."""
    return {
        path: parts
        for name, values in _columns(rows)
        for path, parts in (_dotted(name, values) or {name: values}).items()
    }


def _columns(rows: list[Row]) -> list[tuple[str, list[Any]]]:
    """Two keys, such as ``1`` and ``"1"``, may have one name."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return [(column_name(key), [row.get(key) for row in rows]) for key in keys]


def _parts_of(value: Any) -> dict[str, Any]:
    return value.parts if type(value) is Outline else parts_of(value)


def _dotted(name: str, values: list[Any]) -> Table:
    by_id = {key: _parts_of(value) for key, value in {id(value): value for value in values}.items()}
    paths = dict.fromkeys(path for parts in by_id.values() for path in parts)
    if len(paths) > _MOST_DOTTED_COLUMNS:
        return {}
    return {f"{name}.{path}": [by_id[id(value)].get(path) for value in values] for path in paths}


def free_name(name: str, prefix: str, taken: set[str]) -> str:
    """The name is added to ``taken``. The bare name "result" is kept for a result."""
    while name in taken or (name == "result" and prefix != "result"):
        name = f"{prefix}.{name}"
    taken.add(name)
    return name


def _metrics(sweep: SweepSnapshot) -> Iterable[tuple[str, list[Any]]]:
    latest = {index: own.latest() for index, own in curves.by_row(sweep).items()}
    rows: list[Row] = [{}] * len(sweep.rows) if latest else []
    for index, (step, values) in latest.items():
        rows[index] = {"step": step, **values}
    return _columns(rows)


def own_columns(sweep: SweepSnapshot, load_errors: Mapping[int, str]) -> Table:
    rows = []
    for index, task in enumerate(sweep.rows):
        verdict = sweep.verdict(task)
        error = Failure(sweep, task, index).summary().line if verdict.cause else load_errors.get(index)
        _, started, ended, peak, node = timing(sweep, task)
        seconds = round(ended - started, 3) if started and ended else None
        rows.append((verdict.state.value, error, seconds, peak, node, sweep.attempts(task)))
    return {name: [row[place] for row in rows] for place, name in enumerate(OWN_COLUMNS)}


def _arguments(sweep: SweepSnapshot, task: int, loader: Salvager) -> Row:
    try:
        return arguments.by_name(sweep, task, loader.load_or_salvage)
    except Exception as error:  # The results are still worth a table.
        if choice := sweep.choice(task):
            return labels_in(choice)
        return {"arguments": f"cannot be loaded: {type(error).__name__}: {error}"}


def given(rows: list[Row]) -> dict[str, dict[int, Any]]:
    """``leaves_of``, with each column by the row's place, and without the rows that lack the argument."""
    return {
        name: {place: value for place, value in enumerate(values) if value is not None or name in rows[place]}
        for name, values in leaves_of(rows).items()
    }
