"""The live state of one submission's tasks.

    back end's answer, then the folder's files -> Evidence -> state.decide -> a verdict for each task

The order matters. Files are read after the answer was asked, so a job that the answer calls ended has shown
all that it wrote; and an answer is not used for an element whose files have changed since it was asked.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection, Iterable

from ..errors import warn
from ..picklerunner.protocol import BY_HAND, Ending, Marker
from ..picklerunner.records import Record
from . import joblog
from .backend import Answer, Backend
from .ledger import Ledger
from .local.backend import LocalBackend
from .notes import End, Job, Notes, end_now
from .settings import settings
from .slurm.backend import SlurmBackend
from .state import (
    ABSENT,
    DROPPED,
    NOT_SUBMITTED,
    Evidence,
    Listing,
    State,
    Verdict,
    decide,
    speaks_for_itself,
)
from .stored import Submission

_NEVER_STARTS = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit|Inactive|Down)|DependencyNeverSatisfied|BadConstraints|Invalid"
    r"|NotAllowed|PerJob|PerNode|QOSMin|MaxMemPerLimit|launch.failed|JobHeldAdmin|not.permitted"
)
# Sweeps that are opened together can share one query, if it is this recent.
_SECONDS_STILL_RECENT = 2.0


def backend_for(submission: Submission, notes: Notes) -> Backend:
    return (LocalBackend if submission.backend == "local" else SlurmBackend)(submission, notes)


class Watch:
    """Not thread-safe: the tracker that owns it holds a lock."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self.notes = Notes(submission.folder)
        self.ledger = Ledger(submission.folder, submission.ranks)
        self.backend = backend_for(submission, self.notes)
        self.element_of = {
            t: element for element, tasks in submission.tasks_by_element.items() for t in tasks
        }
        self.verdicts: dict[int, Verdict] = {}
        # Grows whenever a verdict changes.
        self.version = 0
        self._answer: Answer | None = None
        self._asked_once = False
        self._not_done = set(submission.tasks_by_element)
        self._open: frozenset[int] = frozenset()
        self._in_grace: set[int] = set()
        self._unsubmitted: set[int] = set()
        self._news_at: dict[int, float] = {}
        self._new_ends: dict[int, End] = {}
        self._curious_since = time.monotonic()
        self._reasons_warned_of: set[str] = set()

    def refresh(self, patience: float) -> None:
        """``patience`` is how long to wait for the scheduler, if a query is due."""
        if not self._asked_once:
            self._curious_since = max(self._curious_since, time.monotonic() - _SECONDS_STILL_RECENT)
        self._absorb()
        # Even a failed element is asked about once: its script may have been queued again by hand.
        if self._open or (self._not_done and not self._asked_once):
            self.backend.ask(self._open, self._curious_since, patience)
            if self.backend.answer() is not self._answer:
                self._absorb()
        self._asked_once = True

    def doubt_old_answers(self) -> None:
        self._curious_since = time.monotonic()

    @property
    def has_unsubmitted(self) -> bool:
        return bool(self._unsubmitted)

    def never_submitted(self, task: int) -> bool:
        """Whether it is certain that no job will run the task."""
        if self.element_of[task] not in self._unsubmitted:
            return False
        answered = self._answer is not None and self._answer.asked_at >= self._curious_since
        # Another client may be between writing the folder and calling sbatch.
        settled = self.submission.by_hand or time.time() - self.submission.created > settings.grace
        return answered and settled

    def job_id(self, element: int) -> str | None:
        job, attempt = self.notes.job_of(element), self.ledger.latest(element)
        if job:
            return job.id_of(element)
        return attempt.marker.job if attempt and attempt.marker and attempt.marker.job != BY_HAND else None

    def cancel(self, tasks: Iterable[int]) -> None:
        elements = {self.element_of[task] for task in tasks}
        self.backend.cancel(elements)
        # One more attempt than is known, since one may have been starting at that moment.
        self.notes.add_ends(
            {e: end_now("CANCELLED", self.job_id(e), self.ledger.attempts(e) + 1) for e in elements}
        )
        self._judge(elements)

    def reject(self, task: int, record: Record) -> None:
        element = self.element_of[task]
        self.ledger.reject(element, task, record)
        self._judge([element])

    def job_log(self, marker: Marker) -> str:
        return joblog.last_attempt(self.submission.folder.job_log(marker.job))

    def _absorb(self) -> None:
        answer = self.backend.answer()
        everything = self.notes.read_new() | (answer is not self._answer) | (not self.verdicts)
        self._answer = answer
        news = self.ledger.read_new()
        self._news_at.update(
            dict.fromkeys(news, time.monotonic() if self._asked_once else self._curious_since)
        )
        if self.submission.by_hand and not self.notes.jobs:
            self._adopt_job_from_markers(news)
        self._judge(news | self._in_grace | (self._not_done if everything else set()))

    def _adopt_job_from_markers(self, elements: Collection[int]) -> None:
        for element in elements:
            array, _, index = (self.job_id(element) or "").rpartition("_")
            if index == str(element):
                self.notes.add_job(Job(array, None, 0, max(self.submission.tasks_by_element)))
                return

    def _judge(self, elements: Collection[int]) -> None:
        is_open, reasons = {}, set()
        for element in elements:
            if element in self.submission.tasks_by_element:
                verdicts = self._judge_element(element)
                is_open[element] = not all(verdict.final for verdict in verdicts)
                reasons |= {verdict.reason for verdict in verdicts if verdict.reason}
        if changed := {element for element in is_open if is_open[element] != (element in self._open)}:
            self._open ^= changed
        with contextlib.suppress(OSError):  # Someone else's folder, or a full disk: only memory suffers.
            ends, self._new_ends = self._new_ends, {}
            self.notes.add_ends(ends)
        for reason in filter(_NEVER_STARTS.search, reasons - self._reasons_warned_of):
            self._reasons_warned_of.add(reason)
            warn(
                f"Slurm accepted job {', '.join(self.notes.jobs)} but will not start it as it stands: "
                f"{reason}. Cancel the sweep and ask for less, or for another partition."
            )

    def _judge_element(self, element: int) -> set[Verdict]:
        tasks = self.submission.tasks_by_element[element]
        unstored = [task for task in tasks if self.ledger.values(element, task) is None]
        self._in_grace.discard(element)
        verdicts = dict.fromkeys(tasks, decide(Evidence(stored=True)))
        if unstored:
            verdicts.update(self._judge_unstored(element, unstored))
        if any(self.verdicts.get(task) != verdict for task, verdict in verdicts.items()):
            self.verdicts.update(verdicts)
            self.version += 1
        distinct = set(verdicts.values())
        _keep(self._not_done, element, any(verdict.state is not State.DONE for verdict in distinct))
        _keep(self._unsubmitted, element, any(verdict.reason == NOT_SUBMITTED for verdict in distinct))
        if any(verdict.provisional for verdict in distinct):
            self._curious_since = max(self._curious_since, self._news_at[element])
        return distinct

    def _judge_unstored(self, element: int, tasks: list[int]) -> dict[int, Verdict]:
        attempt = self.ledger.latest(element)
        marker = attempt.marker if attempt else None
        listing, end = self._listing(element, marker)
        over_since = [end.time if self.submission.backend != "local" else 0.0] if end else []
        if attempt and marker and marker.ending in (Ending.DONE, Ending.FAILED):
            over_since = [attempt.marker_time]
        log = self.job_log(marker) if marker and (marker.ending or end) else ""
        verdicts = {
            task: decide(
                Evidence(
                    marker=marker,
                    raised=bool(attempt and task in attempt.errors),
                    damaged=bool(attempt and attempt.damaged_files()),
                    caught_up=attempt is None or attempt.caught_up,
                    logged_state=joblog.implied_state(log),
                    listing=listing,
                    submitted=bool(marker or (listing and listing.job) or self.notes.job_of(element)),
                    overdue=any(time.time() - since > settings.grace for since in over_since),
                )
            )
            for task in tasks
        }
        if over_since and not all(verdict.final for verdict in verdicts.values()):
            self._in_grace.add(element)
        if end and end is not self.notes.ends.get(element) and not (marker and speaks_for_itself(marker)):
            self._new_ends[element] = end
        return verdicts

    def _listing(self, element: int, marker: Marker | None) -> tuple[Listing | None, End | None]:
        """The scheduler's word on the element, out of its answer or out of the notes; and its end, if any."""
        answer, attempts = self._answer, self.ledger.attempts(element)
        fresh = answer and answer.asked_at >= self._news_at.get(element, 0.0)
        live = answer.listing(element) if answer and fresh else None
        if live and live.job is None and marker is None:
            live = None  # It was never queued, which is not an end.
        noted = self.notes.ends.get(element)
        if noted and attempts <= noted.attempts and (marker is None or marker.job == (noted.job or BY_HAND)):
            newer = answer and time.time() - (time.monotonic() - answer.asked_at) > noted.time
            if not (live and newer and _overrules(live, noted)):
                return Listing(noted.state, noted.job, None, noted.exit_code), noted
        if live and live.ended:
            return live, end_now(live.state, marker.job if marker else live.job, attempts, live.exit_code)
        return live, None


def _overrules(live: Listing, noted: End) -> bool:
    if not live.ended:
        return live.state in ("PENDING", "RUNNING")  # It has been queued again.
    return live.state not in (ABSENT, DROPPED) and live.state != noted.state


def _keep(members: set[int], element: int, wanted: bool) -> None:
    if wanted:
        members.add(element)
    else:
        members.discard(element)
