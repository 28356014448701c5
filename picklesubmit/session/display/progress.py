"""Progress during a wait: when to draw it, and how long there is to go."""

from __future__ import annotations

import time

from ..state import State
from ..tracking.snapshots import SweepSnapshot
from . import screens
from .overview import Overview, rough_duration

_SECONDS_BETWEEN_FRAMES = 0.25
# Counting and drawing the tasks may take this share of the wait.
_COUNTING_SHARE = 0.05
# The scheduler alone can cause so long a gap between the ends of two tasks.
_SECONDS_OF_ANY_GAP = 3.0


class Progress:
    """Shows nothing unless there is something to wait for."""

    def __init__(self) -> None:
        self._screen: screens.Screen | None = None
        self._started = time.monotonic()
        self._next_frame = 0.0
        self._left_at_first = 0
        self._last_note = ""
        # When the first task was seen to run: time in the queue says nothing of the pace.
        self._busy_since: float | None = None
        # How many tasks have ended, when the last one did, and the longest time between two ends.
        self._ended, self._last_end, self._longest_gap = 0, 0.0, 0.0

    def tick(self, sweep: SweepSnapshot) -> None:
        now = time.monotonic()
        if now < self._next_frame:
            return
        overview = Overview.of(sweep)
        if self._screen is None:
            self._screen, self._left_at_first = screens.choose(), overview.left
        self._screen.show(overview, self._estimate(overview, now), last=False)
        self._next_frame = now + max(_SECONDS_BETWEEN_FRAMES, (time.monotonic() - now) / _COUNTING_SHARE)

    def close(self, sweep: SweepSnapshot) -> None:
        if self._screen:
            self._last_note = f"waited {rough_duration(time.monotonic() - self._started)}"
            self.show_again(sweep)

    @property
    def is_in_this_cell(self) -> bool:
        return isinstance(self._screen, screens.Notebook) and self._screen.is_of_this_cell

    def show_again(self, sweep: SweepSnapshot) -> None:
        if self._screen:
            self._screen.show(Overview.of(sweep), self._last_note, last=True)

    def _estimate(self, overview: Overview, now: float) -> str:
        ended = self._left_at_first - overview.left
        if self._busy_since is None and (ended > 0 or overview.counts[State.RUNNING]):
            self._busy_since = self._last_end = now
        if ended > self._ended:
            self._longest_gap = max(self._longest_gap, now - self._last_end)
            self._ended, self._last_end = ended, now
        if ended <= 0 or self._busy_since is None or now == self._busy_since:
            return ""
        # The pace so far says nothing about a task that takes far longer than the others did.
        if now - self._last_end > max(_SECONDS_OF_ANY_GAP, 2 * self._longest_gap):
            return f"no task has ended for {rough_duration(now - self._last_end)}"
        return f"about {rough_duration((now - self._busy_since) / ended * overview.left)} left"
