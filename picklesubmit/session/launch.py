"""Handing written submissions to their back end."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..errors import SubmitError
from . import staging
from .backend import Part
from .notes import Notes
from .slurm.submit import MaybeQueued
from .tracker import Tracker
from .watch import backend_for


def start(tracker: Tracker, parts: Sequence[Part], planned_beside: set[int]) -> None:
    """Submissions that are refused are removed again.

    ``planned_beside`` has the submissions that there were when these ones' tasks were chosen.
    """
    submissions = [part.submission for part in parts]
    if tracker.manifest.dry_run:  # This may well be a login node.
        parts = [
            Part(submission, dataclasses.replace(request, array_parallelism=request.array_parallelism or 1))
            for submission, request in parts
        ]
    try:
        tracker.find_submissions()
        if tracker.watches.keys() - planned_beside - {submission.number for submission in submissions}:
            raise SubmitError(
                f"Another process has just added to sweep {tracker.manifest.name!r}, perhaps the same tasks. "
                "Nothing was queued from here. Try again."
            )
        if submissions[0].tasks_by_element:
            backend_for(submissions[0], Notes(submissions[0].folder)).start(parts)
    except MaybeQueued:
        raise
    except SubmitError:
        staging.discard(submission.folder for submission in submissions)
        tracker.find_submissions()
        raise
    for submission in submissions:
        tracker.watches[submission.number].doubt_old_answers()
    tracker.refresh()  # To warn at once of a job that can never start.
