"""What is known of each task without waiting: as rows of a table, and as failures grouped by cause."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..picklerunner.context import locate_unloadable
from ..picklerunner.pickling import Loader
from ..picklerunner.records import DamagedRecord
from .state import State
from .store.attempt_log import may_be_arriving
from .tracking.explain import Failure
from .tracking.snapshots import SubmissionSnapshot, SweepSnapshot
from .tracking.sweep_tracker import SweepTracker

_OWN_COLUMNS = ("state", "error", "seconds", "peak_memory_mb", "node", "attempts")
_MOST_INDICES_SHOWN = 12


class Timing(NamedTuple):
    """Of a task's latest attempt. Times are seconds since the epoch."""

    submitted: float
    started: float | None = None
    ended: float | None = None
    peak_memory_mb: float | None = None
    node: str | None = None


@dataclass(frozen=True, repr=False)
class FailureGroup:
    """Tasks that failed in the same way.

    Attributes:
        type: The name of the error's class.
        cause: One line about the first of them.
        indices: The tasks.
        traceback: The first one's traceback, or its whole error message where it has none.
    """

    type: str
    cause: str
    indices: list[int]
    traceback: str

    @property
    def heading(self) -> str:
        shown = ", ".join(map(str, self.indices[:_MOST_INDICES_SHOWN]))
        more = ", ..." if len(self.indices) > _MOST_INDICES_SHOWN else ""
        noun = "task" if len(self.indices) == 1 else "tasks"
        return f"{len(self.indices)} {noun} ({shown}{more}): {self.cause}"

    def __repr__(self) -> str:
        return f"{self.heading}\n{self.traceback}"


class Failures(list[FailureGroup]):
    """The largest group first."""

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self)) or "No failures."

    def _repr_html_(self) -> str:
        sections = (
            f"<details open><summary><b>{html.escape(group.heading)}</b></summary>"
            f"<pre style='margin:.5em 0 1em 1em'>{html.escape(group.traceback)}</pre></details>"
            for group in self
        )
        return "".join(sections) or "No failures."


def failures(sweep: SweepSnapshot) -> Failures:
    groups: dict[tuple[str, str], FailureGroup] = {}
    for index, task in enumerate(sweep.rows):
        if sweep.verdict(task).cause:
            summary = Failure(sweep, task, index).summary()
            group = FailureGroup(summary.type, summary.line, [], summary.detail)
            groups.setdefault((summary.type, summary.origin), group).indices.append(index)
    return Failures(sorted(groups.values(), key=lambda group: -len(group.indices)))


def timing(sweep: SweepSnapshot, task: int) -> Timing:
    owner, own = sweep.owner(task), sweep.task(task)
    if own.start is None or own.verdict.state is State.PENDING:
        return Timing(owner.submission.created)
    began = own.start.record.facts
    attempt = next(each for each in owner.element(task).attempts if each.number == own.start.attempt)
    last = own.values or [own.error, own.failure, *attempt.errors.values()]
    ends = [facts for facts in (record.facts for record in last if record) if facts["time"] >= began["time"]]
    ended = max((facts["time"] for facts in ends), default=None)
    if ended is None and attempt.marker and attempt.marker.ending:
        ended = max(began["time"], attempt.marker_time)
    peak = max((facts.get("peak_memory", 0) for facts in ends), default=0)
    return Timing(
        owner.submission.created, began["time"], ended, round(peak / 2**20, 1) or None, began["host"]
    )


def table(tracker: SweepTracker) -> dict[str, list[Any]]:
    """Columns by name: arguments, results, then our own. ``None`` stands for what is not there."""
    tracker.require_trust()
    sweep = tracker.refresh()
    loader = Loader(tracker.folder)  # One for all rows, so that a shared object is loaded once.
    arguments, results, own = [], [], []
    for index, task in enumerate(sweep.rows):
        arguments.append(_arguments(sweep.owner(task), task, loader))
        spread: Mapping[Any, Any] = {}
        error = None
        try:
            spread = _spread(loader.load(stored[0])) if (stored := sweep.task(task).values) else {}
        except DamagedRecord:
            sweep = sweep if may_be_arriving(stored[0]) else tracker.reject(sweep, task, stored[0])
        except Exception as trouble:
            where = locate_unloadable(trouble, tracker.folder, loader, [("result", stored[0])]).get("where")
            error = (
                f"SerializationError: its value cannot be loaded here, at {where or 'result'}: {trouble!r}"
            )
        results.append(spread)
        if sweep.verdict(task).cause:
            error = Failure(sweep, task, index).summary().line
        _, started, ended, peak, node = timing(sweep, task)
        seconds = round(ended - started, 3) if started and ended else None
        own.append((sweep.verdict(task).state.value, error, seconds, peak, node, sweep.attempts(task)))

    columns: dict[str, list[Any]] = {}
    if sweep.roles:
        columns["role"] = [sweep.roles[task] for task in sweep.rows]
    for prefix, rows in (("arg", arguments), ("result", results)):
        for key in dict.fromkeys(key for row in rows for key in row):
            name = "result" if key is _WHOLE else str(key)
            while name in columns or name in _OWN_COLUMNS or (name, prefix) == ("result", "arg"):
                name = f"{prefix}.{name}"
            columns[name] = [row.get(key) for row in rows]
    if not any(results):
        columns["result"] = [None] * len(results)
    return columns | {name: [row[place] for row in own] for place, name in enumerate(_OWN_COLUMNS)}


_WHOLE = object()


def _arguments(owner: SubmissionSnapshot, task: int, loader: Loader) -> dict[Any, Any]:
    try:
        args, kwargs = loader.load(owner.input(task))
    except Exception as error:  # The results are still worth a table.
        return {"arguments": f"cannot be loaded: {type(error).__name__}: {error}"}
    names = owner.submission.parameters
    named = {
        names[place] if place < len(names) else f"args[{place}]": value for place, value in enumerate(args)
    }
    return named | {f"kwargs.{name}" if name in named else name: value for name, value in kwargs.items()}


def _spread(value: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else {_WHOLE: value}
