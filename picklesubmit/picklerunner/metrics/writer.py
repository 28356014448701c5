"""Appending reports to a file of outcomes, without opening the file for each."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from pathlib import Path

from ..format import records
from ..system.shared_disk import log

_SECONDS_BETWEEN_CLOSES = 1.0


class ReportWriter:
    """Each record goes to the system at once, so a crash of the process loses none.

    NFS shows a write to other hosts only once the file is closed, and a close is slow. So the file is closed
    at once if reports are rare, and by a timer if they come fast.
    """

    def __init__(self, outcomes: Path, lock: threading.RLock) -> None:
        """Callers must hold ``lock``. The timer takes it too."""
        self._outcomes = outcomes
        self._lock = lock
        self._descriptor: int | None = None
        self._timer: threading.Timer | None = None
        self._closed_at = -_SECONDS_BETWEEN_CLOSES
        self._unwritten = bytearray()
        # The records written since the last close. NFS may still refuse them at the next, for a full disk.
        self._unconfirmed = bytearray()
        self._has_complained = False

    def add(self, record: bytes) -> None:
        """A full or absent disk must not end the training, so the record is then kept for the next try."""
        self._unwritten += record
        try:
            self._write()
        except OSError as error:
            self._complain(error)
            self._close_file()
        else:
            if self._timer is None:
                self._close_soon()

    def close(self) -> None:
        self._close_file()
        if self._unwritten:
            with contextlib.suppress(OSError):  # Storing the outcome comes next, and explains its failure.
                records.append(self._outcomes, [bytes(self._unwritten)])

    def _write(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._outcomes, os.O_WRONLY | os.O_APPEND)
        count = os.write(self._descriptor, self._unwritten)
        if count < len(self._unwritten):  # Half a record would hide those after it.
            os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - count)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._unconfirmed += self._unwritten
        self._unwritten.clear()

    def _close_soon(self) -> None:
        delay = self._closed_at + _SECONDS_BETWEEN_CLOSES - time.monotonic()
        if delay > 0:
            with contextlib.suppress(RuntimeError):  # The task may have used up the thread limit.
                self._timer = threading.Timer(delay, self._close_file)
                self._timer.daemon = True
                self._timer.start()
                return
        self._close_file()

    def _close_file(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            descriptor, self._descriptor, self._timer = self._descriptor, None, None
            try:
                if descriptor is not None:
                    os.close(descriptor)
            except OSError as error:
                self._complain(error)
                self._unwritten[:0] = self._unconfirmed  # A report that is stored twice counts once.
            self._unconfirmed.clear()
            self._closed_at = time.monotonic()

    def _complain(self, error: OSError) -> None:
        if not self._has_complained:
            self._has_complained = True
            log(f"picklesubmit: cannot store reports for now, and the task goes on: {error}")
