"""A record that sums up a span of plain successes, so that a client need not read each of them."""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path

from ..format import events, records

# Only the tasks of an input file with at least this many tasks are summed up.
LARGE_INPUT_FILE = 1000
MOST_BYTES = 1 << 17

_TASKS_FOR_A_SPAN = 256
# A client must read these facts and records, so a span that contains any of them gets no summary.
_MUST_BE_READ = (
    b'"imported":',
    b'"children":',
    *(f" {event} ".encode() for event in (events.REPORT, events.FINISHING, events.CHOICE)),
)


class Summariser:
    """Sums up one task process's outcomes. A span holds only a ``start`` and a ``done`` for each task."""

    def __init__(self, outcomes: Path) -> None:
        self._outcomes = outcomes
        self._tasks: list[int] = []
        self._offset = 0

    def add(self, task: int, offset: int) -> None:
        """Adds a task that succeeded at its first start. ``offset`` is that of its ``start`` record."""
        if not self._tasks:
            self._offset = offset
        self._tasks.append(task)
        if len(self._tasks) == _TASKS_FOR_A_SPAN or offset - self._offset > MOST_BYTES // 2:
            with contextlib.suppress(OSError):  # A client reads the tasks one by one instead.
                self._write()
            self.drop()

    def drop(self) -> None:
        """Begins a new span. Call it when anything but a plain success is recorded."""
        self._tasks = []

    def _write(self) -> None:
        with open(self._outcomes, "rb") as file:
            span = os.pread(file.fileno(), MOST_BYTES + 1, self._offset)
        if len(span) <= MOST_BYTES and not any(text in span for text in _MUST_BE_READ):
            facts = {"offset": self._offset, "checksum": zlib.crc32(span), "tasks": self._tasks}
            records.append(self._outcomes, records.encode(events.SUMMARY, 0, (), **facts))
