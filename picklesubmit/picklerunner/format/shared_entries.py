"""One entry for each task, which the running tasks share through a folder, with no server and no lock.

A task adds a file with its own entry, reads the files that its process has not read yet, and merges the
small ones. A file never changes, and is deleted only after its entries are in another. So no entry is lost,
and a cache cannot serve old content.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from . import records

_MOST_LISTINGS = 20
# A file is merged once it has at most this many times the entries of all smaller ones. So there are few
# files, and an entry is rewritten only a few times.
_MERGE_RATIO = 4


class Entry(Protocol):
    """A named tuple, whose fields are stored as JSON."""

    @property
    def task(self) -> int: ...

    @property
    def precedence(self) -> tuple[float, ...]:
        """Of one task's entries, that with the highest precedence counts."""


E = TypeVar("E", bound=Entry)


class SharedEntries(Generic[E]):
    """What this process has read of the files in ``folder`` whose names begin with ``prefix``."""

    def __init__(
        self,
        folder: Path,
        prefix: str,
        event: str,
        from_fields: Callable[[list[Any]], E],
        on_change: Callable[[E | None, E], None],
    ) -> None:
        """``on_change`` gets a task's old entry, if it had one, and the entry that has replaced it."""
        self.by_task: dict[int, E] = {}
        self._folder, self._prefix, self._event = folder, prefix, event
        self._from_fields, self._on_change = from_fields, on_change
        self._tasks_by_file: dict[str, list[int]] = {}

    def take_in(self, entries: Iterable[E]) -> None:
        """Makes entries known to this process alone."""
        for entry in entries:
            old = self.by_task.get(entry.task)
            if old is None or entry.precedence > old.precedence:
                self.by_task[entry.task] = entry
                self._on_change(old, entry)

    def publish(self, entry: E) -> None:
        """This process knows the entry even if it cannot be written."""
        self.take_in([entry])
        self._folder.mkdir(exist_ok=True)
        self._write([entry])

    def catch_up(self) -> None:
        """Takes in what other processes have published. Raises ``OSError`` if some of it cannot be read."""
        self._read_new_files()
        with contextlib.suppress(OSError):  # The next task merges what is left.
            self._merge_small_files()

    def _read_new_files(self) -> None:
        """A file that is gone since the listing was merged into a new one, so the folder is listed again."""
        for _ in range(_MOST_LISTINGS):
            listed = {name for name in os.listdir(self._folder) if name.startswith(self._prefix)}
            for name in listed - self._tasks_by_file.keys():
                with contextlib.suppress(OSError):
                    self._read(name)
            if listed <= self._tasks_by_file.keys():
                self._tasks_by_file = {name: self._tasks_by_file[name] for name in listed}
                return
        raise OSError(f"cannot read every file in {self._folder}")

    def _read(self, name: str) -> None:
        # A file appears whole, so one that has no record is damaged for good, and is dropped.
        stored = records.RecordReader(self._folder / name).read_existing()
        entries = [self._from_fields(fields) for record in stored for fields in record.facts["entries"]]
        self._tasks_by_file[name] = [entry.task for entry in entries]
        self.take_in(entries)

    def _merge_small_files(self) -> None:
        sizes = {name: len(tasks) for name, tasks in self._tasks_by_file.items()}
        names = sorted(sizes, key=sizes.__getitem__)
        while len(names) > 1 and sizes[names[-1]] > _MERGE_RATIO * sum(sizes[name] for name in names[:-1]):
            names.pop()
        if len(names) > 1:
            tasks = {task for name in names for task in self._tasks_by_file[name]}
            self._write([self.by_task[task] for task in tasks])
            for name in names:
                (self._folder / name).unlink(missing_ok=True)

    def _write(self, entries: list[E]) -> None:
        name = f"{self._prefix}{os.urandom(8).hex()}.rec"
        records.publish(self._folder / name, records.encode(self._event, entries=entries))
        self._tasks_by_file[name] = [entry.task for entry in entries]
