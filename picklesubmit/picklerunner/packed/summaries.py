"""A record that sums up a span of plain successes, so that a client need not read each of them."""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path

from ..format import events, records

# Only the tasks of a hand that is this large are summed up.
LARGE_INPUT_FILE = 1000
MOST_BYTES = 1 << 17

_TASKS_FOR_A_SPAN = 256
# A client must read these facts and records, so it cannot pass over a span that has one.
_MUST_BE_READ = (
    b'"imported":',
    b'"children":',
    *(f" {event} ".encode() for event in (events.REPORT, events.FINISHING)),
)


class Summariser:
    """One lane's. A span holds a ``start`` and a ``done`` for each of its tasks, and nothing else."""

    def __init__(self, outcomes: Path) -> None:
        self._outcomes = outcomes
        self._tasks: list[int] = []
        self._offset = 0

    def add(self, task: int, offset: int) -> None:
        """For a task that has succeeded at its first start, which is recorded at ``offset``."""
        if not self._tasks:
            self._offset = offset
        self._tasks.append(task)
        if len(self._tasks) == _TASKS_FOR_A_SPAN or offset - self._offset > MOST_BYTES // 2:
            with contextlib.suppress(OSError):  # A client reads the tasks one by one instead.
                self._write()
            self.drop()

    def drop(self) -> None:
        """Begin a new span, since something else than a plain success is recorded."""
        self._tasks = []

    def _write(self) -> None:
        with open(self._outcomes, "rb") as file:
            span = os.pread(file.fileno(), MOST_BYTES + 1, self._offset)
        if len(span) <= MOST_BYTES and not any(text in span for text in _MUST_BE_READ):
            facts = {"offset": self._offset, "checksum": zlib.crc32(span), "tasks": self._tasks}
            records.append(self._outcomes, records.encode(events.SUMMARY, 0, (), **facts))
