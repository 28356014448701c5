"""What is known of each task without waiting: its timing, and the failures grouped by cause."""

from __future__ import annotations

import html
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from .state import State
from .tracking.explain import Failure
from .tracking.snapshots import SweepSnapshot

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


def is_unused_since(sweep: SweepSnapshot, moment: float) -> bool:
    """Whether nothing has been submitted, has ended or was read since then. Being listed is no use."""
    times = itertools.chain(
        [sweep.manifest.created, sweep.folder.manifest.stat().st_mtime],
        (owner.submission.created for owner in sweep.submissions.values()),
        (timing(sweep, task).ended or 0.0 for task in sweep.owners),
    )
    return all(used <= moment for used in times)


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
