"""Keeps the state of one submission's tasks current.

    the back end's answer, then the folder's files -> the judge -> a verdict for each task

The order matters. Files are read after the answer was asked for, so a job that the answer calls ended has
shown all that it wrote. For the same reason an answer is not used for an element whose files are newer.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from ...errors import PickleSubmitError
from ...options import allowances
from ...picklerunner import shutdown
from ...picklerunner.format.records import Record
from ..backends.base import Answer, Backend
from ..backends.local.backend import LocalBackend
from ..backends.slurm.backend import SlurmBackend
from ..backends.slurm.later_parts import SoFar
from ..backends.ssh.backend import SshBackend
from ..backends.ssh.untrusted import UntrustedBackend
from ..feeding.backlog import Backlog
from ..settings import settings
from ..state import NOT_QUEUED_YET, NOT_SUBMITTED, ElementStatus, State
from ..store import transactions
from ..store.attempt_log import Attempt, AttemptLog, is_damaged, latest_of
from ..store.descriptions import Submission, is_copy
from ..store.inputs import Inputs
from ..store.scheduler_log import Job, SchedulerLog
from .cancelling import Canceller
from .judge import Judge
from .pending_reasons import PendingReasons
from .snapshots import SubmissionSnapshot

# Sweeps that are opened together can share one query, if it is this recent.
_SECONDS_STILL_RECENT = 2.0


def backend_for(submission: Submission, scheduler_log: SchedulerLog) -> Backend:
    if submission.backend == "local":
        return LocalBackend(submission, scheduler_log)
    return (SshBackend if "host" in submission.options else SlurmBackend)(submission, scheduler_log)


class SubmissionTracker:
    """Only its ``SweepTracker`` calls it, and holds a lock meanwhile."""

    def __init__(
        self, submission: Submission, require_trust: Callable[[], None], followed: Submission
    ) -> None:
        """``followed`` is the submission with only those elements whose files are to be read."""
        self.submission = submission
        # The scheduler is asked at once about what happened before this, then less and less often.
        self.answer_needed_after = time.monotonic()
        self._require_trust = require_trust
        self._scheduler_log = SchedulerLog(submission.folder)
        self._attempt_log = AttemptLog(followed)
        self._judge = Judge(followed, self._attempt_log, self._scheduler_log)
        self.backend = self._guarded_backend()
        self.canceller = Canceller(
            submission, self._judge, self._scheduler_log, self.backend, require_trust, self.judge_all
        )
        self._reasons = PendingReasons(submission.options)
        self._inputs = Inputs(submission)
        self._published: SubmissionSnapshot | None = None
        # By element: when its files last changed, and what the last answer said of it.
        self._news_at: dict[int, float] = {}
        self._statuses: dict[int, ElementStatus | None] = {}
        # Elements that have not ended; and those of them that no job is known to have.
        self._open: frozenset[int] = frozenset()
        self._without_job: set[int] = set()
        self._answer: Answer | None = None
        self._asked_once = self._was_interrupted = self._submitter_has_ended = False

    def _guarded_backend(self) -> Backend:
        if self.submission.backend != "local" and "host" in self.submission.options:
            try:
                self._require_trust()
            except PickleSubmitError as refusal:
                return UntrustedBackend(refusal)
        return backend_for(self.submission, self._scheduler_log)

    @property
    def has_succeeded(self) -> bool:
        return self._asked_once and self._judge.has_every_value

    @property
    def has_started(self) -> bool:
        elements = self._judge.elements
        # A keeper leaves out the elements that have succeeded.
        is_shortened = len(elements) < len(self.submission.tasks_by_element)
        return is_shortened or any(element.attempts for element in elements.values())

    @property
    def has_ended(self) -> bool:
        """News can then come only from a late file, or from a script that is queued again by hand."""
        return self._asked_once and not (self._open or self._judge.growing or self._was_interrupted)

    def snapshot(self) -> SubmissionSnapshot:
        """The large tables are copied only if they have changed since the last one."""
        judge, last = self._judge, self._published
        self._published = SubmissionSnapshot(
            submission=self.submission,
            inputs=self._inputs,
            reports=self._attempt_log.reports,
            tasks=judge.table,
            elements=last.elements if last and last.tasks is judge.table else judge.elements.copy(),
            job_ids=tuple(self._scheduler_log.jobs),
            is_answered=self._answer is not None,
            is_fed=self._scheduler_log.feeding is not None,
            left_unqueued=self._left_unqueued(),
            ended=judge.ended,
            ended_count=len(judge.ended),
            telling_outcomes=self._attempt_log.telling_outcomes,
            value_count=len(self._attempt_log.values) + self._attempt_log.spans.task_count,
            pruned_by_hand=self._scheduler_log.pruned_by_hand,
            choices=self._attempt_log.choices,
            halt=self._scheduler_log.halt,
            blocked=self._scheduler_log.blocked,
        )
        return self._published

    def backlog(self, has_call_started: bool) -> Backlog | None:
        """What a feeder has to see to, if the submission is fed and may need more jobs."""
        judge, notes = self._judge, self._scheduler_log
        if not notes.feeding or self.has_ended or not isinstance(self.backend, SlurmBackend):
            return None
        unqueued = [
            e for e in sorted(self._open) if (judge.verdicts[e].reason or "").startswith(NOT_QUEUED_YET)
        ]
        if unqueued and self.submission.shares_tasks and not judge.has_unstarted_tasks:
            unqueued = list(filter(judge.as_rerun, unqueued))
        if not (unqueued or allowances.may_grow(self.submission.options)):
            return None
        return Backlog(
            self.submission,
            notes,
            self.backend,
            unqueued,
            growing=dict(judge.growing.values()),
            may_yet_grow=allowances.may_grow(self.submission.options),
            so_far=SoFar(
                has_call_started or self.has_started,
                any(verdict.cause for verdict in judge.verdicts.values()),
            ),
        )

    def refresh(self, patience: float, wanted: Collection[int] | None = None) -> None:
        """``patience`` is how long to wait for the scheduler, if a query is due.

        The files of the ``wanted`` elements are read, by default all. Of many others only some are.
        """
        if not self._asked_once:
            self.answer_needed_after = max(self.answer_needed_after, time.monotonic() - _SECONDS_STILL_RECENT)
        self._absorb(wanted)
        if self._without_job and not self._submitter_has_ended and self._has_submitter_ended():
            self._submitter_has_ended = True
            self.recheck_unqueued()
        # Even a failed element is asked about once: its script may have been queued again by hand.
        if self._open or self._judge.growing or not (self._asked_once or self._judge.has_every_value):
            self.backend.ask(self._open, self.answer_needed_after, patience)
            if self.backend.answer() is not self._answer:
                self._absorb(())
        self._asked_once = True

    def finishing(self, patience: float) -> dict[int, Attempt]:
        """By element, the attempts whose tasks have ended while their processes have not. Refresh first."""
        if not (unended := self._unended()):
            return {}
        self.backend.ask(frozenset({*self._open, *unended}), self.answer_needed_after, patience)
        self._absorb(None)
        answer = self._answer
        return {
            element: attempt
            for element, attempt in self._unended().items()
            # Slurm may never answer here, as for a copy of the sweep. But no process waits for ever.
            if (
                not status.ended
                if answer and (status := answer.status_of(element))
                else self._is_recent(element, attempt)
            )
        }

    def _unended(self) -> dict[int, Attempt]:
        judge = self._judge
        return {
            number: attempt
            for number, element in judge.elements.items()
            if (attempt := latest_of(element.attempts)) and attempt.marker and not attempt.marker.ending
            if not element.end and (number not in self._open or attempt.finishing)
        }

    def _is_recent(self, element: int, attempt: Attempt) -> bool:
        since = time.time() - shutdown.MOST_SECONDS - shutdown.SECONDS_FOR_EXIT_HANDLERS
        paths = (self.submission.folder.outcomes(element, attempt.number, n) for n in attempt.first_starts)
        return any(path.stat().st_mtime > since for path in paths)

    def recheck_unqueued(self) -> None:
        """A job may have been queued since the scheduler last said that there was none."""
        if self._without_job:
            self.answer_needed_after = time.monotonic()

    def judge_all(self) -> None:
        """Call it after this process has noted something, which is then no news to it."""
        self._judge_each(self._judge.held_by_element())

    def reject(self, task: int, record: Record) -> None:
        if record in self._attempt_log.values.get(task, ()):
            self._scheduler_log.add_damaged(task)
            self._judge_each({self._judge.disown(task, record): [task]})

    def _has_submitter_ended(self) -> bool:
        if phase := transactions.phase_after_recovery(self.submission.folder):
            if phase is transactions.Phase.JOINED:
                phase = transactions.deciding_phase(self.submission.folder)
            return phase not in transactions.UNDER_WAY
        # The first release did not say when it had finished.
        return self.submission.by_hand or time.time() - self.submission.created > settings.grace

    def _left_unqueued(self) -> frozenset[int]:
        answer = self._answer
        if not (self._submitter_has_ended and answer and answer.asked_at >= self.answer_needed_after):
            return frozenset()
        if self.submission.shares_tasks and self._open - self._without_job:  # The others take their tasks.
            return frozenset()
        return frozenset(filter(answer.status_of, self._without_job))

    def _absorb(self, wanted: Collection[int] | None) -> None:
        answer, judge = self.backend.answer(), self._judge
        # After an error of the file system, what had been read until then has yet to be judged.
        was_interrupted, self._was_interrupted = self._was_interrupted, True
        # Only a shared folder has a server that must be spared.
        if self.submission.backend == "local" or self.submission.node_root or was_interrupted:
            wanted = None
        has_notes = self._scheduler_log.read_new(every_file=wanted is None)
        if has_notes and self._scheduler_log.feeding and is_copy(self.submission):
            self._scheduler_log.feeding = None  # Only the original is fed.
        must_judge_all = has_notes or was_interrupted or not (self._asked_once or self._statuses)
        changed = self._take_answer(answer)
        news, summarised = self._attempt_log.read_new(
            None if wanted is None else {*wanted, *changed, *judge.in_grace}
        )
        judge.take_in_spans(summarised)
        now = time.monotonic() if self._asked_once else self.answer_needed_after
        self._news_at.update(dict.fromkeys(judge.elements if was_interrupted else news, now))
        if self.submission.by_hand and not self._scheduler_log.jobs:
            self._adopt_job_from_markers(news)
        stale = {*changed, *judge.in_grace, *(self._open if answer is not self._answer else ())}
        self._answer = answer
        due: dict[int, set[int]] = judge.held_by_element() if must_judge_all else {e: set() for e in stale}
        for task, element in self._attempt_log.holders.items() if was_interrupted else ():
            due.setdefault(element, set()).add(task)
        for element, tasks in news.items():
            due.setdefault(element, set()).update(tasks)
        self._judge_each(due)
        self._check_values_said_to_be_damaged()
        self._was_interrupted = False

    def _take_answer(self, answer: Answer | None) -> list[int]:
        """Returns the elements of which it says something new."""
        if answer is None or answer is self._answer:
            return []
        unfinished = (e for e, verdict in self._judge.verdicts.items() if verdict.state is not State.DONE)
        old, self._statuses = self._statuses, {element: answer.status_of(element) for element in unfinished}
        return [element for element, status in self._statuses.items() if status != old.get(element)]

    def _check_values_said_to_be_damaged(self) -> None:
        """The note is not taken on trust, since the file may have been restored."""
        for task in self._scheduler_log.damaged & self._attempt_log.values.keys():
            if record := next(filter(is_damaged, self._attempt_log.values[task]), None):
                self._judge_each({self._judge.disown(task, record): [task]})
            self._scheduler_log.damaged.discard(task)

    def _adopt_job_from_markers(self, elements: Collection[int]) -> None:
        for element in elements:
            array, _, index = (self._judge.describe(element).job_id or "").rpartition("_")
            if index == str(element):
                self._scheduler_log.add_job(Job(array, None, 0, max(self.submission.tasks_by_element)))
                return

    def _judge_each(self, tasks_by_element: Mapping[int, Iterable[int]]) -> None:
        if not tasks_by_element and not self._judge.has_every_value:
            return
        judge, answer = self._judge, self._answer
        fresh = {
            e: answer if answer and answer.asked_at >= self._news_at.get(e, 0) else None
            for e in tasks_by_element
        }
        judge.judge(tasks_by_element, fresh)
        verdicts = {element: judge.verdicts[element] for element in tasks_by_element}
        unended = (element for element, verdict in judge.verdicts.items() if not verdict.final)
        still_open = set() if judge.has_every_end else set(unended)
        # The set is replaced only if it changes, because the back end then has to work out what to ask.
        if still_open != self._open:
            if (
                self._scheduler_log.is_stranded
            ):  # This client may have to fill the places that have come free.
                self.answer_needed_after = time.monotonic()
            self._open = frozenset(still_open)
        self._without_job -= verdicts.keys()
        self._without_job.update(e for e, verdict in verdicts.items() if verdict.reason == NOT_SUBMITTED)
        for element in (e for e, verdict in verdicts.items() if verdict.provisional):
            self.answer_needed_after = max(self.answer_needed_after, self._news_at[element])
        with contextlib.suppress(OSError):  # Where the folder cannot be written, this process still knows.
            ends, judge.new_ends = judge.new_ends, {}
            self._scheduler_log.add_ends(ends)
        reasons = {verdict.reason for verdict in verdicts.values() if verdict.reason}
        has_started = bool(self._attempt_log.starts or self._attempt_log.spans.all)
        self._reasons.warn_of(reasons, self._scheduler_log.jobs, any_has_started=has_started)
