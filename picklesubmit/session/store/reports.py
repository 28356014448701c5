"""What one submission's tasks have reported. Only where it lies is kept, until somebody asks for it."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from ...picklerunner import events, metrics
from ...picklerunner.records import Record
from ...picklerunner.shared_disk import patiently

# By name: a number for each report, or None where a report lacks it. Steps and times are among them.
Columns = dict[str, list[Any]]
EVENTS = (events.REPORT, events.PRUNED, events.USED_INDEX)


@dataclass(slots=True, eq=False)
class _Stretch:
    """The bytes in which one start of a task has reported."""

    task: int
    path: Path
    element: int
    attempt: int
    read_up_to: int
    end: int
    # Callers keep these, so new reports make new lists.
    columns: Columns = field(default_factory=dict)

    def take_in(self, lines: bytes) -> None:
        lines = lines[: lines.rfind(b"\n") + 1]
        self.read_up_to += len(lines)
        reports, old = metrics.decode(lines), self.columns
        count = len(old.get(metrics.STEP, ()))
        self.columns = {
            name: (old.get(name) or [None] * count) + [report.get(name) for report in reports]
            for name in dict.fromkeys(chain(old, *reports))
        }


class Reports:
    """The tracker adds to it, and any thread may read it. So it can be ahead of a snapshot that holds it."""

    def __init__(self) -> None:
        # The tasks that have found that they must stop, by the rule of ``prune=``.
        self.pruned: set[int] = set()
        self.has_used_index = False
        # It grows with every record, which tells a display that there is something new to draw.
        self.version = 0
        self._by_task: dict[int, list[_Stretch]] = {}
        # By file: the stretch that its next report belongs to, unless a start comes first.
        self._open: dict[Path, _Stretch] = {}
        self._lock = threading.Lock()

    def tasks(self) -> list[int]:
        return list(self._by_task)

    def add(self, record: Record, element: int, attempt: int) -> None:
        self.version += 1
        if record.event == events.PRUNED:
            self.pruned.add(record.number)
        elif record.event == events.USED_INDEX:
            self.has_used_index = True
        else:
            task, path, start = record.number, record.path, record.payload_offset
            if path not in self._open or self._open[path].task != task:
                self._open[path] = _Stretch(task, path, element, attempt, start, start)
                self._by_task.setdefault(task, []).append(self._open[path])
            self._open[path].end = start + record.payload_size

    def note_start(self, record: Record) -> None:
        self._open.pop(record.path, None)

    def of(self, tasks: Collection[int]) -> dict[int, list[Columns]]:
        """For each of the tasks that has reported, the reports of each of its starts, oldest first."""
        chosen = {task: list(self._by_task[task]) for task in tasks if task in self._by_task}
        with self._lock:
            _read_new(chain.from_iterable(chosen.values()))
        found = {
            task: [each.columns for each in sorted((s for s in stretches if s.columns), key=_order)]
            for task, stretches in chosen.items()
        }
        return {task: starts for task, starts in found.items() if starts}


def _order(stretch: _Stretch) -> tuple[int, int, int]:
    """Within one attempt of a packed element, only the time tells the order of a task's starts."""
    return stretch.element, stretch.attempt, stretch.columns[metrics.TIME][0]


def _read_new(stretches: Iterable[_Stretch]) -> None:
    by_path: dict[Path, list[_Stretch]] = {}
    for stretch in stretches:
        if stretch.read_up_to < stretch.end:
            by_path.setdefault(stretch.path, []).append(stretch)

    def read_once(path: Path) -> None:
        with open(path, "rb") as file:
            for each in by_path[path]:
                each.take_in(os.pread(file.fileno(), each.end - each.read_up_to, each.read_up_to))

    for path in by_path:
        patiently(functools.partial(read_once, path), path)
