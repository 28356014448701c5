"""Spans of plain successes in a large submission. A client keeps only where each of them is."""

from __future__ import annotations

import functools
import os
import re
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ...picklerunner.format import events
from ...picklerunner.format.records import DamagedRecord, Record, RecordReader
from ...picklerunner.packed import summaries
from ...picklerunner.system.shared_disk import retry_io
from .descriptions import Submission

_SUMMARY = re.compile(rb' summary 0 0 0 \{"offset":(\d+),"checksum":(\d+),')
_CHECKSUM_DIGITS = 8
# A summary is looked for this far ahead; and if there is none, again after so many bytes.
_WINDOW, _STRIDE = 96 << 10, 24 << 10


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    path: Path
    offset: int
    task_count: int
    element: int
    attempt: int
    writer: int
    # This gets the next start in that task process, once there is one.
    following: list[Record] = field(default_factory=list)


class SpanReader(RecordReader):
    """Of a span whose checksum is right, it gives only the first record and the summary."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._search_from = 0
        # Where the next span begins and ends, and its summary.
        self._next: tuple[int, int, Record] | None = None

    def _read_one(self, file: BinaryIO) -> Record | None:
        if self._next and self.offset > self._next[1]:  # It lay inside a task's value.
            self._next = None
        if self._next is None and self.offset >= self._search_from:
            self._next = self._find(file)
            file.seek(self.offset)
        if self._next and self.offset > self._next[0]:
            summary, self._next = self._next[2], None
            self.offset = file.seek(summary.payload_offset)
            return summary
        record = super()._read_one(file)
        # A summary that is met in this way has a damaged span, or one that was read record by record.
        return record._replace(event="") if record and record.event == events.SUMMARY else record

    def _find(self, file: BinaryIO) -> tuple[int, int, Record] | None:
        window = os.pread(file.fileno(), _WINDOW, self.offset)
        if not (match := _SUMMARY.search(window)):
            self._search_from = self.offset + (_STRIDE if len(window) == _WINDOW else len(window))
            return None
        start, end = int(match[1]), self.offset + match.start() - _CHECKSUM_DIGITS
        self._search_from = end + 1
        if not 0 < end - start <= summaries.MOST_BYTES:
            return None
        if zlib.crc32(os.pread(file.fileno(), end - start, start)) != int(match[2]):
            return None
        reader = RecordReader(self.path, file.seek(end))
        reader.size = self.size
        summary = reader._read_one(file)
        return (start, end, summary) if summary else None


class Spans:
    """Spans are only added, so a snapshot shares this object and keeps just their count."""

    def __init__(self, submission: Submission) -> None:
        self.all: list[Span] = []
        self.task_count = 0
        self._tasks_by_element = submission.tasks_by_element.values()
        self._lowest = 0
        # For each task from the lowest on, the number of its span, counted from 1.
        self._numbers: Sequence[int] = ()
        # Tasks are mostly asked for in their order, in which every task process has one span at a time.
        writers = len(self._tasks_by_element) * submission.options.get("tasks_at_once", 1)
        self._records = functools.lru_cache(2 * writers + 8)(_read)

    def add(self, span: Span, tasks: list[int]) -> None:
        if not isinstance(numbers := self._numbers, array):
            self._lowest = min(map(min, self._tasks_by_element))
            self._numbers = numbers = array("I", [0]) * (
                max(map(max, self._tasks_by_element)) + 1 - self._lowest
            )
        number, lowest = len(self.all) + 1, self._lowest
        for task in tasks:
            numbers[task - lowest] = number
        self.all.append(span)
        self.task_count += len(tasks)

    def of(self, task: int, count: int) -> Span | None:
        """The task's span, if it is among the first ``count``."""
        place = task - self._lowest
        number = self._numbers[place] if 0 <= place < len(self._numbers) else 0
        return self.all[number - 1] if 0 < number <= count else None

    def records(self, span: Span, task: int) -> tuple[Record, Record, list[Record]]:
        """The task's start and value, and the start that follows them. Raises ``DamagedRecord``."""
        stored, places = self._records(span)
        if (place := places.get(task)) is None:
            raise DamagedRecord(f"{span.path} is cut short or altered")
        return stored[place], stored[place + 1], stored[place + 2 : place + 3] or span.following


def _read(span: Span) -> tuple[list[Record], dict[int, int]]:
    reader = RecordReader(span.path, span.offset)
    stored = retry_io(lambda: reader.read_existing(2 * span.task_count), span.path)
    return stored, {stored[place].number: place for place in range(0, len(stored) - 1, 2)}
