"""What the nodes have written for one submission, read as it grows."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field

from ..picklerunner.layout import SubmissionFolder, parse_attempt_file
from ..picklerunner.protocol import Ending, Marker
from ..picklerunner.records import Record, RecordReader

# An exit line that says "requeue" or "retry" may yet be followed by another.
_LAST_WORDS = {Ending.DONE, Ending.FAILED, Ending.STOPPED, Ending.OUT_OF_REQUEUES, Ending.REQUEUE_REFUSED}


@dataclass(slots=True, eq=False)
class Attempt:
    element: int
    number: int
    marker: Marker | None = None
    marker_time: float = 0.0
    readers: dict[int, RecordReader] = field(default_factory=dict)
    # By task, then by rank.
    values: dict[int, dict[int, Record]] = field(default_factory=dict)
    errors: dict[int, dict[int, Record]] = field(default_factory=dict)

    @property
    def bytes_seen(self) -> int:
        return sum(reader.size for reader in self.readers.values())

    @property
    def caught_up(self) -> bool:
        """Whether all that the node saw written has become visible here."""
        return self.marker is not None and self.bytes_seen >= self.marker.written

    def damaged_files(self) -> list[RecordReader]:
        # A record that is cut short is only natural in a process that was killed.
        whole = self.marker is not None and self.marker.ending is Ending.DONE
        return [reader for reader in self.readers.values() if reader.corrupt or (whole and reader.cut_short)]


class Ledger:
    def __init__(self, folder: SubmissionFolder, ranks: int) -> None:
        self._folder = folder
        self._ranks = ranks
        self._attempts: dict[int, dict[int, Attempt]] = {}
        self._names: set[str] = set()
        self._growing: set[Attempt] = set()

    def attempts(self, element: int) -> int:
        return max(self._attempts.get(element, ()), default=-1) + 1

    def latest(self, element: int) -> Attempt | None:
        """The last attempt that a launcher has vouched for."""
        marked = (attempt for attempt in self._attempts.get(element, {}).values() if attempt.marker)
        return max(marked, key=lambda attempt: attempt.number, default=None)

    def values(self, element: int, task: int) -> list[Record] | None:
        """One for each rank, out of the last attempt in which every rank stored one."""
        for _, attempt in sorted(self._attempts.get(element, {}).items(), reverse=True):
            by_rank = attempt.values.get(task, {})
            if len(by_rank) == self._ranks:
                return [by_rank[rank] for rank in range(self._ranks)]
        return None

    def reject(self, element: int, task: int, record: Record) -> None:
        """Disown a value that turned out to be damaged when it was loaded."""
        for attempt in self._attempts[element].values():
            for rank, reader in attempt.readers.items():
                if reader.path == record.path:
                    attempt.values[task].pop(rank, None)
                    reader.corrupt = True
                    self._growing.discard(attempt)

    def read_new(self) -> set[int]:
        """Returns the elements that have news. Files that are complete are not opened again."""
        names = set(os.listdir(self._folder.attempts))  # Listing also refreshes NFS's view of the folder.
        for name in names - self._names:
            self._add(name)
        self._names |= names
        return {attempt.element for attempt in list(self._growing) if self._follow(attempt)}

    def _add(self, name: str) -> None:
        if parsed := parse_attempt_file(name):
            element, number, rank = parsed
            attempt = self._attempts.setdefault(element, {}).setdefault(number, Attempt(element, number))
            if rank is not None:
                attempt.readers[rank] = RecordReader(self._folder.attempts / name)
            self._growing.add(attempt)

    def _follow(self, attempt: Attempt) -> bool:
        before = (attempt.marker, attempt.bytes_seen)
        # The marker first: outcomes are written before it, so they are then at least as new.
        path = self._folder.marker(attempt.element, attempt.number)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            marker = Marker.parse(file.read().decode(errors="replace"))
            if marker != attempt.marker:
                attempt.marker = marker
                attempt.marker_time = min(time.time(), os.fstat(file.fileno()).st_mtime)
        news = False
        for rank, reader in attempt.readers.items():
            for record in reader.read_new():
                news = True
                if (event := record.header["event"]) in ("done", "error"):
                    outcomes = attempt.values if event == "done" else attempt.errors
                    outcomes.setdefault(record.header["task"], {})[rank] = record
        if attempt.marker and attempt.caught_up and not attempt.damaged_files():
            superseded = attempt.number + 1 < self.attempts(attempt.element)
            if attempt.marker.ending in _LAST_WORDS or (attempt.marker.ending and superseded):
                self._growing.discard(attempt)
        return news or before != (attempt.marker, attempt.bytes_seen)
