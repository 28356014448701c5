"""What has become of the tasks that one packed element has started, over all of its attempts."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from typing import NamedTuple

from ..assignment import Assignment
from ..format import events, protocol
from ..format.protocol import Ending, Marker
from ..format.records import Record
from ..system.shared_disk import retry_io

_SECONDS_STILL_EARLY, _SHARE_STILL_EARLY = 0.25, 0.01

_RELEVANT_EVENTS = {events.START, events.CHARGED, events.DONE, events.FAILED, events.SETBACK, events.PAUSED}


class Interruption(NamedTuple):
    """The attempt that ended while a task was running."""

    attempt: int
    ending: Ending | None
    job: str | None
    # The time limit cut the task off, but the task had started well after the element's first.
    began_late: bool


def is_late(began: float, first_began: float, cut_off: float) -> bool:
    """Whether a task has lost enough of its element's time limit to gain from running again."""
    return began - first_began > max(_SECONDS_STILL_EARLY, _SHARE_STILL_EARLY * (cut_off - first_began))


class ElementProgress:
    def __init__(self, assignment: Assignment) -> None:
        # For each task that was started and has no value, its input file.
        self.unfinished: dict[int, int] = {}
        self.succeeded = 0
        self.failed: set[int] = set()
        # Tasks that started late and were cut off by the time limit.
        self.cut_short: set[int] = set()
        self.interrupted: dict[int, Interruption] = {}
        self.starts: Counter[int] = Counter()
        self.setbacks: Counter[int] = Counter()
        self.requeues: Counter[int] = Counter()
        self._assignment = assignment
        if rerun := assignment.rerun:
            self.unfinished[rerun.task] = rerun.origin
            for attempt in assignment.attempts_of(rerun.origin):
                self._read_attempt(rerun.origin, attempt, only=rerun.task)
            self.failed.clear()
            self.interrupted.clear()
        for attempt in range(assignment.attempt):
            self._read_attempt(assignment.element, attempt)

    def note_success(self, task: int) -> None:
        self.succeeded += 1
        self.unfinished.pop(task, None)
        self.starts.pop(task, None)

    def ran_out_of_memory(self, interruption: Interruption) -> bool:
        """Whether Slurm has logged that as the reason for killing the whole element."""
        with contextlib.suppress(OSError):
            log = self._assignment.folder.job_log(interruption.job or "").read_text(errors="replace")
            section = log.rpartition(f"{protocol.ATTEMPT_HEADING} {interruption.attempt}\n")[2]
            return bool(re.search(protocol.MEMORY_KILL, section))
        return False

    def _read_attempt(self, element: int, attempt: int, only: int | None = None) -> None:
        path = self._assignment.folder.marker(element, attempt)
        marker = retry_io(functools.partial(Marker.read, path), path) or Marker("")
        outcomes = self._assignment.outcomes_of(element, attempt)
        stored = [record for record in outcomes if record.event in _RELEVANT_EVENTS]
        if self._assignment.settings.tasks_at_once != 1:  # A retried task may have changed processes.
            stored.sort(key=lambda record: record.facts.get("time", 0))
        running: dict[int, Record] = {}
        for record in stored if only is None else [record for record in stored if record.number == only]:
            self._take_in(element, record)
            if record.event == events.START:
                running[record.number] = record
            elif record.event != events.CHARGED:
                running.pop(record.number, None)
        for task, start in running.items():
            first = next(record for record in stored if record.event == events.START)
            has_overrun = marker.ending is Ending.OVERRAN
            began_late = has_overrun and is_late(
                start.facts["time"], first.facts["time"], retry_io(path.stat, path).st_mtime
            )
            self.interrupted[task] = Interruption(attempt, marker.ending, marker.job, began_late)
        if marker.ending is Ending.FAILED:
            # The element was queued again, by hand or with higher limits, to retry the failed tasks.
            self.failed.clear()

    def _take_in(self, element: int, record: Record) -> None:
        task = record.number
        if record.event == events.DONE:
            if record.is_intact():
                self.note_success(task)
        elif b'"hand"' in record.facts_json:  # Parsing every record would slow a large element down.
            self.unfinished[task] = record.facts["hand"]  # This is the stored word for the input file.
        else:
            self.unfinished.setdefault(task, element)
        if record.event != events.CHARGED:
            self.interrupted.pop(task, None)
            self.cut_short.discard(task)
        if record.event == events.START:
            self.starts[task] += 1
        elif record.event == events.CHARGED:
            self.requeues[task] += 1
        elif record.event == events.SETBACK:
            self.setbacks[task] += 1
        elif record.event == events.FAILED:
            self.failed.add(task)
        elif record.event == events.PAUSED and record.facts.get("cut_short"):
            self.cut_short.add(task)
