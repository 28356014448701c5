"""Copes with a shared file system, which has temporary errors and may report an existing file as missing."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

SECONDS_FOR_ERRORS = 60.0
# What is missing may really have been deleted, and nobody should wait long to hear that.
SECONDS_FOR_MISSING = 10.0
SECONDS_FOR_ROOM = 30.0
PAUSE_SECONDS = 0.2

# NFS, Lustre and FUSE give these errors while a server restarts or fails over.
_TEMPORARY = {errno.ESTALE, errno.EIO, errno.ESHUTDOWN}
# The user's own code can cause these too, so they count as temporary only for our own files.
_TEMPORARY_FOR_OUR_FILES = {errno.ENOENT, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# When we last gave up on each file, so that later tasks do not all wait for one that is gone for good.
_given_up_at: dict[object, float] = {}


def is_temporary(error: OSError, within: Path) -> bool:
    """Whether the error may be temporary. ``within`` is the file or folder of ours that was being used."""
    if error.errno in _TEMPORARY_FOR_OUR_FILES:
        return str(error.filename).startswith(str(within))
    return error.errno in _TEMPORARY


def retry_io(action: Callable[[], T], within: Path) -> T:
    """Repeats ``action`` while its error is temporary, up to a time limit."""
    first_failure = None
    while True:
        try:
            return action()
        except OSError as error:
            now = time.monotonic()
            first_failure = first_failure or now
            if (
                not is_temporary(error, within)
                or now < _given_up_at.get(error.filename, -1e9) + SECONDS_FOR_ERRORS
            ):
                raise
            limit = SECONDS_FOR_MISSING if error.errno == errno.ENOENT else SECONDS_FOR_ERRORS
            if now > first_failure + limit:
                _given_up_at[error.filename] = now
                raise
        time.sleep(PAUSE_SECONDS)


def with_room(write: Callable[[], T]) -> T:
    """Repeat ``write`` while the disk or the quota is full, as it often is only for a moment."""
    began = None
    while True:
        try:
            return write()
        except OSError as error:
            now = time.monotonic()
            began = began or now
            if error.errno not in NO_ROOM or now < _given_up_at.get(NO_ROOM, -1e9) + SECONDS_FOR_ERRORS:
                raise
            if now > began + SECONDS_FOR_ROOM:
                _given_up_at[NO_ROOM] = now
                raise
        # A large write fills the disk anew with each try, so the tries grow rarer.
        time.sleep(max(PAUSE_SECONDS, (now - began) / 4))


def retry_write(write: Callable[[], T], within: Path) -> T:
    """Repeats ``write`` both through temporary errors and while the disk is full."""
    return retry_io(lambda: with_room(write), within)


def exists(path: Path) -> bool:
    """Unlike ``Path.exists``, this raises on a temporary error instead of returning False."""
    try:
        os.stat(path)
    except OSError as error:
        if error.errno != errno.ENOENT and is_temporary(error, path):
            raise
        return False
    return True


def surely_exists(path: Path) -> bool:
    return retry_io(lambda: exists(path), path)


def is_there(path: Path) -> bool:
    """Like ``exists``, but it also lists the folder, because NFS caches that a name was missing."""
    if exists(path):
        return True
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return path != path.parent and is_there(path.parent) and path.name in os.listdir(path.parent)
    return False


def log(text: str) -> None:
    """Writes to the error log, even if the task has replaced ``sys.stderr``. A full disk is ignored."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def flush_logs() -> None:
    """Closes a copy of each log's descriptor, because NFS holds back writes until a close."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            os.close(os.dup(descriptor))
