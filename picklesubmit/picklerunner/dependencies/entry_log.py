"""Appending entries to a file in ``used/``. Each is written at once, so a killed attempt loses none."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from ..format import records
from ..system.shared_disk import retry_write
from . import entries
from .entries import Entry

_to_json = json.JSONEncoder(separators=(",", ":")).encode
_OF_OUTPUTS = (entries.SAVED, entries.WROTE, entries.WROTE_FOLDER, entries.ALTERED)


class EntryLog:
    """Any thread may call it, and so may a forked child: each entry is appended in one write."""

    def __init__(self, path: Path) -> None:
        # The fields of the same names in ``Entry``. The start is -1 in a process that the task has spawned.
        self.task, self.start = 0, -1
        self._path = path
        self._unwritten: list[bytes] = []
        self._has_unsaved = False

    def add(self, kind: str, name: str, value: object = None, site: int | None = None) -> None:
        self._has_unsaved |= kind not in _OF_OUTPUTS
        entry = Entry(self.task, self.start, site, kind, name, value)
        self._unwritten.append(_to_json(entry).encode() + b"\n")
        with contextlib.suppress(OSError):  # A disk that is full for a moment must not end the task.
            self._write()

    def note_saving(self) -> None:
        if self._has_unsaved:
            self._has_unsaved = False
            self.add(entries.SAVED, "")

    def flush(self) -> None:
        """Raises ``OSError`` if an entry cannot be written, as a resume would trust the result blindly."""
        if self._unwritten:
            retry_write(self._write, self._path)

    def server_time(self) -> int:
        """The file server's present time, by which files get their times. It may differ from the node's."""
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch()
            return self._path.stat().st_mtime_ns
        except OSError:
            return 0  # Every file then counts as newer.

    def _write(self) -> None:
        lines, self._unwritten = self._unwritten, []
        try:
            try:
                records.append(self._path, lines, retry=False)
            except FileNotFoundError:  # Most short tasks use nothing, so the folder is made only now.
                self._path.parent.mkdir(exist_ok=True)
                records.append(self._path, lines, retry=False)
        except OSError:
            self._unwritten[:0] = lines
            raise
