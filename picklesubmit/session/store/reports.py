"""What one submission's tasks have reported. Only where it lies is kept, until somebody asks for it."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

from ...picklerunner.format import events, reports
from ...picklerunner.format.records import Record
from ...picklerunner.format.reports import STEP, TIME
from ...picklerunner.system.shared_disk import retry_io

EVENTS = (events.REPORT, events.OUTRANKED)


class Series(NamedTuple):
    """The values that were reported under one name, in the order of the reports, and the step of each."""

    steps: Sequence[int]
    values: Sequence[float]


# By name, with STEP and TIME among them. A table would be mostly gaps if each step brought a new name.
Reported = dict[str, Series]


@dataclass(slots=True, eq=False)
class _OfOneStart:
    task: int
    path: Path
    element: int
    attempt: int
    # The runs of reports that are not in ``reported`` yet.
    unread: list[Record] = field(default_factory=list)
    # Callers keep these, so new reports make new lists.
    reported: Reported = field(default_factory=dict)

    def add(self, run: Record) -> None:
        last = self.unread[-1] if self.unread else None
        adjoins = last and last.payload_offset + last.payload_size == run.payload_offset
        if last and adjoins and last.facts_json == run.facts_json:
            self.unread[-1] = last._replace(payload_size=last.payload_size + run.payload_size)
        else:
            self.unread.append(run)

    def read(self, descriptor: int) -> None:
        """The runs' checksums were checked when they were found."""
        runs = [os.pread(descriptor, run.payload_size, run.payload_offset) for run in self.unread]
        if sum(map(len, runs)) < sum(run.payload_size for run in self.unread):
            return  # The file is being fetched anew over SSH.
        self.reported, self.unread = _joined(chain(self.reported.items(), *map(_series_in, runs))), []


class Reports:
    """The tracker adds to it, and any thread may read it. So it can be ahead of a snapshot that holds it."""

    def __init__(self) -> None:
        # The tasks that the rule of ``prune=`` has stopped.
        self.outranked: set[int] = set()
        # It grows with every record, which tells a display that there is something new to draw.
        self.version = 0
        self._by_task: dict[int, list[_OfOneStart]] = {}
        # By file: the start that its next report belongs to.
        self._latest: dict[Path, _OfOneStart] = {}
        self._lock = threading.Lock()

    def tasks(self) -> list[int]:
        return list(self._by_task)

    def add(self, record: Record, element: int, attempt: int) -> None:
        task, path = record.number, record.path
        if record.event == events.OUTRANKED:
            self.outranked.add(task)
        else:
            if (start := self._latest.get(path)) is None or start.task != task:
                start = self._latest[path] = _OfOneStart(task, path, element, attempt)
                self._by_task.setdefault(task, []).append(start)
            with self._lock:
                start.add(record)
        self.version += 1

    def note_start(self, record: Record) -> None:
        self._latest.pop(record.path, None)

    def of(self, tasks: Collection[int]) -> dict[int, list[Reported]]:
        """For each of the tasks that has reported, the reports of each of its starts, oldest first."""
        chosen = {task: list(self._by_task[task]) for task in tasks if task in self._by_task}
        with self._lock:
            _read_new(chain.from_iterable(chosen.values()))
        found = {
            task: [start.reported for start in sorted((s for s in starts if s.reported), key=_order)]
            for task, starts in chosen.items()
        }
        return {task: starts for task, starts in found.items() if starts}


def _order(start: _OfOneStart) -> tuple[int, int, float]:
    """Within one attempt of a packed element, only the time tells the order of a task's starts."""
    return start.element, start.attempt, start.reported[TIME].values[0]


def _series_in(run: bytes) -> Iterator[tuple[str, Series]]:
    columns = reports.decode(run)
    for name, values in columns.items():
        if isinstance(values, list):  # Only a column with gaps is one.
            given = [value is not None for value in values]
            yield name, Series(list(compress(columns[STEP], given)), list(compress(values, given)))
        else:
            yield name, Series(columns[STEP], values)


def _joined(pieces: Iterable[tuple[str, Series]]) -> Reported:
    by_name: dict[str, list[Series]] = {}
    for name, series in pieces:
        by_name.setdefault(name, []).append(series)
    return {name: parts[0] if len(parts) == 1 else _end_to_end(parts) for name, parts in by_name.items()}


def _end_to_end(parts: list[Series]) -> Series:
    steps, values = zip(*parts, strict=True)
    return Series(list(chain.from_iterable(steps)), list(chain.from_iterable(values)))


def _read_new(starts: Iterable[_OfOneStart]) -> None:
    """Packed tasks share a file, which is opened once for them all."""
    by_path: dict[Path, list[_OfOneStart]] = {}
    for start in starts:
        if start.unread:
            by_path.setdefault(start.path, []).append(start)

    def read_once(path: Path) -> None:
        with open(path, "rb") as file:
            for start in by_path[path]:
                if start.unread:
                    start.read(file.fileno())

    for path in by_path:
        retry_io(functools.partial(read_once, path), path)
