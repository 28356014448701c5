"""Controlling garbage collection: freeing memory between packed tasks, and pausing it for large loads."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Iterator

from . import after_fork

# Full collections take at most about a fifth of the time.
_PAUSE_PER_SECOND_OF_WORK = 4
# In less time than this, tasks cannot have filled much memory.
_SECONDS_TO_FILL = 0.005
# Once the process has grown by this much, a full collection is worth any time.
_MUCH_MEMORY = 16 << 20
# The pauses under way, in any thread. The last to end starts the collector again.
_pauses: set[object] = set()


class Collector:
    """Collects between tasks. A function and its globals often form a cycle, and Python lets those pile up.

    Python's own collector counts objects, not bytes, so it does not notice that a cycle holds a large array.
    """

    def __init__(self) -> None:
        self._promotions = _promotions()
        self._has_old_garbage = False
        self._not_before = 0.0
        self._collected_at = time.monotonic()
        self._least_memory = _memory()

    def collect(self, *, is_urgent: bool) -> None:
        """Frees what earlier tasks left. That takes microseconds unless it is in the oldest generation."""
        if (start := time.monotonic()) < self._collected_at + _SECONDS_TO_FILL and not is_urgent:
            return
        self._has_old_garbage |= _promotions() != self._promotions
        gc.collect(1)
        self._least_memory = min(self._least_memory, memory := _memory())
        if memory > self._least_memory + _MUCH_MEMORY or (
            self._has_old_garbage and start >= self._not_before
        ):
            gc.collect()
            end = time.monotonic()
            self._has_old_garbage, self._not_before = False, end + _PAUSE_PER_SECOND_OF_WORK * (end - start)
            self._least_memory = _memory()
        self._promotions, self._collected_at = _promotions(), time.monotonic()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pauses the collector, whose repeated walks over new containers take longer than making them."""
    if not (_pauses or gc.isenabled()):  # The user has turned it off.
        yield
        return
    _pauses.add(pause := object())
    gc.disable()
    try:
        yield
    finally:
        _end_pause(pause)


def _end_pause(pause: object) -> None:
    _pauses.discard(pause)
    if not _pauses:
        gc.enable()


def _end_all_pauses() -> None:
    for pause in list(_pauses):
        _end_pause(pause)


after_fork.in_every_child(_end_all_pauses)


def _memory() -> int:
    """The bytes that the process has in memory, less those of files. It is 0 where there is no /proc."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = map(int, file.read().split())
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _promotions() -> int:
    """The number of collections whose survivors have joined the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])
