"""Giving each packed task the environment variables that a lone task would start with."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator


class Variables:
    """Remembers this process's variables as they are now, and puts them back between tasks."""

    def __init__(self) -> None:
        # os.environ itself would decode each variable, which costs more than a short task.
        self._now: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self._at_start = self._now.copy()

    def set(self, name: str, value: str) -> None:
        os.environ[name] = value
        self._at_start[name.encode()] = value.encode()

    def put_back(self) -> None:
        if self._now == self._at_start:
            return
        for name in self._now.keys() - self._at_start.keys():
            del os.environb[name]
        os.environb.update(self._at_start.items() - self._now.items())
        time.tzset()  # The C library remembers TZ.

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """What an import changes is kept, since the module stays imported and will not do it again."""
        before = self._now.copy()
        yield
        if self._now != before:
            for name in before.keys() - self._now.keys():
                self._at_start.pop(name, None)
            self._at_start.update(self._now.items() - before.items())
