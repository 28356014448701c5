"""The live state of one submission's tasks.

    back end's answer, then the folder's files -> witness -> state.decide -> a verdict for each task

The order matters. Files are read after the answer was asked, so a job that the answer calls ended has shown
all that it wrote; and an answer is not used for an element whose files have changed since it was asked.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from ...errors import PickleSubmitError, warn
from ...picklerunner.protocol import BY_HAND
from ...picklerunner.records import Record, read_all
from ..backends.base import Answer, Backend
from ..backends.local.backend import LocalBackend
from ..backends.slurm.backend import SlurmBackend
from ..backends.ssh.backend import SshBackend
from ..backends.ssh.untrusted import UntrustedBackend
from ..settings import settings
from ..state import NOT_SUBMITTED, Cause, Evidence, State, Verdict, decide, decide_packed
from ..store.attempt_log import AttemptLog
from ..store.descriptions import Submission
from ..store.scheduler_log import End, Job, SchedulerLog, end_now
from .evidence import Witness
from .pending_reasons import PendingReasons

_DONE = decide(Evidence(stored=True))
# Sweeps that are opened together can share one query, if it is this recent.
_SECONDS_STILL_RECENT = 2.0


def backend_for(submission: Submission, notes: SchedulerLog) -> Backend:
    if submission.backend == "local":
        return LocalBackend(submission, notes)
    return (SshBackend if "host" in submission.options else SlurmBackend)(submission, notes)


def _guarded_backend(
    submission: Submission, notes: SchedulerLog, require_trust: Callable[[], None]
) -> Backend:
    if submission.backend != "local" and "host" in submission.options:
        try:
            require_trust()
        except PickleSubmitError as refusal:
            return UntrustedBackend(refusal)
    return backend_for(submission, notes)


class SubmissionTracker:
    """Not thread-safe: the tracker that owns it holds a lock."""

    def __init__(self, submission: Submission, require_trust: Callable[[], None]) -> None:
        self.submission = submission
        self.notes = SchedulerLog(submission.folder)
        self.attempt_log = AttemptLog(submission)
        self.witness = Witness(submission, self.attempt_log, self.notes)
        self.backend = _guarded_backend(submission, self.notes, require_trust)
        self.element_of = {
            t: element for element, tasks in submission.tasks_by_element.items() for t in tasks
        }
        self.verdicts = dict.fromkeys(self.element_of, Verdict(State.PENDING))
        # Each task is added when it ends, so that a wait need look only at what is new.
        self.ended: list[int] = []
        # The scheduler is asked at once about what happened before this, then less and less often.
        self.curious_since = time.monotonic()
        self._last_judged: dict[int, tuple[Verdict, int]] = {}
        self._unstored = {element: set(tasks) for element, tasks in submission.tasks_by_element.items()}
        self._inputs: dict[int, Record] = {}
        self._answer: Answer | None = None
        self._asked_once = False
        self._was_interrupted = False
        self._open: frozenset[int] = frozenset()
        self._in_grace: set[int] = set()
        self._unsubmitted: set[int] = set()
        self._news_at: dict[int, float] = {}
        self._new_ends: dict[int, End] = {}
        self._reasons = PendingReasons(submission.options)

    def refresh(self, patience: float) -> None:
        """``patience`` is how long to wait for the scheduler, if a query is due."""
        if not self._asked_once:
            self.curious_since = max(self.curious_since, time.monotonic() - _SECONDS_STILL_RECENT)
        self._absorb()
        # Even a failed element is asked about once: its script may have been queued again by hand.
        if self._open or (self._unstored and not self._asked_once):
            self.backend.ask(self._open, self.curious_since, patience)
            if self.backend.answer() is not self._answer:
                self._absorb()
        self._asked_once = True

    def doubt_old_answers(self) -> None:
        self.curious_since = time.monotonic()

    @property
    def has_unsubmitted(self) -> bool:
        return bool(self._unsubmitted)

    def never_submitted(self, task: int) -> bool:
        """Whether it is certain that no job will run the task."""
        if self.element_of[task] not in self._unsubmitted:
            return False
        answer = self._answer
        answered = answer and answer.asked_at >= self.curious_since and answer.listing(self.element_of[task])
        # Another client may be between writing the folder and calling sbatch.
        settled = self.submission.by_hand or time.time() - self.submission.created > settings.grace
        return bool(answered) and settled

    def job_id(self, element: int) -> str | None:
        job, attempt = self.notes.job_of(element), self.attempt_log.latest(element)
        if job:
            return job.id_of(element)
        return attempt.marker.job if attempt and attempt.marker and attempt.marker.job != BY_HAND else None

    def attempts(self, task: int) -> int:
        if self.submission.packed:
            return len(self.attempt_log.starts_of(task))
        if (
            task in self.attempt_log.values and task in self.attempt_log.starts
        ):  # Later attempts only skipped it.
            return self.attempt_log.starts[task].attempt.number + 1
        return self.attempt_log.attempt_count(self.element_of[task])

    def input(self, task: int) -> Record:
        if task not in self._inputs:
            path = self.submission.folder.input(self.element_of[task])
            self._inputs.update((record.number, record) for record in read_all(path))
        return self._inputs[task]

    def cancel(self, tasks: list[int]) -> None:
        """For tasks that have not ended. An element goes only when none of its tasks is left to run."""
        chosen = set(tasks)
        touched = {self.element_of[task] for task in tasks}
        whole = {e for e in touched if all(t in chosen or self.verdicts[t].final for t in self._unstored[e])}
        if whole:
            self.backend.cancel(whole)
        # One more attempt than is known, since one may have been starting at that moment.
        ends = {e: end_now("CANCELLED", self.job_id(e), self.attempt_log.attempt_count(e) + 1) for e in whole}
        try:
            self.notes.add_ends(ends, patient=True)
            if singly := [task for task in tasks if self.element_of[task] not in whole]:
                self.backend.cancel_packed(singly)
                self.notes.add_cancelled(singly)
        except OSError as error:
            raise PickleSubmitError(
                f"Could not note the cancellation: {error}\nSome tasks may still run. Try again."
            ) from None
        self._judge({element: self._unstored[element] for element in touched})

    def cancel_presumed_ended(self, tasks: Iterable[int], causes: Collection[Cause]) -> None:
        """That a job is lost or cancelled is only our belief, and a wrong one must not leave it running."""
        doubted = {self.element_of[task] for task in tasks if self.verdicts[task].cause in causes}
        if elements := [e for e in doubted if all(self.verdicts[task].final for task in self._unstored[e])]:
            try:
                self.backend.cancel(elements)
            except PickleSubmitError as error:
                warn(f"Some tasks seem to have ended, but that could not be made sure of. {error}")

    def reject(self, task: int, record: Record) -> None:
        element = self.element_of[task]
        self.attempt_log.reject(task, record)
        self._unstored.setdefault(element, set()).add(task)
        self._judge({element: {task}})

    def _absorb(self) -> None:
        answer = self.backend.answer()
        # After an error of the file system, what had been read until then has yet to be judged.
        resumes, self._was_interrupted = self._was_interrupted, True
        noted = self.notes.read_new() or resumes or not (self._asked_once or self._last_judged)
        news = self.attempt_log.read_new()
        now = time.monotonic() if self._asked_once else self.curious_since
        self._news_at.update(dict.fromkeys(self._unstored if resumes else news, now))
        if self.submission.by_hand and not self.notes.jobs:
            self._adopt_job_from_markers(news)
        stale = self._unstored if answer is not self._answer else self._in_grace
        self._answer = answer
        self._judge({**dict.fromkeys(stale, ()), **news, **(self._unstored if noted else {})})
        self._was_interrupted = False

    def _adopt_job_from_markers(self, elements: Collection[int]) -> None:
        for element in elements:
            array, _, index = (self.job_id(element) or "").rpartition("_")
            if index == str(element):
                self.notes.add_job(Job(array, None, 0, max(self.submission.tasks_by_element)))
                return

    def _judge(self, tasks_by_element: Mapping[int, Iterable[int]]) -> None:
        """Judge each element, and the given tasks of it; or all of its tasks, if its own verdict changes."""
        verdicts = {
            element: self._judge_element(element, tasks) for element, tasks in tasks_by_element.items()
        }
        is_open = {element: not verdict.final for element, verdict in verdicts.items()}
        reasons = {verdict.reason for verdict in verdicts.values() if verdict.reason}
        if changed := {element for element in is_open if is_open[element] != (element in self._open)}:
            self._open ^= changed
        with contextlib.suppress(OSError):  # Someone else's folder, or a full disk: only memory suffers.
            ends, self._new_ends = self._new_ends, {}
            self.notes.add_ends(ends)
        self._reasons.warn_of(reasons, self.notes.jobs, any_has_started=bool(self.attempt_log.starts))

    def _judge_element(self, element: int, tasks: Iterable[int]) -> Verdict:
        self._in_grace.discard(element)
        unstored = self._unstored.get(element, set())
        touched = unstored.intersection(tasks)
        stored = sorted(task for task in touched if task in self.attempt_log.values)
        self.verdicts.update(dict.fromkeys(stored, _DONE))
        self.ended += stored
        unstored.difference_update(stored)
        if not unstored:
            self._unstored.pop(element, None)
            self._unsubmitted.discard(element)
            return _DONE

        is_fresh = self._answer and self._answer.asked_at >= self._news_at.get(element, 0.0)
        evidence, in_grace, new_end, forgiven = self.witness.gather_evidence(
            element, self._answer if is_fresh else None
        )
        verdict, attempt = decide(evidence), self.attempt_log.latest(element)
        changed = (verdict, forgiven) != self._last_judged.get(element)
        self._last_judged[element] = verdict, forgiven
        for task in sorted(unstored if changed else touched & unstored):
            own = verdict
            if task in self.attempt_log.rejected:
                own = Verdict(State.FAILED, Cause.DAMAGED)
            elif self.submission.packed:
                own = decide_packed(verdict, self.witness.turn(task, attempt, forgiven))
            if own.final and own != self.verdicts[task]:
                self.ended.append(task)
            self.verdicts[task] = own
        _keep(self._in_grace, element, in_grace and not verdict.final)
        _keep(self._unsubmitted, element, verdict.reason == NOT_SUBMITTED)
        if new_end:
            self._new_ends[element] = new_end
        if verdict.provisional:
            self.curious_since = max(self.curious_since, self._news_at[element])
        return verdict


def _keep(members: set[int], element: int, wanted: bool) -> None:
    if wanted:
        members.add(element)
    else:
        members.discard(element)
