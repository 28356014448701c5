"""What one submission still needs of a feeder."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...options.allowances import Allowance
from ...picklerunner.format import records
from ..backends.slurm.backend import SlurmBackend
from ..backends.slurm.later_parts import SoFar
from ..store.descriptions import Submission
from ..store.scheduler_log import SchedulerLog, Trouble, trouble_note


class Backlog(NamedTuple):
    submission: Submission
    notes: SchedulerLog
    backend: SlurmBackend
    # The elements that no job has.
    unqueued: list[int]
    # Elements that are to be allowed more, and then queued.
    growing: dict[int, Allowance]
    may_yet_grow: bool
    so_far: SoFar
    # The names of the folders of sweeps that have to succeed first, and have yet to.
    awaited: tuple[str, ...] = ()

    @property
    def most_elements(self) -> int | None:
        """How many of the sweep's elements may be in the queue before one of these is added."""
        # Slurm throttles each array alone, so between arrays a throttle has to be a limit on the queue.
        options = self.submission.options
        return min(filter(None, map(options.get, ("max_queued", "array_parallelism"))), default=None)

    def note_finding(self, event: str) -> bool:
        """Tell all later feeders. Returns whether it is news."""
        if is_new := event not in self.notes.findings:
            self.backend.share(records.encode(event))
        return is_new

    def note_trouble(self, words: str) -> None:
        """The tasks that are not queued yet give it as their reason."""
        if (words := " ".join(words.split())) != self.notes.trouble.words:
            self.backend.share(trouble_note(Trouble(self.notes.trouble.serial + 1, words)))

    def parts(self) -> Iterator[tuple[list[int], Allowance | None]]:
        """Elements that one array can take. A job stands for all that lie between its first and its last."""
        initial, allowances = sorted(self.submission.tasks_by_element), self.notes.allowances
        # Those that go again come first, since they have waited longest.
        waiting = sorted(
            {*self.unqueued, *self.growing}, key=lambda element: (element not in allowances, element)
        )

        def neighbourhood(numbered: tuple[int, int]) -> tuple[int, int, Allowance | None]:
            place, element = numbered
            alone = 0 if element in self.submission.tasks_by_element else element
            return alone, bisect.bisect_left(initial, element) - place, allowances.get(element)

        for (*_, allowance), run in itertools.groupby(enumerate(waiting), neighbourhood):
            yield [element for _, element in run], allowance


def by_keeper(backlogs: Iterable[Backlog]) -> dict[str, list[Backlog]]:
    """By the name of the keeper that serves them."""
    served: dict[str, list[Backlog]] = {}
    for backlog in backlogs:
        served.setdefault(backlog.submission.keeper_name, []).append(backlog)
    return served
