"""What is known of each task of one submission. Most tasks of a large one need no entry of their own."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from ...picklerunner.format.records import DamagedRecord, Record
from ..state import Cause, State, Verdict
from ..store.attempt_log import Start
from ..store.descriptions import Submission
from ..store.spans import Span, Spans

DONE = Verdict(State.DONE)
DAMAGED = Verdict(State.FAILED, Cause.DAMAGED)


class TaskSnapshot(NamedTuple):
    verdict: Verdict
    start: Start | None = None
    # One for each rank, if the task is done.
    values: tuple[Record, ...] = ()
    # Only for a packed task: its latest error, and the runner's last word on its failure.
    error: Record | None = None
    failure: Record | None = None
    # A value that was found to fail its checksum.
    damaged: Record | None = None
    # Only for a packed task that an element has taken.
    element: int | None = None


class InitialElements:
    """Which element each task was given to at first. ``element_of`` is large, so it is made on demand."""

    def __init__(self, submission: Submission) -> None:
        self.tasks_by_element = submission.tasks_by_element
        self.task_count = sum(map(len, self.tasks_by_element.values()))

    @functools.cached_property
    def element_of(self) -> dict[int, int]:
        return {task: element for element, tasks in self.tasks_by_element.items() for task in tasks}


class TaskTable(Mapping[int, TaskSnapshot]):
    """By task, what is known of it.

    A task has an entry of its own, or is in a span of successes, or has left no trace so far. In the last
    case it gets the verdict that ``unstarted`` has for its initial element.
    """

    def __init__(
        self,
        initial: InitialElements,
        entries: Mapping[int, TaskSnapshot],
        spans: Spans,
        unstarted: Mapping[int, Verdict],
    ) -> None:
        """``unstarted`` is empty for lone tasks that have yet to be judged."""
        self._initial, self._entries, self._unstarted = initial, entries, unstarted
        self._spans, self._span_count, self._in_spans = spans, len(spans.all), spans.task_count
        # If all unstarted tasks have one verdict, we need not look up a task's initial element.
        distinct = set(unstarted.values()) or {Verdict(State.PENDING)}
        self._common_verdict = distinct.pop() if len(distinct) == 1 else None

    def __len__(self) -> int:
        return self._initial.task_count

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._initial.tasks_by_element.values())

    def __contains__(self, task: object) -> bool:
        return task in self._entries or task in self._initial.element_of

    def __getitem__(self, task: int) -> TaskSnapshot:
        if entry := self._entries.get(task):
            return entry
        span = self._spans.of(task, self._span_count)
        return self._from_span(span, task) if span else TaskSnapshot(self.verdict(task))

    def verdict(self, task: int) -> Verdict:
        """Unlike ``table[task]``, this never reads a file."""
        if entry := self._entries.get(task):
            return entry.verdict
        if self._spans.of(task, self._span_count):
            return DONE
        return self._common_verdict or self._unstarted[self._initial.element_of[task]]

    def element_of(self, task: int) -> int:
        """The element that has taken the task, or else the one that it was given to at first."""
        holder = self._entries.get(task) or self._spans.of(task, self._span_count)
        return self.initial_element(task) if holder is None or holder.element is None else holder.element

    def initial_element(self, task: int) -> int:
        return self._initial.element_of[task]

    def counts(self) -> Counter[Verdict]:
        if not self._common_verdict:
            return Counter(map(self.verdict, self))
        counts = Counter(entry.verdict for entry in self._entries.values())
        counts[DONE] += self._in_spans
        counts[self._common_verdict] += len(self) - counts.total()
        return +counts

    def _from_span(self, span: Span, task: int) -> TaskSnapshot:
        try:
            start, value, following = self._spans.records(span, task)
        except DamagedRecord:  # The file has been damaged since the span was first read.
            damaged = Record("", task, b"{}", span.path, span.offset, 0, 0, None)
            return TaskSnapshot(DAMAGED, damaged=damaged, element=span.element)
        began = Start(start, span.element, span.attempt, span.writer, None, following)
        return TaskSnapshot(DONE, began, (value,), None, None, None, span.element)
