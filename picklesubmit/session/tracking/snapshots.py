"""What is known of a sweep at one moment. Nothing here changes, so any thread may read it without a lock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...options.allowances import Allowance
from ...picklerunner.format.layout import SweepFolder
from ...picklerunner.format.records import Record
from ..compare.used_files import Usage
from ..state import Cause, State, Verdict
from ..store.attempt_log import Attempt, Start, count_of, starts_until
from ..store.descriptions import Manifest, Submission
from ..store.inputs import Inputs
from ..store.output import LogSlice, Stream
from ..store.reports import Reports
from ..store.scheduler_log import End, Job
from .task_table import TaskSnapshot, TaskTable


class ElementSnapshot(NamedTuple):
    job: Job | None = None
    # As Slurm's commands take it.
    job_id: str | None = None
    attempts: tuple[Attempt, ...] = ()
    end: End | None = None
    # These two are only for an element that has run out and was allowed more, or that Slurm would not queue.
    allowance: Allowance | None = None
    refusal: str | None = None

    @property
    def current_attempts(self) -> tuple[Attempt, ...]:
        """Without those that ran out before it was allowed more."""
        first = self.allowance.first_attempt if self.allowance else 0
        return (
            tuple(attempt for attempt in self.attempts if attempt.number >= first) if first else self.attempts
        )


class SubmissionSnapshot(NamedTuple):
    submission: Submission
    inputs: Inputs
    reports: Reports
    tasks: TaskTable
    elements: Mapping[int, ElementSnapshot]
    job_ids: tuple[str, ...] = ()
    # The back end has said how the elements stand.
    is_answered: bool = False
    # More jobs may yet be queued for it.
    is_fed: bool = False
    # The elements that no job has, though the client that was to queue them has finished or died.
    left_unqueued: frozenset[int] = frozenset()
    # The tasks in the order in which they ended. Later snapshots share the list, so only so many count here.
    ended: Sequence[int] = ()
    ended_count: int = 0
    # As for ``AttemptLog``. It is only added to, so later snapshots share it.
    telling_outcomes: Mapping[tuple[int, int, int], Sequence[Record]] = {}
    # How many of its tasks have stored a value.
    value_count: int = 0
    # The tasks that ``sweep.prune`` has named.
    pruned_by_hand: frozenset[int] = frozenset()
    # As for ``AttemptLog``. Later snapshots share it, so it may be ahead of this one.
    choices: Mapping[int, Record] = {}
    # As for ``SchedulerLog``.
    halt: Mapping[str, str] = {}
    blocked: Mapping[int, str] = {}

    def element(self, task: int) -> ElementSnapshot:
        return self.elements[self.tasks.element_of(task)]

    def input(self, task: int) -> Record:
        return self.inputs.of(self.tasks.initial_element(task), task)

    def attempts(self, task: int) -> int:
        own = self.tasks[task]
        if self.submission.packed:
            return len(starts_until(own.start))
        if own.values and own.start:  # Later attempts only skipped it.
            return own.start.attempt + 1
        return 0 if own.verdict.cause is Cause.HALTED else count_of(self.element(task).attempts)

    def has_told_imports(self, task: int) -> bool:
        """A task tells with its value or its error. The runners of earlier releases never do."""
        own, attempts = self.tasks[task], self.element(task).attempts
        if not self.telling_outcomes or not own.verdict.final:
            return False
        if any(attempt.damaged_files for attempt in attempts):
            return False
        return bool(own.values or own.error or (attempts and attempts[-1].errors))

    def outcomes_telling_of(self, task: int) -> Iterator[Record]:
        """Those that the task's processes had stored by the time that it ended. Imports outlast a task."""
        for start in starts_until(self.tasks[task].start):
            end = start.following[0].payload_offset if start.following else math.inf
            for writer in [start.writer] if self.submission.packed else range(self.submission.ranks):
                told = self.telling_outcomes.get((start.element, start.attempt, writer), ())
                yield from (record for record in told if record.payload_offset < end)

    def log_slices(self, task: int, stream: Stream, rank: int) -> list[LogSlice]:
        """One for each start of a packed task, oldest first. The last may be open-ended."""
        name = self.submission.folder.stdout if stream == "stdout" else self.submission.folder.stderr
        if not self.submission.packed:
            return [LogSlice(name(self.tasks.element_of(task), rank))] if self.element(task).attempts else []
        side = 0 if stream == "stdout" else 1
        starts = sorted(starts_until(self.tasks[task].start), key=lambda start: start.record.facts["time"])
        return [
            LogSlice(name(start.element, start.writer), offsets[side], self._next_offset(start, side))
            for start in starts
            if rank == 0 and (offsets := start.record.facts["logs"])
        ]

    def _next_offset(self, start: Start, side: int) -> int | None:
        attempts = self.elements[start.element].attempts
        later = (own.first_starts.get(start.writer) for own in attempts if own.number > start.attempt)
        for record in (*start.following, *later):
            if record and (offsets := record.facts["logs"]):
                return int(offsets[side])
        return None

    def ended_since(self, earlier: SubmissionSnapshot | None) -> Sequence[int]:
        first = earlier.ended_count if earlier and earlier.ended is self.ended else 0
        return self.ended[first : self.ended_count]


class SweepSnapshot(NamedTuple):
    folder: SweepFolder
    manifest: Manifest
    # By number, oldest first.
    submissions: Mapping[int, SubmissionSnapshot]
    # For every task, hidden ones included, the number of the latest submission that has it.
    owners: Mapping[int, int]
    # The tasks that are shown, in their order.
    rows: Sequence[int]
    # The lowest submission number and task id that have never been used.
    next_number: int
    next_task: int
    # The folder has passed ``require_trust``, or the user has vouched for it.
    is_trusted: bool

    @property
    def roles(self) -> list[str]:
        """By task id, which is the component's number."""
        return self.submissions[0].submission.roles

    @property
    def latest(self) -> Submission:
        return self.submissions[max(self.submissions)].submission

    def owner(self, task: int) -> SubmissionSnapshot:
        return self.submissions[self.owners[task]]

    def task(self, task: int) -> TaskSnapshot:
        return self.submissions[self.owners[task]].tasks[task]

    def verdict(self, task: int) -> Verdict:
        return self.submissions[self.owners[task]].tasks.verdict(task)

    def place_of(self, task: int) -> tuple[int, int]:
        """The numbers of its submission and of its element."""
        return self.owners[task], self.owner(task).tasks.element_of(task)

    def verdicts(self) -> list[Verdict]:
        """One for each row."""
        return list(map(self.verdict, self.rows))

    def verdict_counts(self) -> Counter[Verdict]:
        """Of the rows. Unless a task is hidden or was retried, that needs no look at each."""
        tables = [submission.tasks for submission in self.submissions.values()]
        if sum(map(len, tables)) != len(self.rows):
            return Counter(self.verdicts())
        return sum((table.counts() for table in tables), Counter())

    def attempts(self, task: int) -> int:
        return sum(
            submission.attempts(task) for submission in self.submissions.values() if task in submission.tasks
        )

    def choice(self, task: int) -> Record | None:
        """What a task of a search has chosen. A retry keeps that, so it holds before the retry starts."""
        newest_first = (
            submission.choices.get(task) for submission in reversed(list(self.submissions.values()))
        )
        return next(filter(None, newest_first), None)

    def is_pruned(self, task: int) -> bool:
        """A retry gives the task to a new submission, in which it starts unpruned."""
        owner = self.owner(task)
        return task in owner.reports.outranked or task in owner.pruned_by_hand

    def is_left_unqueued(self, task: int) -> bool:
        owner = self.owner(task)
        if not owner.left_unqueued or owner.tasks.verdict(task).final:
            return False
        return owner.tasks.element_of(task) in owner.left_unqueued

    def afresh_since(self, task: int) -> int:
        """The submission in which the task last started afresh, or 0. It names the task's workdir."""
        return self.owner(task).submission.afresh_since.get(str(task), 0)

    def history_of(self, task: int) -> list[SubmissionSnapshot]:
        """The submissions that have had the task since it last started afresh, oldest first."""
        numbers = range(self.afresh_since(task), self.owners[task])
        earlier = (self.submissions[number] for number in numbers if number in self.submissions)
        return [*(submission for submission in earlier if task in submission.tasks), self.owner(task)]

    def usage(self, task: int) -> Usage | None:
        """What the task has imported. It is None if the task may have a result, but has not told."""
        owner = self.owner(task)
        has_told = owner.has_told_imports(task)
        if not (has_told or self.verdict(task).cause):
            return None
        told = tuple(
            record for submission in self.history_of(task) for record in submission.outcomes_telling_of(task)
        )
        # An attempt that was ended from outside told nothing, but may have left a checkpoint.
        was_restarted = bool(self.task(task).values) and self.attempts(task) > 1
        return Usage.of(told, was_restarted or not has_told, owner.submission.has_records_of_use)

    def has_ended(self) -> bool:
        return all(verdict.final for verdict in self.verdict_counts())

    def has_succeeded(self) -> bool | None:
        """``None`` until a task fails or all succeed."""
        states = {verdict.state for verdict in self.verdict_counts()}
        if states & {State.FAILED, State.CANCELLED}:
            return False
        return True if states <= {State.DONE} else None

    def by_owner(self, tasks: Iterable[int]) -> dict[int, list[int]]:
        """By the number of their submission."""
        groups: dict[int, list[int]] = {}
        for task in tasks:
            groups.setdefault(self.owners[task], []).append(task)
        return groups

    def title(self, task: int, index: int) -> str:
        if self.roles:
            return f"Role {self.roles[task]!r} of group {self.manifest.name!r}"
        return f"Task {index} of sweep {self.manifest.name!r}"
