"""Carrying out ``context.report`` and ``context.pruned`` during one start of a task."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..assignment import Assignment, PruneNotes
from ..dependencies.files import FileRecorder
from ..format import events, records, reports
from ..system.shared_disk import log
from . import asha
from .rank_sync import RankSync
from .writer import ReportWriter

# A file's time may be that much older than the moment at which it was written.
_SECONDS_OF_A_CLOCK_TICK = 0.01

# By a metric's name, its highest step and its value there.
Latest = dict[str, tuple[int, float]]


class Reporter:
    """Any thread of the task may call it, until it is closed."""

    def __init__(
        self,
        assignment: Assignment,
        outcomes: Path,
        notes: PruneNotes,
        files: FileRecorder,
        task: int,
        *,
        is_first_start: bool,
    ) -> None:
        self._assignment, self._outcomes, self._notes, self._task = assignment, outcomes, notes, task
        settings = assignment.settings
        self._rung_checker = asha.RungChecker(assignment.folder, settings, task) if settings.prune else None
        self._files = files
        self._is_first_start = is_first_start
        # The task's records from its earlier starts in this submission, once they are needed.
        self._earlier: list[records.Record] | None = None
        self._pid = os.getpid()
        # The lock is re-entrant, because a signal handler may report too.
        self._lock = threading.RLock()
        self._encoder = reports.Encoder(task)
        self._writer: ReportWriter | None = None
        self._rank_sync: RankSync | None = None
        self._is_closed = self._is_pruned = False
        # This is None until we know whether this start continues an earlier one.
        self._highest_step: int | None = None
        # Only a sweep with a search keeps these: see ``latest``.
        self._latest: Latest | None = {} if settings.objective else None

    def report(self, step: int | None, values: Mapping[str, float]) -> None:
        if self._assignment.rank_info.rank:
            return
        if os.getpid() != self._pid:
            explain_child()
            return
        with self._lock:
            self._earlier_records()
            highest = self._step_so_far()
            step = highest + 1 if step is None else step
            self._highest_step = max(step, highest)
            self._write(self._encoder.encode(step, time.time(), values))
            if self._latest is not None:
                _keep_latest(self._latest, step, values)
            if self._rung_checker and not (self._is_pruned or self._is_closed):
                self._is_pruned = self._rung_checker.must_stop(step, values)
                if self._is_pruned:
                    self._write(records.line(events.OUTRANKED, self._task, {}))

    def is_pruned(self) -> bool:
        if os.getpid() != self._pid:
            explain_child()
            return self._is_pruned
        with self._lock:
            if self._assignment.settings.ranks > 1:
                self._rank_sync = self._rank_sync or RankSync(self._assignment, self._task)
                if self._assignment.rank_info.rank:
                    return self._rank_sync.follow()
            self._earlier_records()
            self._is_pruned = self._is_pruned or self._task in self._notes
            if self._rank_sync:
                self._rank_sync.announce(self._is_pruned)
            return self._is_pruned

    def latest(self) -> Latest:
        """As in the sweep's table: each metric's last value, in the last start that has reported it."""
        starts: list[Latest] = [{}]
        for record in self._earlier_records():
            if record.event == events.START:
                starts.append({})
            elif record.event == events.REPORT:
                columns = reports.decode(record.read())
                steps, _ = columns.pop(reports.STEP), columns.pop(reports.TIME)
                for step, *row in zip(steps, *columns.values(), strict=True):
                    _keep_latest(starts[-1], step, dict(zip(columns, row, strict=True)))
        return {name: last for start in (*starts, self._latest or {}) for name, last in start.items()}

    @property
    def was_pruned(self) -> bool:
        """Unlike ``is_pruned``, this asks nobody, so the runner may read it in one rank alone."""
        return self._is_pruned

    def progress(self) -> dict[str, Any]:
        """Call it for each checkpoint. Returns the facts from which a later attempt continues the steps."""
        self._files.note_checkpoint()
        if self._assignment.rank_info.rank or os.getpid() != self._pid:
            return {}
        with self._lock:
            return {"step": self._step_so_far(), "fold": self._rung_checker and self._rung_checker.fold}

    def go_on_from(self, progress: Mapping[str, Any]) -> None:
        """The task has loaded a checkpoint of an earlier attempt."""
        self._files.note_continuation()
        if "step" in progress and os.getpid() == self._pid:
            with self._lock:
                self._highest_step = max(self._highest_step or 0, progress["step"])
                if self._rung_checker and progress.get("fold"):
                    self._rung_checker.fold = asha.Fold(*progress["fold"])

    def explain_missing_metric(self) -> None:
        """Call it once the function has returned. A later start may have had nothing left to report."""
        rung_checker, is_rank_0 = self._rung_checker, not self._assignment.rank_info.rank
        if (
            rung_checker
            and is_rank_0
            and self._is_first_start
            and not (rung_checker.has_seen_metric or self._is_pruned)
        ):
            metric = rung_checker.rule.metric
            log(f"picklesubmit: prune= waits for the metric {metric!r}, which this task never reported")

    def close(self) -> None:
        """Stops writing reports, because the runner is about to append the outcome to the same file."""
        with self._lock:
            self._is_closed = True
            if self._writer:
                self._writer.close()

    def _write(self, record: bytes) -> None:
        if not self._is_closed:
            self._writer = self._writer or ReportWriter(self._outcomes, self._lock)
            self._writer.add(record)

    def _earlier_records(self) -> list[records.Record]:
        """Returns the records of the task's earlier starts, and notes whether ASHA had pruned it there."""
        if self._earlier is None:
            self._earlier = [] if self._is_first_start else self._assignment.records_of(self._task)
            self._is_pruned = any(record.event == events.OUTRANKED for record in self._earlier)
        return self._earlier

    def _step_so_far(self) -> int:
        """The highest step so far. It is 0 for a start that uses no checkpoint or file of an earlier one."""
        if self._highest_step is not None:
            return self._highest_step
        highest = (self._assignment.settings.last_steps or {}).get(str(self._task), 0)
        if not ((highest or self._earlier_records()) and self._has_read_own_checkpoint()):
            return 0
        fold = asha.Fold()
        for record in self._earlier_records():
            if record.event == events.START:
                fold = asha.Fold(fold.number)
            elif record.event == events.REPORT:
                columns = reports.decode(record.read())
                steps = columns[reports.STEP]
                highest = max(highest, *steps)
                values = columns.get(self._rung_checker.rule.metric, ()) if self._rung_checker else ()
                for step, value in zip(steps, values, strict=False):
                    fold = fold if value is None else fold.after(step)
        if self._rung_checker:
            self._rung_checker.fold = asha.Fold(fold.number)
        return highest

    def _has_read_own_checkpoint(self) -> bool:
        """A task may keep its own checkpoints: in its workdir, or in any file written while it ran before."""
        spans = (
            [span] if (span := (self._assignment.settings.earlier_spans or {}).get(str(self._task))) else []
        )
        spans += [[record.facts.get("time", 0), math.inf] for record in self._earlier_records()[:1]]
        times = self._files.times_of_inputs
        return self._files.has_continued or any(
            began - _SECONDS_OF_A_CLOCK_TICK <= moment <= ended for began, ended in spans for moment in times
        )


def _keep_latest(latest: Latest, step: int, values: Mapping[str, float | None]) -> None:
    for name, value in values.items():
        if value is not None and step >= latest.get(name, (step,))[0]:
            latest[name] = step, value


_has_explained_child = False


def explain_child() -> None:
    """A file of outcomes has one writer, so a process that the task has started cannot report."""
    global _has_explained_child
    if not _has_explained_child:
        _has_explained_child = True
        log("picklesubmit: report() and pruned have no effect in a child process; use them in the task's own")
