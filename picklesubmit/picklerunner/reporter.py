"""What stands behind ``context.report`` and ``context.pruned`` during one start of a task."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from . import events, records, report_format, rungs
from .agreement import Agreement
from .assignment import Assignment, NotedTasks
from .report_writer import ReportWriter
from .shared_disk import log

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_LISTINGS = 2.0


class PruneNotes:
    """The tasks that ``sweep.prune`` has named. One process's tasks share it, so that it is read seldom."""

    def __init__(self, assignment: Assignment) -> None:
        self._folder = assignment.folder
        self._noted: NotedTasks | None = None
        self._next_look = 0.0

    def __contains__(self, task: int) -> bool:
        if time.monotonic() >= self._next_look:
            with contextlib.suppress(OSError):  # The notes will still be there at the next look.
                self._noted = self._noted or NotedTasks(self._folder, events.PRUNE)
                self._noted.read_if_due(_SECONDS_BETWEEN_LISTINGS)
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self._noted is not None and task in self._noted.tasks


class Reporter:
    """Any thread of the task may call it, until it is closed."""

    def __init__(
        self, assignment: Assignment, outcomes: Path, notes: PruneNotes, task: int, *, is_first_start: bool
    ) -> None:
        self._assignment, self._outcomes, self._notes, self._task = assignment, outcomes, notes, task
        self._rule = rungs.Rule(**rule) if (rule := assignment.settings.prune) else None
        self._is_first_start = is_first_start
        self._has_recalled = False
        self._pid = os.getpid()
        # It is re-entrant, because a signal handler may report too.
        self._lock = threading.RLock()
        self._encoder = report_format.Encoder(task)
        self._writer: ReportWriter | None = None
        self._agreement: Agreement | None = None
        self._is_closed = self._is_pruned = False
        self._step = 0
        self._names: set[str] = set()
        # For each rung that has been reached, the step of the report that counts there.
        self._entered: dict[int, int] = {}
        # A rung and the task's entry, until the task has been compared with the others there.
        self._undecided: tuple[int, rungs.Entry] | None = None

    def report(self, step: int | None, values: Mapping[str, float]) -> None:
        if self._assignment.rank_info.rank:
            return
        if os.getpid() != self._pid:
            explain_child()
            return
        with self._lock:
            self._recall()
            self._step = step = self._step + 1 if step is None else step
            self._write(self._encoder.encode(step, time.time(), values))
            if self._rule and not (self._is_pruned or self._is_closed):
                self._names.update(values)
                self._judge(self._rule, step, values)

    def is_pruned(self) -> bool:
        if os.getpid() != self._pid:
            return self._is_pruned
        with self._lock:
            if self._assignment.settings.ranks > 1:
                self._agreement = self._agreement or Agreement(self._assignment, self._task)
                if self._assignment.rank_info.rank:
                    return self._agreement.follow()
            self._recall()
            self._is_pruned = self._is_pruned or self._task in self._notes
            if self._agreement:
                self._agreement.announce(self._is_pruned)
            return self._is_pruned

    def note(self, event: str) -> None:
        """Store a record that has no facts."""
        if os.getpid() == self._pid:
            with self._lock:
                self._write(records.line(event, self._task, {}))

    def explain_missing_metric(self) -> None:
        """Call it once the function has returned. A later start may have had nothing left to report."""
        rule, is_rank_0 = self._rule, not self._assignment.rank_info.rank
        if (
            rule
            and is_rank_0
            and self._is_first_start
            and not (rule.metric in self._names or self._is_pruned)
        ):
            log(f"picklesubmit: prune= waits for the metric {rule.metric!r}, which this task never reported")

    def close(self) -> None:
        """The runner is about to append the outcome, which no report must get in the way of."""
        with self._lock:
            self._is_closed = True
            if self._writer:
                self._writer.close()

    def _write(self, record: bytes) -> None:
        if not self._is_closed:
            self._writer = self._writer or ReportWriter(self._outcomes, self._lock)
            self._writer.add(record)

    def _judge(self, rule: rungs.Rule, step: int, values: Mapping[str, float]) -> None:
        rung = rule.rung_of(step)
        if rule.metric in values and rung and self._entered.setdefault(rung, step) >= step:
            self._undecided = rung, rungs.Entry(self._task, step, time.time(), values[rule.metric])
        if self._undecided is None:
            return
        rung, entry = self._undecided
        given = (self._assignment.settings.earlier_rungs or {}).get(str(rung), ())
        with contextlib.suppress(OSError):  # The next report tries again, so this only delays the pruning.
            self._is_pruned = not rungs.enter(self._assignment.folder.sweep, rule, rung, entry, given)
            self._undecided = None
        if self._is_pruned:
            self.note(events.PRUNED)

    def _recall(self) -> None:
        """Take up the count of steps, and a pruning, from the task's earlier starts."""
        if self._has_recalled:
            return
        self._step = (self._assignment.settings.last_steps or {}).get(str(self._task), 0)
        stored = [] if self._is_first_start else self._assignment.records_of(self._task)
        self._is_pruned = any(record.event == events.PRUNED for record in stored)
        last_in_each_file = {record.path: record for record in stored if record.event == events.REPORT}
        for record in last_in_each_file.values():
            self._step = max(self._step, *report_format.decode(record.read())[report_format.STEP])
        self._has_recalled = True


_has_explained_child = False


def explain_child() -> None:
    """A file of outcomes has one writer, so a process that the task has started cannot report."""
    global _has_explained_child
    if not _has_explained_child:
        _has_explained_child = True
        log("picklesubmit: report() in a child process is not stored; report from the task's own process")
