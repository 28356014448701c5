"""Which followers may start, which must wait, and which never can.

A follower is a task that has other tasks, its inputs, among its arguments. The submitter, a feeder and the
local supervisor all decide with ``review``.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ..feeding.backlog import Awaited
from ..state import GETS_MORE, State
from ..store.attempt_log import Attempt
from ..store.descriptions import Submission, Upstream
from .explain import Failure
from .snapshots import SweepSnapshot


class View(NamedTuple):
    """How an earlier sweep stands."""

    sweep: SweepSnapshot
    # As ``SweepTracker.finishing`` gives it.
    finishing: Mapping[tuple[int, int], Attempt]

    def is_over(self, task: int) -> bool:
        """Whether the task has ended, and its process too, which may still have been saving files."""
        if not self.sweep.verdict(task).final:
            return False
        owner = self.sweep.owner(task)
        if not (self.finishing and (attempt := self.finishing.get(self.sweep.place_of(task)))):
            return True
        return owner.submission.packed and bool(attempt.finishing) and task not in attempt.finishing

    def job_of(self, task: int) -> str | None:
        """The job whose end is the task's end, if there is one already."""
        owner = self.sweep.owner(task)
        goes_again = self.sweep.verdict(task).reason in GETS_MORE.values()
        return None if owner.submission.packed or goes_again else owner.element(task).job_id


class Missing(Enum):
    """It stands for the view of a sweep that cannot be read."""

    AWAY = auto()
    GONE = auto()


class Input(NamedTuple):
    # Of its sweep.
    folder_name: str
    view: View | Missing
    task: int

    def obstacle(self, index_of: Mapping[int, int], *, allow_failed: bool) -> str | None:
        """Why its followers can never start, if that is so. ``index_of`` has the rows of its sweep."""
        if not isinstance(self.view, View):
            return f"its sweep, {self.folder_name}, has been deleted" if self.view is Missing.GONE else None
        sweep = self.view.sweep
        if not (verdict := sweep.verdict(self.task)).cause:
            return None
        # A resume cancels the tasks that it replaces. That must not set off a merge of the others.
        if self.task not in index_of:
            return f"a resume of sweep {sweep.manifest.name!r} has replaced it or left it out"
        if allow_failed:
            return None
        title = sweep.title(self.task, index := index_of[self.task])
        if verdict.state is not State.FAILED:
            return f"{title} was cancelled"
        return (
            f"{title} has failed.\nIts error: {Failure(sweep, self.task, index).summary().line.rstrip('.')}"
        )

    def is_over(self) -> bool:
        return isinstance(self.view, View) and self.view.is_over(self.task)


class Review(NamedTuple):
    # For each follower that must wait, the inputs that are not over.
    waiting: dict[int, list[Input]]
    # For each follower that can never start, the reason.
    blocked: dict[int, str]

    def awaited(self, *, allow_failed: bool, together: bool) -> tuple[Awaited, ...]:
        """What a keeper must wake for: each follower's last input, and a failure of any other.

        Followers that start ``together``, as packed ones do, have one last input between them.
        """
        groups = list(self.waiting.values())
        if together:
            groups = [[needed for inputs in groups for needed in inputs]]
        found: dict[Awaited, None] = {}
        for inputs in groups:
            for needed in inputs[-1:] if allow_failed else inputs:
                job = needed.view.job_of(needed.task) if isinstance(needed.view, View) else None
                found[Awaited(needed.folder_name, job, only_failure=needed is not inputs[-1])] = None
        return tuple(found)


def review(
    upstream: Sequence[Upstream],
    views: Sequence[View | Missing],
    followers: Collection[int],
    *,
    allow_failed: bool,
) -> Review:
    """``views`` has an entry for each of ``upstream``. A follower that is in neither table may start."""
    waiting: dict[int, list[Input]] = {}
    blocked: dict[int, str] = {}
    for earlier, view in zip(upstream, views, strict=True):
        name = os.path.basename(earlier.paths[0])
        index_of = {task: index for index, task in enumerate(view.sweep.rows)} if type(view) is View else {}
        for follower, task in _pairs(earlier, followers):
            needed = Input(name, view, task)
            if obstacle := needed.obstacle(index_of, allow_failed=allow_failed):
                blocked.setdefault(follower, obstacle)
            elif not needed.is_over():
                waiting.setdefault(follower, []).append(needed)
    return Review({task: inputs for task, inputs in waiting.items() if task not in blocked}, blocked)


def whole_sweep_allows(view: View | Missing, allow_failed: bool) -> bool | None:
    """For ``dependency=``: ``None`` until all tasks and their processes have ended, or a failure counts."""
    if not isinstance(view, View):
        return None if view is Missing.AWAY else allow_failed
    may_start = (view.sweep.has_ended() or None) if allow_failed else view.sweep.has_succeeded()
    return None if may_start and view.finishing else may_start


def held_elements(submission: Submission, elements: Collection[int], review: Review) -> set[int]:
    """The elements that must not start yet. A packed element may take any task, so it waits for all."""
    if submission.packed:
        return set(elements) if review.waiting else set()
    return {e for e in elements if not review.waiting.keys().isdisjoint(submission.tasks_by_element[e])}


def inputs_of(earlier: Upstream, followers: Collection[int]) -> set[int]:
    return {task for _, task in _pairs(earlier, followers)}


def _pairs(earlier: Upstream, followers: Collection[int]) -> Iterator[tuple[int, int]]:
    return ((follower, task) for follower in followers for task in earlier.inputs.get(str(follower), ()))
