"""Reading a sweep's folder through the passing errors of a shared file system."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...errors import FolderUnreadable, PickleSubmitError, warn
from ...picklerunner.system import shared_disk
from ..settings import settings

# Failures that lie further apart than this belong to different outages.
_SECONDS_BETWEEN_OUTAGES = 5.0
# A sweep waits no longer than this for another sweep whose file system is away.
SECONDS_FOR_AWAITED_FOLDER = 3600.0


def is_gone_for_good(paths: Sequence[str], error: Exception) -> bool:
    """Whether ``error`` shows that the sweep at any of the paths is deleted or damaged, and not just away."""
    if any(map(os.path.isdir, paths)):
        return not isinstance(error, FolderUnreadable) and not isinstance(error.__cause__ or error, OSError)
    for path in paths:
        with contextlib.suppress(OSError):  # If the folder above is missing too, it may be on a lost mount.
            return os.path.basename(path) not in os.listdir(os.path.dirname(path))
    return False


class Outages:
    def __init__(self, sweep: Path) -> None:
        # While this holds, a folder that is missing is not waited for.
        self.is_deleted = False
        self._sweep = sweep
        self._first_failure = self._last_failure = -float("inf")
        self._has_warned = False

    def outlast(self, read: Callable[[], None], *, may_skip: bool = False) -> None:
        """Repeat ``read`` until it works. A caller that will come again anyway ``may_skip`` it instead.

        Raises:
            PickleSubmitError: The trouble has lasted too long.
        """
        while True:
            began = time.monotonic()
            try:
                read()
            except OSError as error:
                if not shared_disk.is_temporary(error, self._sweep):
                    raise
                if began > self._last_failure + _SECONDS_BETWEEN_OUTAGES:
                    self._first_failure, self._has_warned = began, False
                self._last_failure = time.monotonic()
                self._complain_if_too_long(error, may_skip)
                if may_skip:
                    return
                time.sleep(shared_disk.PAUSE_SECONDS)
            else:
                self.is_deleted, self._last_failure = False, -float("inf")
                return

    def _complain_if_too_long(self, error: OSError, may_skip: bool) -> None:
        seconds = self._last_failure - self._first_failure
        is_missing = isinstance(error, FileNotFoundError)
        looks_deleted = is_missing and os.path.isdir(self._sweep.parent) and not os.path.isdir(self._sweep)
        patience = max(shared_disk.SECONDS_FOR_MISSING, 0.0 if looks_deleted else settings.grace)
        if is_missing and (self.is_deleted or seconds > patience):
            self.is_deleted = True
            raise PickleSubmitError(
                f"The sweep has been deleted or moved: {error.filename} is gone."
            ) from None
        if seconds > patience:
            trouble = f"{self._sweep} has not been readable for {patience:g} s: {error}\nThe tasks go on."
            if not may_skip:
                raise FolderUnreadable(f"{trouble} Ask again once the file system is back.") from None
            if not self._has_warned:
                self._has_warned = True
                warn(f"{trouble} So does this wait.")
