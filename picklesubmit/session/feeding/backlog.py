"""What one submission still needs of a feeder."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...options.allowances import Allowance
from ..backends.slurm.backend import SlurmBackend
from ..store.descriptions import Submission
from ..store.scheduler_log import SchedulerLog


class Backlog(NamedTuple):
    submission: Submission
    notes: SchedulerLog
    backend: SlurmBackend
    # The elements that no job has.
    unqueued: list[int]
    # Elements that are to be allowed more, and then queued.
    growing: dict[int, Allowance]
    may_yet_grow: bool
    has_started: bool
    # The names of the folders of sweeps that have to succeed first, and have yet to.
    awaited: tuple[str, ...] = ()

    @property
    def most_elements(self) -> int | None:
        """How many of the sweep's elements may be in the queue before one of these is added."""
        # Slurm throttles each array alone, so between arrays a throttle has to be a limit on the queue.
        options = self.submission.options
        return min(filter(None, map(options.get, ("max_queued", "array_parallelism"))), default=None)

    def parts(self) -> Iterator[tuple[list[int], Allowance | None]]:
        """Elements that one array can take. A job stands for all that lie between its first and its last."""
        dealt, allowances = sorted(self.submission.tasks_by_element), self.notes.allowances
        # Those that go again come first, since they have waited longest.
        waiting = sorted(
            {*self.unqueued, *self.growing}, key=lambda element: (element not in allowances, element)
        )

        def neighbourhood(numbered: tuple[int, int]) -> tuple[int, int, Allowance | None]:
            place, element = numbered
            alone = 0 if element in self.submission.tasks_by_element else element
            return alone, bisect.bisect_left(dealt, element) - place, allowances.get(element)

        for (*_, allowance), run in itertools.groupby(enumerate(waiting), neighbourhood):
            yield [element for _, element in run], allowance
