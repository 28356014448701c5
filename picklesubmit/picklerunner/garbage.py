"""Keeping Python's collector in step with tasks that each get large objects."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Iterator

# Full collections take at most about a fifth of the time.
_PAUSE_PER_SECOND_OF_WORK = 4
# The pauses under way, in any thread. The last to end starts the collector again.
_pauses: set[object] = set()


class Collector:
    """A function and its globals often form a cycle. Python ignores its bytes, and lets such pile up."""

    def __init__(self) -> None:
        self._promotions = _promotions()
        self._has_old_garbage = False
        self._not_before = 0.0

    def collect(self) -> None:
        """Frees what the last task has left. Unless that has grown old, it takes microseconds."""
        self._has_old_garbage |= _promotions() != self._promotions
        if self._has_old_garbage and (start := time.monotonic()) >= self._not_before:
            gc.collect()
            end = time.monotonic()
            self._has_old_garbage, self._not_before = False, end + _PAUSE_PER_SECOND_OF_WORK * (end - start)
        else:
            gc.collect(1)
        self._promotions = _promotions()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The collector would walk new containers again and again, which takes longer than making them."""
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


# A forked child lacks the threads that would end their pauses. Windows has no fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_all_pauses)


def _promotions() -> int:
    """The number of collections whose survivors have joined the oldest generation."""
    return sum(each["collections"] for each in gc.get_stats()[1:])
