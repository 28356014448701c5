"""Keeps the state of one submission's tasks current.

    the back end's answer, then the folder's files -> evidence -> state.decide -> a verdict for each task

The order matters. Files are read after the answer was asked for, so a job that the answer calls ended has
shown all that it wrote. For the same reason an answer is not used for an element whose files are newer.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from ...errors import PickleSubmitError, warn
from ...picklerunner.protocol import BY_HAND
from ...picklerunner.records import Record
from ..backends.base import Answer, Backend
from ..backends.local.backend import LocalBackend
from ..backends.slurm.backend import SlurmBackend
from ..backends.ssh.backend import SshBackend
from ..backends.ssh.untrusted import UntrustedBackend
from ..settings import settings
from ..state import NOT_SUBMITTED, Cause, Evidence, State, Verdict, decide, decide_packed
from ..store import transactions
from ..store.attempt_log import AttemptLog, count_of, is_damaged, latest_of
from ..store.descriptions import Submission, is_copy
from ..store.inputs import Inputs
from ..store.scheduler_log import End, Job, SchedulerLog, end_now
from .evidence import gather_evidence, packed_task_state
from .pending_reasons import PendingReasons
from .snapshots import ElementSnapshot, SubmissionSnapshot, TaskSnapshot

_DONE = decide(Evidence(stored=True))
_DAMAGED = Verdict(State.FAILED, Cause.DAMAGED)
_CANCELLED = Verdict(State.CANCELLED, Cause.CANCELLED)
# Sweeps that are opened together can share one query, if it is this recent.
_SECONDS_STILL_RECENT = 2.0


def backend_for(submission: Submission, scheduler_log: SchedulerLog) -> Backend:
    if submission.backend == "local":
        return LocalBackend(submission, scheduler_log)
    return (SshBackend if "host" in submission.options else SlurmBackend)(submission, scheduler_log)


class SubmissionTracker:
    """Only its ``SweepTracker`` calls it, and holds a lock meanwhile."""

    def __init__(self, submission: Submission, require_trust: Callable[[], None]) -> None:
        self.submission = submission
        # The scheduler is asked at once about what happened before this, then less and less often.
        self.answer_needed_after = time.monotonic()
        self._require_trust = require_trust
        self._scheduler_log = SchedulerLog(submission.folder)
        self._attempt_log = AttemptLog(submission)
        self.backend = self._guarded_backend()
        self._reasons = PendingReasons(submission.options)
        self._inputs = Inputs(submission)
        self._element_of = {t: e for e, tasks in submission.tasks_by_element.items() for t in tasks}
        # These go into the snapshots.
        self._tasks = dict.fromkeys(self._element_of, TaskSnapshot(Verdict(State.PENDING)))
        self._elements = dict.fromkeys(submission.tasks_by_element, ElementSnapshot())
        self._ended: list[int] = []
        self._published: SubmissionSnapshot | None = None
        self._is_changed = True
        # By element: its tasks that have no value, its last verdict, and when its files last changed.
        self._unstored = {element: set(tasks) for element, tasks in submission.tasks_by_element.items()}
        self._last_judged: dict[int, tuple[Verdict, int]] = {}
        self._news_at: dict[int, float] = {}
        # Elements that have not ended; that wait for late files; and that no job is known to have.
        self._open: frozenset[int] = frozenset()
        self._in_grace: set[int] = set()
        self._without_job: set[int] = set()
        self._rejected: dict[int, Record] = {}
        self._new_ends: dict[int, End] = {}
        self._answer: Answer | None = None
        self._asked_once = self._was_interrupted = self._submitter_has_ended = False

    def _guarded_backend(self) -> Backend:
        if self.submission.backend != "local" and "host" in self.submission.options:
            try:
                self._require_trust()
            except PickleSubmitError as refusal:
                return UntrustedBackend(refusal)
        return backend_for(self.submission, self._scheduler_log)

    def snapshot(self) -> SubmissionSnapshot:
        """The large tables are copied only if they have changed since the last one."""
        last = None if self._is_changed else self._published
        self._published = SubmissionSnapshot(
            submission=self.submission,
            inputs=self._inputs,
            element_of=self._element_of,
            tasks=last.tasks if last else self._tasks.copy(),
            elements=last.elements if last else self._elements.copy(),
            job_ids=tuple(self._scheduler_log.jobs),
            is_answered=self._answer is not None,
            left_unqueued=self._left_unqueued(),
            ended=self._ended,
            ended_count=len(self._ended),
            imported=self._attempt_log.imported,
            has_had_children=self._attempt_log.has_had_children,
        )
        self._is_changed = False
        return self._published

    def refresh(self, patience: float) -> None:
        """``patience`` is how long to wait for the scheduler, if a query is due."""
        if not self._asked_once:
            self.answer_needed_after = max(self.answer_needed_after, time.monotonic() - _SECONDS_STILL_RECENT)
        self._absorb()
        if self._without_job and not self._submitter_has_ended and self._has_submitter_ended():
            self._submitter_has_ended = True
            self.recheck_unqueued()
        # Even a failed element is asked about once: its script may have been queued again by hand.
        if self._open or (self._unstored and not self._asked_once):
            self.backend.ask(self._open, self.answer_needed_after, patience)
            if self.backend.answer() is not self._answer:
                self._absorb()
        self._asked_once = True

    def recheck_unqueued(self) -> None:
        """A job may have been queued since the scheduler last said that there was none."""
        if self._without_job:
            self.answer_needed_after = time.monotonic()

    def cancel(self, tasks: list[int]) -> None:
        """For tasks that have not ended. An element goes only when none of its tasks is left to run."""
        chosen = set(tasks)
        touched = {self._element_of[task] for task in tasks}
        whole = {e for e in touched if all(t in chosen or self._has_ended(t) for t in self._unstored[e])}
        if whole:
            self._end_jobs(whole)
        # One more attempt than is known, since one may have been starting at that moment.
        described = {element: self._describe(element) for element in whole}
        ends = {
            e: end_now("CANCELLED", each.job_id, count_of(each.attempts) + 1) for e, each in described.items()
        }
        # The runner is told of a task whose element goes on, or whose job may yet arrive.
        unreached = touched - whole if self.submission.by_hand else touched - (whole - self._without_job)
        try:
            self._scheduler_log.add_ends(ends, patient=True)
            if barred := [task for task in tasks if self._element_of[task] in unreached]:
                self._write_cancel_note(barred)
        except OSError as error:
            raise PickleSubmitError(
                f"Could not note the cancellation: {error}\nSome tasks may still run. Try again."
            ) from None
        self._judge({element: self._unstored[element] for element in touched})

    def cancel_presumed_ended(self, tasks: Iterable[int], causes: Collection[Cause]) -> None:
        """That a job is lost or cancelled is only our belief, and a wrong one must not leave it running."""
        doubted = {self._element_of[task] for task in tasks if self._tasks[task].verdict.cause in causes}
        if elements := [e for e in doubted if all(map(self._has_ended, self._unstored[e]))]:
            try:
                self._end_jobs(elements)
            except PickleSubmitError as error:
                warn(f"Some tasks seem to have ended, but that could not be made sure of. {error}")

    def cancel_earlier_jobs(self, tasks: list[int]) -> None:
        self.cancel_presumed_ended(tasks, [Cause.LOST])
        self.cancel([task for task in tasks if not self._has_ended(task)])

    def reject(self, task: int, record: Record) -> None:
        if record in self._attempt_log.values.get(task, ()):
            self._scheduler_log.add_damaged(task)
            self._disown(task, record)

    def _disown(self, task: int, record: Record) -> None:
        element = self._element_of[task]
        del self._attempt_log.values[task]
        self._rejected[task] = record
        self._unstored.setdefault(element, set()).add(task)
        self._judge({element: {task}})

    def _end_jobs(self, elements: Collection[int]) -> None:
        self._require_trust()  # Somebody else's folder could name any job of this user's.
        if not is_copy(self.submission):
            self.backend.cancel(elements)

    def _write_cancel_note(self, tasks: list[int]) -> None:
        if not is_copy(self.submission):
            self.backend.send_cancel_note(tasks)
        self._scheduler_log.add_cancelled(tasks)

    def _has_ended(self, task: int) -> bool:
        return self._tasks[task].verdict.final

    def _has_submitter_ended(self) -> bool:
        if phase := transactions.phase_after_recovery(self.submission.folder):
            return phase not in transactions.UNDER_WAY
        # The first release did not say when it had finished.
        return self.submission.by_hand or time.time() - self.submission.created > settings.grace

    def _left_unqueued(self) -> frozenset[int]:
        answer = self._answer
        if not (self._submitter_has_ended and answer and answer.asked_at >= self.answer_needed_after):
            return frozenset()
        return frozenset(filter(answer.status_of, self._without_job))

    def _absorb(self) -> None:
        answer = self.backend.answer()
        # After an error of the file system, what had been read until then has yet to be judged.
        was_interrupted, self._was_interrupted = self._was_interrupted, True
        must_judge_all = (
            self._scheduler_log.read_new() or was_interrupted or not (self._asked_once or self._last_judged)
        )
        news = self._attempt_log.read_new()
        now = time.monotonic() if self._asked_once else self.answer_needed_after
        self._news_at.update(dict.fromkeys(self._unstored if was_interrupted else news, now))
        if self.submission.by_hand and not self._scheduler_log.jobs:
            self._adopt_job_from_markers(news)
        stale = self._unstored if answer is not self._answer else self._in_grace
        self._answer = answer
        if must_judge_all:
            self._judge({**dict.fromkeys(self._elements, ()), **self._unstored})
        else:
            self._judge({**dict.fromkeys(stale, ()), **news})
        self._check_values_said_to_be_damaged()
        self._was_interrupted = False

    def _check_values_said_to_be_damaged(self) -> None:
        """The note is not taken on trust, since the file may have been restored."""
        for task in self._scheduler_log.damaged & self._attempt_log.values.keys():
            if record := next(filter(is_damaged, self._attempt_log.values[task]), None):
                self._disown(task, record)
            self._scheduler_log.damaged.discard(task)

    def _adopt_job_from_markers(self, elements: Collection[int]) -> None:
        for element in elements:
            array, _, index = (self._describe(element).job_id or "").rpartition("_")
            if index == str(element):
                self._scheduler_log.add_job(Job(array, None, 0, max(self.submission.tasks_by_element)))
                return

    def _describe(self, element: int) -> ElementSnapshot:
        job, attempts = self._scheduler_log.job_of(element), self._attempt_log.attempts(element)
        job_id = job and job.id_of(element)
        if not job and (attempt := latest_of(attempts)) and attempt.marker and attempt.marker.job != BY_HAND:
            job_id = attempt.marker.job
        return ElementSnapshot(job, job_id, attempts, self._scheduler_log.ends.get(element))

    def _judge(self, tasks_by_element: Mapping[int, Iterable[int]]) -> None:
        """Judge each element, and the given tasks of it; or all of its tasks, if its own verdict changes."""
        verdicts = {
            element: self._judge_element(element, tasks) for element, tasks in tasks_by_element.items()
        }
        self._is_changed |= bool(verdicts)
        ended = {element for element, verdict in verdicts.items() if verdict.final}
        # The set is replaced only if it changes, because the back end then has to work out what to ask.
        if (still_open := (self._open | verdicts.keys()) - ended) != self._open:
            self._open = frozenset(still_open)
        with contextlib.suppress(OSError):  # Where the folder cannot be written, this process still knows.
            ends, self._new_ends = self._new_ends, {}
            self._scheduler_log.add_ends(ends)
        reasons = {verdict.reason for verdict in verdicts.values() if verdict.reason}
        self._reasons.warn_of(
            reasons, self._scheduler_log.jobs, any_has_started=bool(self._attempt_log.starts)
        )

    def _judge_element(self, element: int, tasks: Iterable[int]) -> Verdict:
        log = self._attempt_log
        self._in_grace.discard(element)
        self._elements[element] = described = self._describe(element)
        unstored = self._unstored.get(element, set())
        touched = unstored.intersection(tasks)
        stored = sorted(task for task in touched if task in log.values)
        self._tasks.update((t, TaskSnapshot(_DONE, log.starts.get(t), log.values[t])) for t in stored)
        self._ended += stored
        unstored.difference_update(stored)
        if not unstored:
            self._unstored.pop(element, None)
            self._without_job.discard(element)
            return _DONE

        is_fresh = self._answer and self._answer.asked_at >= self._news_at.get(element, 0.0)
        evidence, in_grace, new_end, forgiven = gather_evidence(
            self.submission, element, described, self._answer if is_fresh else None
        )
        verdict = decide(evidence)
        is_new = (verdict, forgiven) != self._last_judged.get(element)
        self._last_judged[element] = verdict, forgiven
        self._judge_tasks(sorted(unstored if is_new else touched & unstored), described, verdict, forgiven)
        _keep(self._in_grace, element, in_grace and not verdict.final)
        _keep(self._without_job, element, verdict.reason == NOT_SUBMITTED)
        if new_end:
            self._new_ends[element], self._elements[element] = new_end, described._replace(end=new_end)
        if verdict.provisional:
            self.answer_needed_after = max(self.answer_needed_after, self._news_at[element])
        return verdict

    def _judge_tasks(
        self, tasks: list[int], element: ElementSnapshot, verdict: Verdict, forgiven: int
    ) -> None:
        log, attempt, cancelled = (
            self._attempt_log,
            latest_of(element.attempts),
            self._scheduler_log.cancelled,
        )
        # Most tasks of a packed element have left no trace yet, and one snapshot serves for all of those.
        untouched: dict[Verdict, TaskSnapshot] = {}
        for task in tasks:
            own, failure, damaged = verdict, log.failures.get(task), self._rejected.get(task)
            if damaged:
                own = _DAMAGED
            elif self.submission.packed:
                own = decide_packed(verdict, packed_task_state(task, failure, attempt, cancelled, forgiven))
            elif verdict.final and task in cancelled:  # A late job has found the note, and has given up.
                own = _CANCELLED
            if own.final and own != self._tasks[task].verdict:
                self._ended.append(task)
            if task in log.starts or failure or damaged:
                self._tasks[task] = TaskSnapshot(
                    own, log.starts.get(task), (), log.errors.get(task), failure, damaged
                )
            else:
                self._tasks[task] = untouched.get(own) or untouched.setdefault(own, TaskSnapshot(own))


def _keep(members: set[int], element: int, wanted: bool) -> None:
    if wanted:
        members.add(element)
    else:
        members.discard(element)
