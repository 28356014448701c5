"""What a task has printed. A lone task has its logs to itself; a packed one has slices of them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from ...picklerunner.system.shared_disk import exists, is_there, retry_io

Stream = Literal["stdout", "stderr"]

_BLOCK = 1 << 20


class LogSlice(NamedTuple):
    path: Path
    start: int = 0
    end: int | None = None

    def closed(self) -> LogSlice:
        """An open end becomes the log's present end."""

        def size() -> int:
            if not self._has_log():
                return 0
            with self.path.open("rb") as file:  # Opening makes NFS fetch the true size.
                return os.fstat(file.fileno()).st_size

        return self if self.end is not None else self._replace(end=retry_io(size, self.path))

    def read(self, most: int | None = None) -> bytes:
        """With ``most``, only that many bytes from the end."""
        end = self.closed().end or 0
        start = self.start if most is None else max(self.start, end - most)

        def read_once() -> bytes:
            if not self._has_log():
                return b""
            with self.path.open("rb") as file:
                file.seek(start)
                return file.read(end - start)

        return retry_io(read_once, self.path) if start < end else b""

    def _has_log(self) -> bool:
        """A log with a name of the user's is a link, and either end may have been looked for too early."""
        return exists(self.path) or (is_there(self.path) and is_there(self.path.resolve()))


class Cursor:
    """How far the log slices of one stream of one task have been read."""

    def __init__(self) -> None:
        self._reached: dict[tuple[Path, int], int] = {}

    def new_blocks(self, closed: list[LogSlice]) -> Iterator[bytes]:
        for path, start, end in closed:
            assert end is not None
            reached = self._reached.get((path, start), start)
            if reached > end and 0 < (LogSlice(path).closed().end or 0) < reached:  # It was begun anew.
                reached = start
            while block := LogSlice(path, reached, min(end, reached + _BLOCK)).read():
                reached = self._reached[path, start] = reached + len(block)
                yield block
