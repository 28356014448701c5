"""Waiting for tasks to end, in a thread or in an event loop."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from datetime import timedelta

from ...errors import OptionError, SubmitError
from .submission_tracker import SubmissionTracker
from .sweep_tracker import SweepTracker


class Wait:
    """Gives each task once it has ended. The time-out counts from now, not from the first item."""

    def __init__(
        self,
        tracker: SweepTracker,
        tasks: Sequence[int],
        timeout: float | None = None,
        on_pause: Callable[[], None] | None = None,
    ) -> None:
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        if not isinstance(timeout, numbers.Real | None):
            raise OptionError(f"timeout={timeout!r} is not valid. Expected seconds, or None for no limit.")
        self._tracker = tracker
        self._remaining = set(tasks)
        self._count = len(tasks)
        self._timeout = math.inf if timeout is None else timeout
        self._on_pause = on_pause
        self._started = time.monotonic()
        self._seen: dict[SubmissionTracker, int] = {}

    def __iter__(self) -> Iterator[int]:
        while True:
            yield from (ended := self._look())
            if not self._remaining:
                return
            time.sleep(self._pause(after_news=bool(ended)))

    async def batches(self) -> AsyncIterator[list[int]]:
        import asyncio  # It is slow to import, and whoever awaits has it already.

        while True:
            yield (ended := await asyncio.to_thread(self._look))
            if not self._remaining:
                return
            await asyncio.sleep(self._pause(after_news=bool(ended)))

    def _look(self) -> list[int]:
        if self._seen:
            self._tracker.refresh(0.0, may_skip=True)
        else:
            self._tracker.begin_wait(self._timeout)
        return self._tracker.ended_since(self._seen, self._remaining)

    def _pause(self, *, after_news: bool) -> float:
        """For how long to pause. Raises where the wait should end instead."""
        self._refuse_if_never_submitted()
        if self._on_pause:
            self._on_pause()
        # The caller may have taken so long over the news that more have ended, so look before giving up.
        left = math.inf if after_news else self._started + self._timeout - time.monotonic()
        if left <= 0:
            raise TimeoutError(
                f"{len(self._remaining)} of {self._count} tasks of sweep {self._tracker.manifest.name!r} "
                f"have not ended after {self._timeout:g} s. They go on; wait again, or cancel them."
            )
        # A long wait looks less often, except while the scheduler's word on an exit is awaited.
        watches = self._tracker.watches.values()
        calm = time.monotonic() - max(self._started, *(watch.curious_since for watch in watches))
        return min(max(0.02, min(calm / 20, 0.15), calm / 300), 1.0, left)

    def _refuse_if_never_submitted(self) -> None:
        tracker, tasks = self._tracker, self._remaining
        if all(tracker.owner(task).never_submitted(task) for task in tasks):
            submission = tracker.owner(min(tasks)).submission
            advice = (
                f"Queue the script with: sbatch {submission.folder.launch_script}"
                if submission.by_hand
                else "The submitting process was stopped halfway. Run sweep.cancel(), then sweep.retry()."
            )
            raise SubmitError(
                f"{len(tasks)} task(s) of sweep {tracker.manifest.name!r} were not submitted: "
                f"no job has them. {advice}"
            )
