"""What is known of a sweep at one moment. Nothing here changes, so any thread may read it without a lock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ...options.allowances import Allowance
from ...picklerunner.layout import SweepFolder
from ...picklerunner.records import Record
from ..state import State, Verdict
from ..store import output
from ..store.attempt_log import Attempt, count_of, starts_until
from ..store.descriptions import Manifest, Submission
from ..store.inputs import Inputs
from ..store.reports import Reports
from ..store.scheduler_log import End, Job
from ..usercode.usage import Usage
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
    # The user's files that its tasks have imported, if a runner has told; and whether they had children.
    imported: frozenset[str] | None = None
    has_had_children: bool = False
    # How many of its tasks have stored a value.
    value_count: int = 0
    # The tasks that ``sweep.prune`` has named.
    pruned_by_hand: frozenset[int] = frozenset()

    def element(self, task: int) -> ElementSnapshot:
        return self.elements[self.tasks.element_of(task)]

    def input(self, task: int) -> Record:
        return self.inputs.of(self.tasks.hand_of(task), task)

    def attempts(self, task: int) -> int:
        own = self.tasks[task]
        if self.submission.packed:
            return len(starts_until(own.start))
        if own.values and own.start:  # Later attempts only skipped it.
            return own.start.attempt + 1
        return count_of(self.element(task).attempts)

    def has_told_imports(self, task: int) -> bool:
        """A task tells with its value or its error. The runners of earlier releases never do."""
        own, attempts = self.tasks[task], self.element(task).attempts
        if self.imported is None or not own.verdict.final or any(each.damaged_files for each in attempts):
            return False
        return bool(own.values or own.error or (attempts and attempts[-1].errors))

    def stretches(self, task: int, stream: output.Stream, rank: int) -> list[output.Stretch]:
        element, start = self.tasks.element_of(task), self.tasks[task].start
        return output.stretches(
            self.submission, element, lambda e: self.elements[e].attempts, start, stream, rank
        )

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

    def verdicts(self) -> list[Verdict]:
        """One for each row."""
        return list(map(self.verdict, self.rows))

    def verdict_counts(self) -> Counter[Verdict]:
        """Of the rows. Unless a task is hidden or was retried, that needs no look at each."""
        tables = [each.tasks for each in self.submissions.values()]
        if sum(map(len, tables)) != len(self.rows):
            return Counter(self.verdicts())
        return sum((table.counts() for table in tables), Counter())

    def attempts(self, task: int) -> int:
        return sum(each.attempts(task) for each in self.submissions.values() if task in each.tasks)

    def is_pruned(self, task: int) -> bool:
        """A retry gives the task to a new submission, in which it starts unpruned."""
        owner = self.owner(task)
        return task in owner.reports.outranked or task in owner.pruned_by_hand

    def is_left_unqueued(self, task: int) -> bool:
        owner = self.owner(task)
        if not owner.left_unqueued or owner.tasks.verdict(task).final:
            return False
        return owner.tasks.element_of(task) in owner.left_unqueued

    def usage(self, tasks: Collection[int]) -> Usage | None:
        """What the sweep's tasks have imported, or None unless each of these tasks has told."""
        if not all(self.owner(task).has_told_imports(task) for task in tasks):
            return None
        submissions = self.submissions.values()
        # An attempt that was ended from outside told nothing, but may have left a checkpoint.
        was_restarted = any(self.task(task).values and self.attempts(task) > 1 for task in tasks)
        return Usage(
            frozenset().union(*(each.imported or () for each in submissions)),
            was_restarted or any(each.has_had_children for each in submissions),
        )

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
