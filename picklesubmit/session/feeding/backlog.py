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


class Awaited(NamedTuple):
    """Something in an earlier sweep that some of a submission's elements wait for."""

    # The name of that sweep's folder.
    sweep: str
    # One element of it, as Slurm's commands take it; or None for any of its jobs.
    job: str | None = None
    # Only a failure of that element would let a feeder do anything.
    only_failure: bool = False


class Backlog(NamedTuple):
    submission: Submission
    notes: SchedulerLog
    backend: SlurmBackend
    # The elements that have not been queued yet.
    unqueued: list[int]
    # Elements that ran out of memory or time, each with its new limits.
    growing: dict[int, Allowance]
    may_yet_grow: bool
    so_far: SoFar
    # Once this is known, ``unqueued`` leaves out the elements that wait for it.
    awaited: tuple[Awaited, ...] = ()

    @property
    def most_elements(self) -> int | None:
        """The cap on the sweep's queued elements, if there is one."""
        # Slurm throttles each array alone, so between arrays a throttle has to be a limit on the queue.
        options = self.submission.options
        return min(filter(None, map(options.get, ("max_queued", "array_parallelism"))), default=None)

    def note_finding(self, event: str) -> bool:
        """Record the finding for later feeders. Returns False if it was recorded already."""
        if is_new := event not in self.notes.findings:
            self.backend.share(records.encode(event))
        return is_new

    def note_trouble(self, words: str) -> None:
        """Record why feeding is held up. Tasks that are not queued yet show this as their reason."""
        if (words := " ".join(words.split())) != self.notes.trouble.words:
            self.backend.share(trouble_note(Trouble(self.notes.trouble.serial + 1, words)))

    def parts(self) -> Iterator[tuple[list[int], Allowance | None]]:
        """Split the waiting elements into arrays without gaps, as a job's note has only its two ends."""
        # An element that was cancelled before it was queued may lie in a gap, since no job will have it.
        dropped = {element for element in self.notes.ends if not self.notes.job_of(element)}
        initial, allowances = sorted(self.submission.tasks_by_element.keys() - dropped), self.notes.allowances
        # Those that go again come first, since they have waited longest.
        waiting = sorted(
            {*self.unqueued, *self.growing}, key=lambda element: (element not in allowances, element)
        )

        def array_key(numbered: tuple[int, int]) -> tuple[int, int, Allowance | None]:
            place, element = numbered
            rerun_element = 0 if element in self.submission.tasks_by_element else element
            return rerun_element, bisect.bisect_left(initial, element) - place, allowances.get(element)

        for (*_, allowance), run in itertools.groupby(enumerate(waiting), array_key):
            yield [element for _, element in run], allowance


def by_keeper(backlogs: Iterable[Backlog]) -> dict[str, list[Backlog]]:
    """By the name of the keeper that serves them."""
    served: dict[str, list[Backlog]] = {}
    for backlog in backlogs:
        served.setdefault(backlog.submission.keeper_name, []).append(backlog)
    return served
