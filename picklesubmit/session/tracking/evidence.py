"""Gathering the evidence on one element: from its files, the scheduler's answer, and the notes."""

from __future__ import annotations

import time
from typing import NamedTuple

from ...picklerunner.protocol import BY_HAND, Ending, Marker
from ..backends.base import Answer
from ..settings import settings
from ..state import ABSENT, DROPPED, ElementStatus, Evidence, PackedTaskState, speaks_for_itself
from ..store.attempt_log import Attempt, AttemptLog
from ..store.descriptions import Submission
from ..store.scheduler_log import End, SchedulerLog, end_now
from . import joblog


class Testimony(NamedTuple):
    evidence: Evidence
    # It may change with nothing but time, as the grace period runs out.
    in_grace: bool
    # An end that the notes lack, and that the files alone would not explain.
    new_end: End | None
    # Only packed: the last attempt whose failures no longer count, since the script was queued again.
    forgiven: int


class Witness:
    def __init__(self, submission: Submission, attempt_log: AttemptLog, notes: SchedulerLog) -> None:
        self._submission = submission
        self._attempt_log = attempt_log
        self._notes = notes

    def gather_evidence(self, element: int, answer: Answer | None) -> Testimony:
        """``answer`` must have been asked after the element's files last changed."""
        attempt = self._attempt_log.latest(element)
        marker = attempt.marker if attempt else None
        listing, end = self._listing(element, marker, answer)
        over_since = None
        if attempt and marker and marker.ending in (Ending.DONE, Ending.FAILED):
            over_since = attempt.marker_time
        elif end:  # A local supervisor writes to this machine's own view of the folder, so nothing is late.
            over_since = 0.0 if self._submission.backend == "local" else end.time
        log = self.job_log(attempt) if attempt and marker and (marker.ending or end) else ""
        overdue = over_since is not None and time.time() - over_since > settings.grace
        is_arriving = bool(attempt and (not attempt.caught_up or (attempt.has_gap and not overdue)))
        evidence = Evidence(
            marker=marker,
            raised=bool(attempt and attempt.errors),
            damaged=bool(attempt and attempt.damaged_files()) and not is_arriving,
            caught_up=not is_arriving,
            logged_state=_logged_state(attempt, log) if attempt else None,
            listing=listing,
            submitted=bool(marker or (listing and listing.job) or self._notes.job_of(element)),
            overdue=overdue,
        )
        is_news = end is not self._notes.ends.get(element) and not (marker and speaks_for_itself(marker))
        forgiven = self._forgiven(element, marker, listing)
        return Testimony(evidence, over_since is not None, end if is_news else None, forgiven)

    def turn(self, task: int, attempt: Attempt | None, forgiven: int) -> PackedTaskState:
        failure = self._attempt_log.failures.get(task)
        if failure and (facts := failure.facts)["attempt"] > forgiven:
            if facts.get("out_of_requeues"):
                return PackedTaskState.OUT_OF_REQUEUES
            if facts.get("out_of_memory"):
                return PackedTaskState.OUT_OF_MEMORY
            return PackedTaskState.TIMED_OUT if facts.get("timed_out") else PackedTaskState.FAILED
        if task in self._notes.cancelled:
            return PackedTaskState.CANCELLED
        return (
            PackedTaskState.RUNNING
            if attempt and task in attempt.in_hand.values()
            else PackedTaskState.WAITING
        )

    def job_log(self, attempt: Attempt) -> str:
        path = self._submission.folder.job_log(attempt.marker.job) if attempt.marker else None
        return joblog.section(path, attempt.number) if path else ""

    def _listing(
        self, element: int, marker: Marker | None, answer: Answer | None
    ) -> tuple[ElementStatus | None, End | None]:
        """The scheduler's word on the element, out of its answer or out of the notes; and its end, if any."""
        attempts = self._attempt_log.attempt_count(element)
        live = answer.listing(element) if answer else None
        if live and live.job is None and marker is None:
            live = None  # It was never queued, which is not an end.
        noted = self._notes.ends.get(element)
        if noted and attempts <= noted.attempts and (marker is None or marker.job == (noted.job or BY_HAND)):
            newer = answer and time.time() - (time.monotonic() - answer.asked_at) > noted.time
            if not (live and newer and _overrules(live, noted)):
                return ElementStatus(noted.state, noted.job, None, noted.exit_code), noted
        if live and live.ended:
            return live, end_now(live.state, marker.job if marker else live.job, attempts, live.exit_code)
        return live, None

    def _forgiven(self, element: int, marker: Marker | None, listing: ElementStatus | None) -> int:
        if not (self._submission.packed and marker):
            return -1
        is_new_job = listing and listing.state in ("PENDING", "RUNNING") and listing.job != marker.job
        over = self._attempt_log.attempts(element)[: None if is_new_job else -1]
        return max(
            (each.number for each in over if each.marker and each.marker.ending is Ending.FAILED), default=-1
        )


def _logged_state(attempt: Attempt, log: str) -> str | None:
    """A memory kill is not what ended a task that outlived it, to raise or to be stopped from outside."""
    was_stopped = attempt.marker is not None and attempt.marker.ending is Ending.STOPPED
    has_raised = attempt.errors and attempt.errors.keys() >= set(joblog.ranks_out_of_memory(log))
    return joblog.implied_state(joblog.without_kernel_kills(log) if was_stopped or has_raised else log)


def _overrules(live: ElementStatus, noted: End) -> bool:
    if not live.ended:
        return live.state in ("PENDING", "RUNNING")  # It has been queued again.
    return live.state not in (ABSENT, DROPPED) and live.state != noted.state
