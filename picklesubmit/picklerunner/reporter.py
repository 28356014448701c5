"""What stands behind ``context.report`` and ``context.pruned`` during one start of a task."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from . import events, records, report_format, rungs
from .agreement import Agreement
from .assignment import Assignment, PruneNotes
from .report_writer import ReportWriter
from .shared_disk import log


class Reporter:
    """Any thread of the task may call it, until it is closed."""

    def __init__(
        self, assignment: Assignment, outcomes: Path, notes: PruneNotes, task: int, *, is_first_start: bool
    ) -> None:
        self._assignment, self._outcomes, self._notes, self._task = assignment, outcomes, notes, task
        settings = assignment.settings
        self._climber = rungs.Climber(assignment.folder, settings, task) if settings.prune else None
        self._is_first_start = is_first_start
        self._has_recalled = False
        self._pid = os.getpid()
        # It is re-entrant, because a signal handler may report too.
        self._lock = threading.RLock()
        self._encoder = report_format.Encoder(task)
        self._writer: ReportWriter | None = None
        self._agreement: Agreement | None = None
        self._is_closed = self._is_pruned = False
        self._highest_step = 0

    def report(self, step: int | None, values: Mapping[str, float]) -> None:
        if self._assignment.rank_info.rank:
            return
        if os.getpid() != self._pid:
            explain_child()
            return
        with self._lock:
            self._recall()
            step = self._highest_step + 1 if step is None else step
            self._highest_step = max(step, self._highest_step)
            self._write(self._encoder.encode(step, time.time(), values))
            if self._climber and not (self._is_pruned or self._is_closed):
                self._is_pruned = self._climber.must_stop(step, values)
                if self._is_pruned:
                    self.note(events.OUTRANKED)

    def is_pruned(self) -> bool:
        if os.getpid() != self._pid:
            explain_child()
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
        climber, is_rank_0 = self._climber, not self._assignment.rank_info.rank
        if (
            climber
            and is_rank_0
            and self._is_first_start
            and not (climber.has_seen_metric or self._is_pruned)
        ):
            metric = climber.rule.metric
            log(f"picklesubmit: prune= waits for the metric {metric!r}, which this task never reported")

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

    def _recall(self) -> None:
        """Take up the count of steps, and a pruning, from the task's earlier starts."""
        if self._has_recalled:
            return
        self._highest_step = (self._assignment.settings.last_steps or {}).get(str(self._task), 0)
        stored = [] if self._is_first_start else self._assignment.records_of(self._task)
        self._is_pruned = any(record.event == events.OUTRANKED for record in stored)
        last_in_each_file = {record.path: record for record in stored if record.event == events.REPORT}
        for record in last_in_each_file.values():
            steps = report_format.decode(record.read())[report_format.STEP]
            self._highest_step = max(self._highest_step, *steps)
        self._has_recalled = True


_has_explained_child = False


def explain_child() -> None:
    """A file of outcomes has one writer, so a process that the task has started cannot report."""
    global _has_explained_child
    if not _has_explained_child:
        _has_explained_child = True
        log("picklesubmit: report() and pruned have no effect in a child process; use them in the task's own")
