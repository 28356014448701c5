"""Stopping tasks of one submission: ending the jobs that have nothing else to run, and telling the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ...errors import PickleSubmitError, SubmitError, Unreachable, warn
from ...picklerunner.format.records import Chunks
from ..backends.base import Backend
from ..backends.slurm.backend import SlurmBackend
from ..feeding import keeper_job
from ..scheduler.replies import runs_of
from ..state import NOT_SUBMITTED, Cause, State
from ..store.attempt_log import count_of, latest_of
from ..store.descriptions import Submission, is_copy
from ..store.scheduler_log import SchedulerLog, blocked_note, cancel_note, end_now, prune_note
from .judge import Judge


@dataclass
class Canceller:
    _submission: Submission
    _judge: Judge
    _scheduler_log: SchedulerLog
    _backend: Backend
    _require_trust: Callable[[], None]
    _judge_all: Callable[[], None]

    def cancel(self, tasks: list[int], *, must_note: bool = True) -> None:
        """For tasks that have not ended. An element goes only when nothing is left for it to run.

        A sweep that is about to be deleted can do without a note that cannot be written.
        """
        whole = self._left_with_nothing(set(tasks))
        # The runner is told of a task whose element goes on, or whose job may yet arrive.
        reached = set() if self._scheduler_log.feeding else whole - self._may_arrive_late(whole)
        barred = (
            [task for task in tasks if not reached.issuperset(self._able_to_run(task))] if reached else tasks
        )
        # A keeper would fill the places that come free, so in a fed sweep the note goes first.
        is_first = barred and self._scheduler_log.feeding
        trouble = self._write_cancel_note(barred) if is_first else None
        if whole:
            self._end_jobs(whole)
        # One more attempt than is known, since one may have been starting at that moment.
        described = {element: self._judge.describe(element) for element in whole}
        ends = {
            element: end_now("CANCELLED", snapshot.job_id, count_of(snapshot.attempts) + 1)
            for element, snapshot in described.items()
        }
        try:
            self._scheduler_log.add_ends(ends, urgent=True)
        except OSError as error:
            if not (self._write_flags("tasks", tasks) and self._write_flags("elements", whole)):
                trouble = error
        if trouble := trouble or (self._write_cancel_note(barred) if barred and not is_first else None):
            if must_note:
                raise PickleSubmitError(
                    f"Could not note the cancellation: {trouble}\nSome tasks may still run. Try again."
                )
            self._scheduler_log.cancelled.update(tasks)
        if tasks or whole:
            self._judge_all()

    def block(self, reasons: Mapping[int, str]) -> None:
        """Cancel followers whose inputs have failed. Each comes with words that name the input."""
        if trouble := self._write_note(blocked_note(reasons)):
            raise trouble
        self.cancel(sorted(reasons))

    def cancel_presumed_ended(self, tasks: Iterable[int], causes: Collection[Cause]) -> None:
        """That a job is lost or cancelled is only our belief, and a wrong one must not leave it running."""
        table = self._judge.table
        doubted = {table.element_of(task) for task in tasks if table.verdict(task).cause in causes}
        if elements := [element for element in doubted if self._judge.verdicts[element].cause]:
            try:
                self._end_jobs(elements)
            except PickleSubmitError as error:
                warn(f"Some tasks seem to have ended, but that could not be made sure of. {error}")

    def cancel_earlier_jobs(self, tasks: list[int]) -> None:
        self.cancel_presumed_ended(tasks, [Cause.LOST])
        table = self._judge.table
        if live := [task for task in tasks if not table.verdict(task).final]:
            self.cancel(live)
        # A task that no element has started is still in its run, where one that comes back would find it.
        unstarted = [task for task in tasks if self._submission.shares_tasks and not table[task].start]
        is_unbarred = not self._scheduler_log.cancelled.issuperset(unstarted)
        if is_unbarred and (trouble := self._write_cancel_note(unstarted)):
            raise trouble

    def prune(self, tasks: list[int]) -> None:
        self._require_trust()
        if trouble := self._write_note(prune_note(tasks)):
            raise PickleSubmitError(f"Could not note the pruning: {trouble}\nThe tasks go on. Try again.")

    def dismiss_keeper(self) -> None:
        if isinstance(self._backend, SlurmBackend) and not is_copy(self._submission):
            keeper_job.dismiss_all(self._submission)

    def _able_to_run(self, task: int) -> Collection[int]:
        element = self._judge.table.element_of(task)
        is_anybodys = self._submission.shares_tasks and not self._judge.as_rerun(element)
        return self._submission.tasks_by_element.keys() if is_anybodys else (element,)

    def _left_with_nothing(self, cancelled: set[int]) -> set[int]:
        """The elements that would have no task to run once these are cancelled."""
        judge, tasks_by_element = self._judge, self._submission.tasks_by_element

        def are_over(tasks: Iterable[int]) -> bool:
            return all(task in cancelled or judge.table.verdict(task).final for task in tasks)

        touched = set(map(judge.table.element_of, cancelled))
        if not self._submission.shares_tasks:
            return {element for element in touched if are_over(tasks_by_element[element])}
        reruns = set(filter(judge.as_rerun, touched))
        if not are_over(judge.table):
            return reruns
        # If nothing is cancelled, an element that runs is about to end by itself.
        states = (State.PENDING, State.RUNNING) if cancelled else (State.PENDING,)
        return reruns | {
            element
            for element in tasks_by_element
            if judge.verdicts[element].state in states and not self._is_finishing(element)
        }

    def _is_finishing(self, element: int) -> bool:
        """A task of it that has ended is still saving. The note stops the element's other tasks."""
        attempt = latest_of(self._judge.elements[element].attempts)
        return bool(attempt and attempt.finishing) and self._judge.verdicts[element].state is State.RUNNING

    def _may_arrive_late(self, elements: set[int]) -> set[int]:
        return (
            set()
            if self._submission.by_hand
            else {e for e in elements if self._judge.verdicts[e].reason == NOT_SUBMITTED}
        )

    def _end_jobs(self, elements: Collection[int]) -> None:
        self._require_trust()  # Somebody else's folder could name any job of this user's.
        if not is_copy(self._submission):
            self._backend.cancel(elements)

    def _write_cancel_note(self, tasks: list[int]) -> Exception | None:
        trouble = self._write_note(cancel_note(tasks))
        return None if trouble and self._write_flags("tasks", tasks) else trouble

    def _write_flags(self, what: str, numbers: Iterable[int]) -> bool:
        """Empty files take the place of a note for which the disk has no room. Returns whether they do."""
        flags = [self._submission.folder.cancel_flag(what, first, last) for first, last in runs_of(numbers)]
        try:
            self._submission.folder.nodes.stat()  # A release that made no such folder heeds no flags.
            if not is_copy(self._submission):
                self._backend.send_flags(flags)
            for flag in flags:
                flag.touch()
            self._scheduler_log.read_new()
        except (OSError, SubmitError):
            return False
        return True

    def _write_note(self, note: Chunks) -> Exception | None:
        try:
            if not is_copy(self._submission):
                self._backend.send_note(note)
            self._scheduler_log.publish(note)
        except Unreachable:
            raise
        except (OSError, SubmitError) as error:
            return error
        return None
