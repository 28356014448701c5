"""Lets the supervisors of one sweep share this machine, as if a single one ran all of their elements."""

from __future__ import annotations

import errno
import fcntl
import os

from ...picklerunner.format.layout import SweepFolder


class Slots:
    """Each is a lock on one byte of a file. Where the file system has no locks, nothing is held back."""

    def __init__(self, sweep: SweepFolder, count: int, *, are_shared: bool) -> None:
        self._free = set(range(count))
        self._file = os.open(sweep.slots, os.O_CREAT | os.O_RDWR, 0o600) if are_shared else None

    def take(self) -> int | None:
        for slot in sorted(self._free):
            if self._lock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._free.remove(slot)
                return slot
        return None

    def give_back(self, slot: int) -> None:
        self._lock(slot, fcntl.LOCK_UN)
        self._free.add(slot)

    def _lock(self, slot: int, operation: int) -> bool:
        try:
            if self._file is not None:
                fcntl.lockf(self._file, operation, 1, slot)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True
