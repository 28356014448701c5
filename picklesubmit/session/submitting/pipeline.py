"""Handing written submissions to their back end."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from ...errors import MaybeQueued, SubmitError
from ..backends.base import StagedSubmission
from ..state import Cause, State, Verdict
from ..store.scheduler_log import SchedulerLog
from ..tracking.submission_tracker import SubmissionTracker, backend_for
from ..tracking.sweep_tracker import SweepTracker
from . import staging

# By default Slurm may put off its first look at a new job for three seconds.
_SECONDS_FOR_FIRST_REASON = 4.5


def start(tracker: SweepTracker, parts: Sequence[StagedSubmission], planned_beside: set[int]) -> None:
    """Submissions that are refused are removed again.

    ``planned_beside`` has the submissions that there were when these ones' tasks were chosen.
    """
    submissions = [part.submission for part in parts]
    if tracker.manifest.dry_run:  # This may well be a login node.
        parts = [
            StagedSubmission(
                submission, dataclasses.replace(request, array_parallelism=request.array_parallelism or 1)
            )
            for submission, request in parts
        ]
    try:
        tracker.find_submissions()
        if tracker.watches.keys() - planned_beside - {submission.number for submission in submissions}:
            raise SubmitError(
                f"Another process has just added to sweep {tracker.manifest.name!r}, perhaps the same tasks. "
                "Nothing was queued from here. Try again."
            )
        again = [task for each in submissions for task in tracker.watches[each.number].element_of]
        for earlier in (tracker.watches[number] for number in planned_beside & tracker.watches.keys()):
            earlier.cancel_presumed_ended(earlier.element_of.keys() & again, [Cause.LOST])
        if submissions[0].tasks_by_element:
            backend_for(submissions[0], SchedulerLog(submissions[0].folder)).start(parts)
    except MaybeQueued:
        raise
    except SubmitError:
        staging.discard(submission.folder for submission in submissions)
        tracker.find_submissions(withdrawn=[submission.number for submission in submissions])
        raise
    for submission in submissions:
        tracker.watches[submission.number].doubt_old_answers()
    tracker.refresh(may_skip=True)  # To warn at once of a job that can never start.
    if submissions[0].backend == "slurm" and not submissions[0].options.get("check", True):
        _await_first_reason(tracker, tracker.watches[submissions[0].number])


def _await_first_reason(tracker: SweepTracker, watch: SubmissionTracker) -> None:
    """Where the check is skipped, only Slurm's reason can warn; and from 24.11 on, it has none at first."""
    deadline = time.monotonic() + _SECONDS_FOR_FIRST_REASON
    while set(watch.verdicts.values()) == {Verdict(State.PENDING)} and time.monotonic() < deadline:
        time.sleep(0.1)
        tracker.refresh(may_skip=True)
