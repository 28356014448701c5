"""Gathering the evidence on one element: from its files, the scheduler's answer, and what was noted."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from ...options.allowances import Resource
from ...picklerunner.format.protocol import BY_HAND, MEMORY_KILL, Ending, Marker
from ...picklerunner.format.records import Record
from ..backends.base import Answer
from ..settings import settings
from ..state import ABSENT, DROPPED, Cause, ElementStatus, Evidence, Verdict, speaks_for_itself
from ..store.attempt_log import Attempt, count_of, latest_of
from ..store.descriptions import Submission
from ..store.scheduler_log import End, end_now
from . import joblog
from .snapshots import ElementSnapshot


class Findings(NamedTuple):
    evidence: Evidence
    # The evidence may change with nothing but time, as the grace period runs out.
    in_grace: bool
    # An end that has not been noted yet, and that the files alone would not explain.
    new_end: End | None
    # Only packed: the last attempt whose failures no longer count, since the script was queued again.
    forgiven: int


def gather_evidence(
    submission: Submission, number: int, element: ElementSnapshot, answer: Answer | None
) -> Findings:
    """``answer`` must have been asked for after the element's files last changed."""
    attempt = latest_of(element.current_attempts)
    marker = attempt.marker if attempt else None
    status, end = _status(number, element, marker, answer)
    over_since = None
    if attempt and marker and marker.ending in (Ending.DONE, Ending.FAILED):
        over_since = attempt.marker_time
    elif end:  # A local supervisor writes to this machine's own view of the folder, so nothing is late.
        over_since = 0.0 if submission.backend == "local" else end.time
    log = job_log(submission, attempt) if attempt and marker and (marker.ending or end) else ""
    overdue = over_since is not None and time.time() - over_since > settings.grace
    is_arriving = bool(attempt and (not attempt.caught_up or (attempt.has_gap and not overdue)))
    is_sound = bool(attempt and not (is_arriving or attempt.damaged_files))
    evidence = Evidence(
        # A packed element has no value of its own, so this says that it has shown all that it ran.
        stored=submission.packed and is_sound and marker is not None and marker.ending is Ending.DONE,
        marker=marker,
        raised=bool(attempt and attempt.errors),
        damaged=bool(attempt and attempt.damaged_files) and not is_arriving,
        caught_up=not is_arriving,
        logged_state=_logged_state(attempt, log) if attempt else None,
        status=status,
        submitted=bool(marker or (status and status.job) or element.job),
        overdue=overdue,
    )
    is_news = end is not element.end and not (marker and speaks_for_itself(marker))
    forgiven = _forgiven(element, marker, status) if submission.packed else -1
    return Findings(evidence, over_since is not None, end if is_news else None, forgiven)


def packed_cause(failure: Record | None, is_cancelled: bool) -> Cause | None:
    """Why a packed task has ended without a value, if that did not come from its element."""
    if not failure:
        return Cause.CANCELLED if is_cancelled else None
    # Most failures have none of these facts, and parsing each would slow a large sweep down.
    facts = failure.facts if b"true" in failure.facts_json else {}
    if facts.get("out_of_requeues"):
        return Cause.OUT_OF_REQUEUES
    if facts.get("out_of_memory"):
        return Cause.OUT_OF_MEMORY
    return Cause.TIME_LIMIT if facts.get("timed_out") else Cause.OWN


def lacking(
    submission: Submission, verdict: Verdict, attempt: Attempt | None, failure: Record | None
) -> Resource | None:
    """What a failed task has run out of. It may have raised only because a child was killed for memory."""
    if verdict.cause is Cause.TIME_LIMIT:
        return None if failure and "task_time" in failure.facts else "time"
    may_be_hidden = verdict.cause is Cause.OWN and attempt and not failure
    if may_be_hidden and attempt and re.search(MEMORY_KILL, job_log(submission, attempt)):
        return "mem"
    return "mem" if verdict.cause is Cause.OUT_OF_MEMORY else None


def job_log(submission: Submission, attempt: Attempt) -> str:
    """What Slurm, or the local supervisor, has logged about the attempt."""
    path = submission.folder.job_log(attempt.marker.job) if attempt.marker else None
    return joblog.section(path, attempt.number) if path else ""


def _status(
    number: int, element: ElementSnapshot, marker: Marker | None, answer: Answer | None
) -> tuple[ElementStatus | None, End | None]:
    """What the scheduler says of the element, now or as it was noted; and its end, if it has one."""
    attempts, noted = count_of(element.attempts), element.end
    if noted and element.allowance and noted.job != element.job_id:
        noted = None  # It is of a job in which the element ran out.
    live = answer.status_of(number) if answer else None
    if live and live.job is None and marker is None:
        live = None  # It was never queued, which is not an end.
    if noted and attempts <= noted.attempts and (marker is None or marker.job == (noted.job or BY_HAND)):
        newer = answer and time.time() - (time.monotonic() - answer.asked_at) > noted.time
        if not (live and newer and _overrules(live, noted)):
            return ElementStatus(noted.state, noted.job, None, noted.exit_code), noted
    if live and live.ended:
        return live, end_now(live.state, marker.job if marker else live.job, attempts, live.exit_code)
    return live, None


def _forgiven(element: ElementSnapshot, marker: Marker | None, status: ElementStatus | None) -> int:
    is_new_job = not marker or (
        status and status.state in ("PENDING", "RUNNING") and status.job != marker.job
    )
    over = element.attempts if is_new_job else element.attempts[:-1]
    return max(
        (attempt.number for attempt in over if attempt.marker and attempt.marker.ending is Ending.FAILED),
        default=-1,
    )


def _logged_state(attempt: Attempt, log: str) -> str | None:
    """A memory kill is not the cause if the task outlived it, and then raised or was stopped."""
    was_stopped = attempt.marker is not None and attempt.marker.ending is Ending.STOPPED
    has_raised = attempt.errors and attempt.errors.keys() >= set(joblog.ranks_out_of_memory(log))
    return joblog.implied_state(joblog.without_kernel_kills(log) if was_stopped or has_raised else log)


def _overrules(live: ElementStatus, noted: End) -> bool:
    if not live.ended:
        return live.state in ("PENDING", "RUNNING")  # It has been queued again.
    return live.state not in (ABSENT, DROPPED) and live.state != noted.state
