"""When a packed element must end its tasks, in order to be requeued before its time limit."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from ..format.protocol import DEADLINE_VARIABLE

# After a suspension the launcher wakes together with us, and needs a moment to ask for the new limit.
_SECONDS_FOR_EXTENSION = 1.0


class Deadline:
    """The launcher gives the deadline in a variable, and a later one in a file if the limit is extended."""

    def __init__(self, extension: Path) -> None:
        self._extension = extension
        self._time = float(os.environ.get(DEADLINE_VARIABLE) or "inf")
        self._near_since: float | None = None
        self._has_passed = False

    def seconds_left(self) -> float:
        return self._time - time.time()

    def has_passed(self) -> bool:
        now = time.time()
        if not self._has_passed and now >= self._time - _SECONDS_FOR_EXTENSION:
            with contextlib.suppress(OSError, ValueError):
                self._time = max(self._time, float(self._extension.read_bytes()))
            if now < self._time - _SECONDS_FOR_EXTENSION:
                self._near_since = None
            else:
                self._near_since = self._near_since or now
                self._has_passed = now >= self._near_since + _SECONDS_FOR_EXTENSION
        return self._has_passed
