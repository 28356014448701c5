"""What the nodes have written for one submission, read as it grows."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...picklerunner.format import events
from ...picklerunner.format.layout import parse_attempt_file
from ...picklerunner.format.protocol import MOST_ELEMENTS_WITHOUT_FLAGS, RUNS_AGAIN, Ending, Marker
from ...picklerunner.format.records import DamagedRecord, Record, RecordReader
from ..settings import settings
from . import reports
from .descriptions import Submission
from .heartbeats import age_of
from .read_schedule import ReadSchedule
from .spans import Span, SpanReader, Spans

_OF_A_PACKED_TASK = (events.START, events.ERROR, events.DONE, events.FAILED, events.SETBACK, events.PAUSED)
_OPENS_A_SECOND = 50
# Beyond this, memory matters more than having to read a value's record a second time.
MOST_TASKS_KEPT_WHOLE = 30_000


class Attempt(NamedTuple):
    """One start of an element, as far as it has been read."""

    number: int
    marker: Marker | None
    marker_time: float
    # All that the node saw written has become visible here.
    caught_up: bool
    has_gap: bool
    damaged_files: tuple[Path, ...]
    # Only for a lone task, by rank.
    errors: Mapping[int, Record]
    # Only for packed tasks: those that are running.
    running: frozenset[int]
    # By writer: the number of the task process.
    first_starts: Mapping[int, Record]
    # By task: what its process waits for, now that the task has ended.
    finishing: Mapping[int, str]
    # The latest of its starts, values and errors that has been read.
    last_record: Record | None = None

    @property
    def last_time(self) -> float:
        return float(self.last_record.facts.get("time", 0)) if self.last_record else 0.0


class Start(NamedTuple):
    """One start of a task, linked to the one before it."""

    record: Record
    element: int
    attempt: int
    writer: int
    earlier: Start | None
    # This gets the next start in that attempt and task process, once there is one.
    following: list[Record]


class News(NamedTuple):
    # The elements whose files have changed, each with the tasks that this touches.
    tasks_by_element: dict[int, set[int]]
    # Tasks that have been found in spans. Nothing else is kept of them, even if it was known before.
    summarised: list[list[int]]


@dataclass(slots=True, eq=False)
class _AttemptFiles:
    """The files of one attempt, and what they have held so far."""

    element: int
    number: int
    marker: Marker | None = None
    marker_time: float = 0.0
    # False while the lack of an end flag shows that the marker has nothing new.
    may_have_ended: bool = True
    # These are by writer: the rank, or in a packed element the number of the task process.
    readers: dict[int, RecordReader] = field(default_factory=dict)
    first_starts: dict[int, Record] = field(default_factory=dict)
    # The ``following`` of the latest start.
    next_start: dict[int, list[Record]] = field(default_factory=dict)
    running: dict[int, int] = field(default_factory=dict)
    values: dict[int, Record] = field(default_factory=dict)
    errors: dict[int, Record] = field(default_factory=dict)
    finishing: dict[int, str] = field(default_factory=dict)
    last_record: Record | None = None

    @property
    def bytes_seen(self) -> int:
        return sum(reader.size for reader in self.readers.values())

    def summary(self) -> Attempt:
        readers = self.readers.values()
        # A process that was killed may well leave a record cut short, but one that finished does not.
        has_finished = self.marker is not None and self.marker.ending is Ending.DONE
        return Attempt(
            number=self.number,
            marker=self.marker,
            marker_time=self.marker_time,
            caught_up=self.marker is not None and self.bytes_seen >= self.marker.written,
            has_gap=any(reader.at_gap for reader in readers),
            damaged_files=tuple(r.path for r in readers if r.corrupt or (has_finished and r.cut_short)),
            errors=dict(self.errors),
            running=frozenset(self.running.values()),
            first_starts=dict(self.first_starts),
            finishing={task: awaited for task, awaited in self.finishing.items() if awaited},
            last_record=self.last_record,
        )


def starts_until(latest: Start | None) -> list[Start]:
    starts = []
    while latest:
        starts.append(latest)
        latest = latest.earlier
    return starts[::-1]


def latest_of(attempts: Sequence[Attempt]) -> Attempt | None:
    """The last attempt that has a marker. One without was only begun by hand, or has yet to show."""
    return next((attempt for attempt in reversed(attempts) if attempt.marker), None)


def count_of(attempts: Sequence[Attempt]) -> int:
    return attempts[-1].number + 1 if attempts else 0


def may_be_arriving(record: Record) -> bool:
    """Whether a large value that has failed its checksum may only lack a part that is on its way."""
    try:
        return record.has_gap() and age_of(record.path.stat().st_mtime, record.path.parent) < settings.grace
    except OSError:
        return False


def is_damaged(value: Record) -> bool:
    try:
        return not (value.is_intact() or may_be_arriving(value))
    except DamagedRecord:  # Its file is gone.
        return True


class AttemptLog:
    def __init__(self, submission: Submission) -> None:
        # By task. A value is here once every rank has stored its own.
        self.values: dict[int, tuple[Record, ...]] = {}
        self.starts: dict[int, Start] = {}
        # Only for packed tasks: the latest error, and the runner's last word on a failure.
        self.errors: dict[int, Record] = {}
        self.failures: dict[int, Record] = {}
        # Only for packed tasks: the element that has taken each.
        self.holders: dict[int, int] = {}
        # Only for a search: what each task has chosen.
        self.choices: dict[int, Record] = {}
        self.spans = Spans(submission)
        self.reports = reports.Reports()
        # By element, attempt and writer: the outcomes that tell of imports or of children.
        self.telling_outcomes: dict[tuple[int, int, int], list[Record]] = {}
        self._submission = submission
        self._files: dict[tuple[int, int], _AttemptFiles] = {}
        self._attempts: dict[int, dict[int, Attempt]] = {}
        self._names: set[str] = set()
        self._growing: ReadSchedule[_AttemptFiles] = ReadSchedule(
            MOST_ELEMENTS_WITHOUT_FLAGS, _OPENS_A_SECOND
        )
        # Attempts that have a file which is new, or which was still empty when it was read.
        self._urgent: set[_AttemptFiles] = set()
        self._summarised: list[list[int]] = []
        self._has_spans = sum(map(len, submission.tasks_by_element.values())) > MOST_TASKS_KEPT_WHOLE

    def attempts(self, element: int) -> tuple[Attempt, ...]:
        return tuple(attempt for _, attempt in sorted(self._attempts.get(element, {}).items()))

    def read_new(self, wanted: Collection[int] | None = None) -> News:
        """Read what is new of the ``wanted`` elements, by default all; and of others in their turn.

        Files that are complete are not opened again.
        """
        attempts = self._submission.folder.attempts
        names = set(os.listdir(attempts))  # Listing also refreshes NFS's view of the folder.
        for name in names - self._names:
            self._add(name)
        self._names |= names
        if wanted is None or wanted:
            self._urgent.update(
                outcomes for outcomes in self._growing if wanted is None or outcomes.element in wanted
            )
        due = self._growing.due(lambda files: len(files.readers) + files.may_have_ended)
        news: dict[int, set[int]] = {}
        for files in sorted({*due, *self._urgent}, key=lambda files: (files.element, files.number)):
            if (tasks := self._follow(files)) is not None:
                news.setdefault(files.element, set()).update(tasks)
        summarised, self._summarised = self._summarised, []
        return News(news, summarised)

    def _add(self, name: str) -> None:
        parsed = parse_attempt_file(name)
        if parsed and (parsed[0] in self._submission.tasks_by_element or self._submission.shares_tasks):
            element, number, rank = parsed
            may_have_ended = not self._submission.has_end_flags
            files = self._files.get(parsed[:2]) or _AttemptFiles(
                element, number, may_have_ended=may_have_ended
            )
            folder = self._submission.folder
            files.may_have_ended |= name == folder.end_flag(element, number).name
            if rank is not None:
                files.readers[rank] = (SpanReader if self._has_spans else RecordReader)(
                    folder.attempts / name
                )
            self._files[element, number] = files
            self._growing.add(files)
            self._urgent.add(files)

    def _follow(self, files: _AttemptFiles) -> set[int] | None:
        before = (files.marker, files.bytes_seen)
        # The marker is read first: outcomes are written before it, so they are then at least as new.
        path = self._submission.folder.marker(files.element, files.number)
        marker = Marker.read(path) if files.may_have_ended or files in self._urgent else files.marker
        if marker and marker != files.marker:
            files.marker, files.marker_time = marker, min(time.time(), path.stat().st_mtime)
        tasks: set[int] = set()
        for rank, reader in files.readers.items():
            tasks.update(record.number for record in reader.read_new() if self._take_in(files, rank, record))
        # The grace for late files counts from the marker's time, so only now must that be by our own clock.
        if marker and marker.ending and marker != before[0] and self._lacks_outcomes(files, marker):
            files.marker_time = time.time() - max(0.0, age_of(path.stat().st_mtime, path.parent))
        for rank, reader in files.readers.items():
            may_mend = reader.at_gap and time.time() - files.marker_time <= settings.grace
            if reader.corrupt and marker and marker.ending and not may_mend:
                beyond = reader.read_new(past_damage=True)
                tasks.update(record.number for record in beyond if self._take_in(files, rank, record))
        if marker and all(reader.size for reader in files.readers.values()):
            self._urgent.discard(files)
        attempt = self._attempts.setdefault(files.element, {})[files.number] = files.summary()
        if marker and marker.ending and attempt.caught_up and not (attempt.has_gap or attempt.damaged_files):
            # A line that announces another attempt may yet be followed by one that takes it back.
            is_superseded = (files.element, files.number + 1) in self._files
            if marker.ending not in RUNS_AGAIN or is_superseded:
                self._growing.discard(files)
                self._urgent.discard(files)
        return tasks if tasks or before != (files.marker, files.bytes_seen) else None

    def _lacks_outcomes(self, files: _AttemptFiles, marker: Marker) -> bool:
        if files.bytes_seen < marker.written or any(reader.cut_short for reader in files.readers.values()):
            return True
        is_lone_success = marker.ending is Ending.DONE and not self._submission.packed
        return is_lone_success and len(files.values) < self._submission.ranks

    def _take_in(self, files: _AttemptFiles, rank: int, record: Record) -> bool:
        if record.event in reports.EVENTS:
            self.reports.add(record, files.element, files.number)
            return False
        if record.event == events.CHOICE:
            self.choices[record.number] = record
            return False
        if record.event == events.FINISHING:
            files.finishing[record.number] = record.facts.get("waits_for", "")
            return False
        if record.event in (events.START, events.DONE, events.ERROR):
            files.last_record = record
        # Few records have these facts, and parsing every record would slow a large sweep down.
        if b'"imported":' in record.facts_json or b'"children":true' in record.facts_json:
            self.telling_outcomes.setdefault((files.element, files.number, rank), []).append(record)
        return (self._take_in_packed if self._submission.packed else self._take_in_lone)(files, rank, record)

    def _take_in_lone(self, files: _AttemptFiles, rank: int, record: Record) -> bool:
        if record.event == events.START and rank == 0:
            self._note_start(files, rank, record)
        elif record.event == events.ERROR:
            files.errors[rank] = record
        elif record.event == events.DONE:
            files.values[rank] = record
            if len(files.values) == self._submission.ranks:
                self.values[record.number] = tuple(value for _, value in sorted(files.values.items()))
        else:
            return False
        return True

    def _take_in_packed(self, files: _AttemptFiles, writer: int, record: Record) -> bool:
        event, task = record.event, record.number
        if event == events.SUMMARY:
            self._note_span(files, writer, record)
            return False
        if event not in _OF_A_PACKED_TASK:
            return False
        # A task that goes again with more moves to an element with a higher number.
        holder = self.holders.get(task, files.element)
        self.holders[task] = max(holder, files.element)
        if event == events.START:
            self._note_start(files, writer, record)
            files.running[writer] = task
            failure = self.failures.get(task)
            if failure and (holder, failure.facts["attempt"]) < (files.element, files.number):
                del self.failures[task]
        elif event == events.ERROR:
            if task not in self.errors or self.errors[task].facts["time"] < record.facts["time"]:
                self.errors[task] = record
        else:
            files.running.pop(writer, None)
            if event == events.DONE:
                self.values[task] = (record,)
            elif event == events.FAILED and files.element >= holder:
                self.failures[task] = record
        return True

    def _note_start(self, files: _AttemptFiles, writer: int, record: Record) -> None:
        self.reports.note_start(record)
        files.first_starts.setdefault(writer, record)
        files.next_start.get(writer, []).append(record)
        following = files.next_start[writer] = []
        earlier = self.starts.get(record.number)
        self.starts[record.number] = Start(record, files.element, files.number, writer, earlier, following)

    def _note_span(self, files: _AttemptFiles, writer: int, summary: Record) -> None:
        tasks = (facts := summary.facts)["tasks"]
        span = Span(summary.path, facts["offset"], len(tasks), files.element, files.number, writer)
        self.spans.add(span, tasks)
        self._summarised.append(tasks)
        files.next_start[writer] = span.following
        files.running.pop(writer, None)
        for task in self.holders.keys() & tasks:
            del self.holders[task], self.starts[task]
            self.values.pop(task, None)
