"""Holding back the elements that wait for other sweeps, and cancelling those that wait in vain."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence, Set

from ..feeding.backlog import Awaited, Backlog
from ..feeding.backoff import Backoff
from ..store.outage import SECONDS_FOR_AWAITED_FOLDER
from . import followers
from .followers import Missing, View
from .submission_tracker import SubmissionTracker

# It gets an earlier sweep's paths, and the tasks that matter or None for all.
ViewOf = Callable[[Sequence[str], Set[int] | None], View | Missing]


def narrowed(backlog: Backlog, tracker: SubmissionTracker, look: ViewOf) -> Backlog | None:
    """The backlog with only those elements that may be queued now, or None if no task is left."""
    submission = backlog.submission
    stalled_for = Backoff.read(submission.folder).seconds_without_progress
    may_be_away = not backlog.notes.trouble.words or stalled_for < SECONDS_FOR_AWAITED_FOLDER

    def view_of(paths: Sequence[str], only: Set[int] | None) -> View | Missing:
        view = look(paths, only)
        return Missing.GONE if view is Missing.AWAY and not may_be_away else view

    awaited = []
    for paths in () if backlog.notes.jobs else submission.awaited_sweeps:
        outcome = followers.whole_sweep_allows(view_of(paths, None), submission.allows_failed)
        if outcome is False:
            tracker.canceller.cancel(list(tracker.snapshot().tasks))
            return None
        if outcome is None:
            awaited.append(Awaited(os.path.basename(paths[0])))
    if awaited:
        return backlog._replace(unqueued=[], awaited=tuple(awaited))
    if not submission.waits_for_inputs or (submission.packed and backlog.notes.jobs):
        return backlog
    return _with_inputs_over(backlog, tracker, view_of)


def _with_inputs_over(backlog: Backlog, tracker: SubmissionTracker, view_of: ViewOf) -> Backlog | None:
    submission, notes = backlog.submission, backlog.notes
    new = [element for element in backlog.unqueued if element not in notes.allowances]
    tasks = [task for element in new for task in submission.tasks_by_element[element]]
    tasks = [task for task in tasks if task not in notes.cancelled]
    views = [view_of(earlier.paths, followers.inputs_of(earlier, tasks)) for earlier in submission.upstream]
    review = followers.review(submission.upstream, views, tasks, allow_failed=submission.allows_failed)
    if review.blocked:
        tracker.canceller.block(review.blocked)
    if not (left := tracker.backlog(backlog.so_far.has_started)):
        return None
    held = followers.held_elements(submission, new, review)
    return left._replace(
        unqueued=[element for element in left.unqueued if element not in held],
        awaited=review.awaited(allow_failed=submission.allows_failed, together=submission.packed),
    )
