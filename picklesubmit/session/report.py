"""What is known of each task without waiting: its timing, and the failures grouped by cause."""

from __future__ import annotations

import html
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..picklerunner.format.protocol import FAILURES_OF_A_BAD_NODE
from .state import Cause, State
from .text import printable
from .tracking.explain import Failure
from .tracking.snapshots import SweepSnapshot

_MOST_INDICES_SHOWN = 12
_MOST_NODES_SHOWN = 3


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
        nodes: The nodes that they failed on, if those are few and all seem to be at fault.
    """

    type: str
    cause: str
    indices: list[int]
    traceback: str
    nodes: list[str] = field(default_factory=list)

    @property
    def heading(self) -> str:
        shown = ", ".join(map(str, self.indices[:_MOST_INDICES_SHOWN]))
        more = ", ..." if len(self.indices) > _MOST_INDICES_SHOWN else ""
        noun = "task" if len(self.indices) == 1 else "tasks"
        where = f" on {', '.join(self.nodes)}" if self.nodes else ""
        return f"{len(self.indices)} {noun} ({shown}{more}){where}: {self.cause}"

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
    nodes: dict[tuple[str, str], set[str | None]] = {}
    for index, task in enumerate(sweep.rows):
        if sweep.verdict(task).cause:
            summary = (failure := Failure(sweep, task, index)).summary()
            group = FailureGroup(summary.type, summary.line, [], summary.detail)
            groups.setdefault(key := (summary.type, summary.origin), group).indices.append(index)
            nodes.setdefault(key, set()).add(failure.node)
    bad = set(bad_nodes(sweep)) if groups else set()
    for key, group in groups.items():
        own = sorted(filter(None, nodes[key]))
        # Tasks that have each failed on a node of their own say nothing about those nodes.
        if len(own) < min(_MOST_NODES_SHOWN + 1, len(group.indices)) and bad.issuperset(own):
            group.nodes.extend(map(printable, own))
    return Failures(sorted(groups.values(), key=lambda group: -len(group.indices)))


def bad_nodes(sweep: SweepSnapshot) -> list[str]:
    """Those that the sweep has left, and those where several tasks have failed and none has succeeded."""
    failed = Counter(
        Failure(sweep, task, index).node
        for index, task in enumerate(sweep.rows)
        if sweep.verdict(task).cause in (Cause.OWN, Cause.SETUP)
    )
    suspects = {node for node, count in failed.items() if node and count >= FAILURES_OF_A_BAD_NODE}
    noted = {
        node
        for number, owner in sweep.submissions.items()
        for node in owner.submission.folder.bad_nodes()
        if not _is_cleared(sweep, number, node)
    }
    if not (suspects or noted):
        return []
    sound: set[str | None] = set()
    for task in sweep.rows:
        if sweep.verdict(task).state is State.DONE:
            sound.add(timing(sweep, task).node)
            if suspects <= sound and sound - noted:  # A large sweep need not be read to its end.
                break
    return sorted(noted | (suspects - sound)) if sound - noted else []


def _is_cleared(sweep: SweepSnapshot, submission: int, node: str) -> bool:
    """Whether the submission's tasks that failed on the node have all failed in the same way on another."""
    tasks = sweep.submissions[submission].tasks
    failed = (
        Failure(sweep, task, 0, submission) for task in tasks if tasks.verdict(task).state is State.FAILED
    )
    repeats = [failure.has_recurred_elsewhere for failure in failed if failure.node == node]
    return bool(repeats) and all(repeats)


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
    attempts = owner.element(task).attempts
    attempt = next(attempt for attempt in attempts if attempt.number == own.start.attempt)
    last = own.values or [own.error, own.failure, *attempt.errors.values()]
    ends = [facts for facts in (record.facts for record in last if record) if facts["time"] >= began["time"]]
    ended = max((facts["time"] for facts in ends), default=None)
    if ended is None and attempt.marker and attempt.marker.ending:
        ended = max(began["time"], attempt.marker_time)
    peak = max((facts.get("peak_memory", 0) for facts in ends), default=0)
    return Timing(
        owner.submission.created, began["time"], ended, round(peak / 2**20, 1) or None, began["host"]
    )
