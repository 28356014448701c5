"""Stopping an iterator whose items fill the memory.

The process is measured and not the items, so what was in memory already, or is yielded again, costs nothing.
"""

from __future__ import annotations

import mmap
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

MOST_BYTES = 700 << 20
# Zeroed buffers take no memory until they are written. The margin is for the reserves of thread pools.
_MOST_RESERVED_BYTES = 64 << 30
_SECONDS_BETWEEN_LOOKS = 0.005

_Item = TypeVar("_Item")


def watched(items: Iterable[_Item], spared: Callable[[], int]) -> Iterator[_Item]:
    """Raises ``MemoryError`` once the process has grown by more than ``MOST_BYTES`` and those ``spared``."""
    before, due, now = None, 0.0, time.monotonic
    for item in items:
        if now() >= due:
            used, reserved = _memory()
            # The first item is free, since making it may load the data that all of them share.
            before = before or (used, reserved)
            if used - before[0] - spared() > MOST_BYTES or reserved - before[1] > _MOST_RESERVED_BYTES:
                raise MemoryError
            due = now() + _SECONDS_BETWEEN_LOOKS
        yield item


def _memory() -> tuple[int, int]:
    """The bytes that this process uses and has reserved, without mapped files. Each is 0 if unknown."""
    try:
        with open("/proc/self/statm", "rb") as file:
            _, resident, shared, _, _, data, _ = map(int, file.read().split())
        return (resident - shared) * mmap.PAGESIZE, data * mmap.PAGESIZE
    except (OSError, ValueError):
        pass
    try:
        import resource
    except ImportError:
        return 0, 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), 0
