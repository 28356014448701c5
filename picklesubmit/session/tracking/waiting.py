"""Waiting for tasks to end, in a thread or in an event loop."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from datetime import timedelta
from itertools import chain
from typing import NamedTuple

from ...errors import OptionError, PickleSubmitError, SubmitError
from ..backends.local.backend import is_own_dry_run
from ..settings import settings
from . import echo
from .snapshots import SweepSnapshot
from .sweep_tracker import SweepTracker

# The sbatch of a client that was killed may still deliver its job.
_SECONDS_FOR_LATE_JOB = 5.0
# Listing the files of this many elements is too much work to repeat at the usual pace.
_MANY_ELEMENTS, _PAUSE_FOR_MANY = 200, 0.15


class Look(NamedTuple):
    snapshot: SweepSnapshot
    # The awaited tasks that have ended since the look before.
    ended: list[int]


class Wait:
    """Looks at a sweep again and again. In the last look's snapshot, every awaited task has ended.

    So a task that is retried meanwhile is awaited anew. The time-out counts from now.
    """

    def __init__(
        self,
        tracker: SweepTracker,
        tasks: Sequence[int],
        timeout: float | None = None,
        on_pause: Callable[[SweepSnapshot], None] | None = None,
    ) -> None:
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        if not isinstance(timeout, numbers.Real | None):
            raise OptionError(f"timeout={timeout!r} is not valid. Expected seconds, or None for no limit.")
        self._tracker = tracker
        self._tasks = tasks
        self._remaining = set(tasks)
        self._timeout = math.inf if timeout is None else timeout
        self._on_pause = on_pause
        self._started = self._looked = time.monotonic()
        self._previous: SweepSnapshot | None = None

    def __iter__(self) -> Iterator[Look]:
        try:
            while True:
                yield (look := self._look())
                if not self._remaining:
                    return
                time.sleep(self._pause(look))
        except KeyboardInterrupt:
            # A terminal's Ctrl-C reaches a dry run by itself, but some editors interrupt only this process.
            if is_own_dry_run(self._tracker.folder):
                with contextlib.suppress(PickleSubmitError, OSError):
                    self._tracker.cancel()
            raise

    async def __aiter__(self) -> AsyncIterator[Look]:
        import asyncio  # It is slow to import, and whoever awaits has it already.

        while True:
            yield (look := await asyncio.to_thread(self._look))
            if not self._remaining:
                return
            await asyncio.sleep(self._pause(look))

    def _look(self) -> Look:
        self._looked = time.monotonic()
        lone = self._remaining if len(self._remaining) == 1 else ()
        if self._previous is None:
            snapshot, news = self._tracker.begin_wait(self._timeout, lone), sorted(self._remaining)
        else:
            snapshot, earlier = (
                self._tracker.refresh_and_feed(0.0, may_skip=True, tasks=lone),
                self._previous.submissions,
            )
            by_submission = (
                submission.ended_since(earlier.get(n)) for n, submission in snapshot.submissions.items()
            )
            news = list(dict.fromkeys(chain.from_iterable(by_submission)))
        ended = [task for task in news if task in self._remaining and snapshot.verdict(task).final]
        self._remaining.difference_update(ended)
        if self._previous and not self._remaining:
            self._remaining = {task for task in self._tasks if not snapshot.verdict(task).final}
        self._previous = snapshot
        # The result matters more than the output. Printing to a closed stream is a ValueError.
        with contextlib.suppress(OSError, PickleSubmitError, ValueError):
            echo.show_news(self._tracker, has_news=bool(ended))
        return Look(snapshot, ended)

    def _pause(self, look: Look) -> float:
        """For how long to pause. Raises where the wait should end instead."""
        self._refuse_if_unqueued(look.snapshot)
        if self._on_pause:
            self._on_pause(look.snapshot)
        deadline = self._started + self._timeout
        left = max(0.0, deadline - time.monotonic())
        # The caller may have taken so long over the news that more have ended, so there is one last look.
        if not left and (self._looked >= deadline or not look.ended):
            raise TimeoutError(
                f"{len(self._remaining)} of {len(self._tasks)} tasks of sweep "
                f"{self._tracker.manifest.name!r} have not ended after {self._timeout:g} s. "
                "They go on; wait again, or cancel them."
            )
        # A long wait looks less often, except while the scheduler's word on an exit is awaited.
        calm = min(time.monotonic() - self._started, self._tracker.seconds_since_last_event())
        elements = sum(len(submission.elements) for submission in look.snapshot.submissions.values())
        shortest = _PAUSE_FOR_MANY if elements > _MANY_ELEMENTS else 0.02
        return min(max(shortest, min(calm / 20, 0.15), calm / 300), 1.0, left)

    def _refuse_if_unqueued(self, snapshot: SweepSnapshot) -> None:
        if not all(map(snapshot.is_left_unqueued, self._remaining)):
            return
        submission = snapshot.owner(min(self._remaining)).submission
        if submission.by_hand:
            advice = f"Queue the script with: sbatch {submission.folder.launch_script}"
        elif time.time() - submission.created > min(settings.grace, _SECONDS_FOR_LATE_JOB):
            advice = "The submitting process was stopped halfway. sweep.retry() submits them."
        else:
            return
        raise SubmitError(
            f"{len(self._remaining)} task(s) of sweep {snapshot.manifest.name!r} were not submitted: "
            f"no job has them. {advice}"
        )
