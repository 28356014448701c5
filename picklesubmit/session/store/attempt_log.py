"""What the nodes have written for one submission, read as it grows."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ...picklerunner.layout import parse_attempt_file
from ...picklerunner.protocol import RUNS_AGAIN, Ending, Marker
from ...picklerunner.records import Record, RecordReader
from ..settings import settings
from .descriptions import Submission


@dataclass(slots=True, eq=False)
class Attempt:
    """One start of an element."""

    element: int
    number: int
    marker: Marker | None = None
    marker_time: float = 0.0
    # These are by rank, or in a packed element by lane.
    readers: dict[int, RecordReader] = field(default_factory=dict)
    starts: dict[int, list[Record]] = field(default_factory=dict)
    in_hand: dict[int, int] = field(default_factory=dict)
    # Only for a lone task.
    values: dict[int, Record] = field(default_factory=dict)
    errors: dict[int, Record] = field(default_factory=dict)

    @property
    def bytes_seen(self) -> int:
        return sum(reader.size for reader in self.readers.values())

    @property
    def caught_up(self) -> bool:
        """Whether all that the node saw written has become visible here."""
        return self.marker is not None and self.bytes_seen >= self.marker.written

    @property
    def has_gap(self) -> bool:
        return any(reader.at_gap for reader in self.readers.values())

    def damaged_files(self) -> list[RecordReader]:
        # A record that is cut short is only natural in a process that was killed.
        whole = self.marker is not None and self.marker.ending is Ending.DONE
        return [reader for reader in self.readers.values() if reader.corrupt or (whole and reader.cut_short)]


class Start(NamedTuple):
    """One start of a task, linked to the one before it."""

    attempt: Attempt
    lane: int
    # In the attempt's starts for that lane.
    place: int
    earlier: Start | None

    @property
    def record(self) -> Record:
        return self.attempt.starts[self.lane][self.place]


def may_be_arriving(record: Record) -> bool:
    """For a large value that has failed its checksum."""
    try:
        return time.time() - record.path.stat().st_mtime < settings.grace and record.has_gap()
    except OSError:
        return False


class AttemptLog:
    def __init__(self, submission: Submission) -> None:
        # By task. A value is here once every rank has stored its own.
        self.values: dict[int, tuple[Record, ...]] = {}
        self.starts: dict[int, Start] = {}
        # Only for packed tasks: the latest error, the runner's last word on a failure, and damaged values.
        self.errors: dict[int, Record] = {}
        self.failures: dict[int, Record] = {}
        self.rejected: dict[int, Record] = {}
        self._submission = submission
        self._attempts: dict[int, dict[int, Attempt]] = {}
        self._names: set[str] = set()
        self._growing: set[Attempt] = set()

    def attempts(self, element: int) -> list[Attempt]:
        return [attempt for _, attempt in sorted(self._attempts.get(element, {}).items())]

    def attempt_count(self, element: int) -> int:
        return max(self._attempts.get(element, ()), default=-1) + 1

    def latest(self, element: int) -> Attempt | None:
        """The last attempt that a launcher has vouched for."""
        return next((attempt for attempt in reversed(self.attempts(element)) if attempt.marker), None)

    def starts_of(self, task: int) -> list[Start]:
        starts, start = [], self.starts.get(task)
        while start:
            starts.append(start)
            start = start.earlier
        return starts[::-1]

    def reject(self, task: int, record: Record) -> None:
        """Disown a value that turned out to be damaged when it was loaded."""
        self.values.pop(task, None)
        self.rejected[task] = record

    def read_new(self) -> dict[int, set[int]]:
        """Returns the elements that have news, each with the tasks that it touches.

        Files that are complete are not opened again.
        """
        attempts = self._submission.folder.attempts
        names = set(os.listdir(attempts))  # Listing also refreshes NFS's view of the folder.
        for name in names - self._names:
            self._add(name)
        self._names |= names
        news: dict[int, set[int]] = {}
        for attempt in sorted(self._growing, key=lambda attempt: attempt.number):
            if (tasks := self._follow(attempt)) is not None:
                news.setdefault(attempt.element, set()).update(tasks)
        return news

    def _add(self, name: str) -> None:
        parsed = parse_attempt_file(name)
        if parsed and parsed[0] in self._submission.tasks_by_element:
            element, number, rank = parsed
            attempt = self._attempts.setdefault(element, {}).setdefault(number, Attempt(element, number))
            if rank is not None:
                attempt.readers[rank] = RecordReader(self._submission.folder.attempts / name)
                attempt.starts[rank] = []
            self._growing.add(attempt)

    def _follow(self, attempt: Attempt) -> set[int] | None:
        before = (attempt.marker, attempt.bytes_seen)
        # The marker first: outcomes are written before it, so they are then at least as new.
        path = self._submission.folder.marker(attempt.element, attempt.number)
        marker = Marker.read(path)
        if marker and marker != attempt.marker:
            attempt.marker, attempt.marker_time = marker, min(time.time(), path.stat().st_mtime)
        tasks: set[int] = set()
        take_in = self._take_in_packed if self._submission.packed else self._take_in_lone
        for rank, reader in attempt.readers.items():
            tasks.update(record.number for record in reader.read_new() if take_in(attempt, rank, record))
            may_mend = reader.at_gap and time.time() - attempt.marker_time <= settings.grace
            if reader.corrupt and marker and marker.ending and not may_mend:
                beyond = reader.read_new(past_damage=True)
                tasks.update(record.number for record in beyond if take_in(attempt, rank, record))
        if (
            marker
            and marker.ending
            and attempt.caught_up
            and not (attempt.has_gap or attempt.damaged_files())
        ):
            # A line that announces another attempt may yet be followed by one that takes it back.
            superseded = attempt.number + 1 < self.attempt_count(attempt.element)
            if marker.ending not in RUNS_AGAIN or superseded:
                self._growing.discard(attempt)
        return tasks if tasks or before != (attempt.marker, attempt.bytes_seen) else None

    def _take_in_lone(self, attempt: Attempt, rank: int, record: Record) -> bool:
        if record.event == "start" and rank == 0:
            self._note_start(attempt, rank, record)
        elif record.event == "error":
            attempt.errors[rank] = record
        elif record.event == "done":
            attempt.values[rank] = record
            if len(attempt.values) == self._submission.ranks:
                self.values[record.number] = tuple(value for _, value in sorted(attempt.values.items()))
        else:
            return False
        return True

    def _take_in_packed(self, attempt: Attempt, lane: int, record: Record) -> bool:
        event, task = record.event, record.number
        if event == "start":
            self._note_start(attempt, lane, record)
            attempt.in_hand[lane] = task
            if task in self.failures and self.failures[task].facts["attempt"] < attempt.number:
                del self.failures[task]
        elif event == "error":
            if task not in self.errors or self.errors[task].facts["time"] < record.facts["time"]:
                self.errors[task] = record
        elif event in ("done", "failed", "setback", "paused"):
            attempt.in_hand.pop(lane, None)
            if event == "done":
                self.values[task] = (record,)
            elif event == "failed":
                self.failures[task] = record
        else:
            return False
        return True

    def _note_start(self, attempt: Attempt, lane: int, record: Record) -> None:
        starts = attempt.starts[lane]
        self.starts[record.number] = Start(attempt, lane, len(starts), self.starts.get(record.number))
        starts.append(record)
