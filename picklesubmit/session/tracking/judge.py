"""Turns what has been read of one submission into a verdict for each element and each task.

an element's evidence -> state.decide -> the tasks that it has taken -> the tasks that nobody has started
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping

from ...options.allowances import Allowance, Resource
from ...picklerunner.format.packed_inputs import RerunElement
from ...picklerunner.format.protocol import BY_HAND
from ...picklerunner.format.records import Record
from ...picklerunner.system.shared_disk import is_there
from ..backends.base import Answer
from ..state import (
    GETS_MORE,
    NOT_QUEUED_YET,
    NOT_SUBMITTED,
    WAITS_FOR_CLIENT,
    WAITS_FOR_ROOM,
    WAITS_FOR_SWEEP,
    WAITS_ITS_TURN,
    Cause,
    State,
    Verdict,
    decide,
    decide_packed,
)
from ..store.attempt_log import AttemptLog, count_of, latest_of
from ..store.descriptions import GROWTH, Submission
from ..store.scheduler_log import End, SchedulerLog
from .evidence import gather_evidence, lacking, packed_task_state
from .snapshots import ElementSnapshot
from .task_table import DAMAGED, DONE, InitialElements, TaskSnapshot, TaskTable

_CANCELLED = Verdict(State.CANCELLED, Cause.CANCELLED)
_HALTED = Verdict(State.CANCELLED, Cause.HALTED)
_LOST = Verdict(State.FAILED, Cause.LOST)
_PENDING = Verdict(State.PENDING)


class Judge:
    def __init__(self, submission: Submission, attempt_log: AttemptLog, scheduler_log: SchedulerLog) -> None:
        self._submission, self._log, self._notes = submission, attempt_log, scheduler_log
        self._initial = InitialElements(submission)
        self.elements = dict.fromkeys(self._initial.tasks_by_element, ElementSnapshot())
        self.verdicts = dict.fromkeys(self._initial.tasks_by_element, _PENDING)
        # The tasks in the order in which they ended. One may stand here more than once.
        self.ended = array("q")
        # Elements that wait for late files; and ends that have yet to be noted in the folder.
        self.in_grace: set[int] = set()
        self.new_ends: dict[int, End] = {}
        # By task: the element in which it is to go again with more, and what that is to be allowed.
        self.growing: dict[int, tuple[int, Allowance]] = {}
        self._entries: dict[int, TaskSnapshot] = {}
        self._value_count = 0
        self._unstarted: dict[int, Verdict] = {}
        # By element: the tasks without a value that it has taken, and what they were last judged by.
        self._held = {
            element: set() if submission.packed else set(tasks)
            for element, tasks in self._initial.tasks_by_element.items()
        }
        self._last_judged: dict[int, tuple[Verdict, int]] = {}
        self._rejected: dict[int, Record] = {}
        self._cancelled: set[int] = set()
        self._table: TaskTable | None = None

    @property
    def table(self) -> TaskTable:
        """It is the same object until something has changed."""
        if self._table is None:
            self._table = TaskTable(self._initial, self._entries.copy(), self._log.spans, self._unstarted)
        return self._table

    @property
    def has_every_value(self) -> bool:
        return self._value_count + self._log.spans.task_count >= self._initial.task_count

    @property
    def has_every_end(self) -> bool:
        """Packed elements may outlast their tasks, or never be needed."""
        if self.has_every_value or not self._submission.packed:
            return self.has_every_value
        held = (self._entries[task].verdict for tasks in self._held.values() for task in tasks)
        return not self.has_unstarted_tasks and all(verdict.final for verdict in held)

    @property
    def has_unstarted_tasks(self) -> bool:
        return len(self._entries) + self._log.spans.task_count < self._initial.task_count

    def as_rerun(self, element: int) -> RerunElement | None:
        return (
            RerunElement.of(element, len(self._initial.tasks_by_element))
            if self._submission.shares_tasks
            else None
        )

    def describe(self, element: int) -> ElementSnapshot:
        notes, attempts = self._notes, self._log.attempts(element)
        job_id = (job := notes.job_of(element)) and job.id_of(element)
        described = ElementSnapshot(
            job,
            job_id,
            attempts,
            notes.ends.get(element),
            notes.allowances.get(element),
            notes.refusals.get(element),
        )
        attempt = None if job else latest_of(described.current_attempts)
        if attempt and attempt.marker and attempt.marker.job != BY_HAND:
            return described._replace(job_id=attempt.marker.job)
        return described

    def take_in_spans(self, summarised: Iterable[list[int]]) -> None:
        for tasks in summarised:
            self._table = None
            self.ended.extend(tasks)
            for task in self._entries.keys() & tasks:
                entry = self._entries.pop(task)
                self._value_count -= bool(entry.values)
                if entry.element is not None:
                    self._held[entry.element].discard(task)

    def disown(self, task: int, record: Record) -> int:
        """Take back a value that is damaged. Returns the element that has to be judged again."""
        element = self.table.element_of(task)
        del self._log.values[task], self._entries[task]
        self._value_count -= 1
        self._rejected[task] = record
        self._held[element].add(task)
        return element

    def judge(
        self, tasks_by_element: Mapping[int, Iterable[int]], answers: Mapping[int, Answer | None]
    ) -> None:
        """Judge each element, and the given tasks of it; or all of its tasks, if its own verdict changes."""
        if tasks_by_element:
            self._table = None
            for element in sorted(tasks_by_element):
                self._judge_element(element, tasks_by_element[element], answers[element])
            if self._submission.packed:
                self._judge_unstarted()

    def held_by_each(self) -> dict[int, set[int]]:
        """Every element that is known, with its tasks that have no value."""
        return {e: set(self._held.get(e, ())) for e in (*self.elements, *self._notes.allowances)}

    def _judge_element(self, element: int, tasks: Iterable[int], answer: Answer | None) -> None:
        self.in_grace.discard(element)
        self.elements[element] = described = self.describe(element)
        held = self._held.setdefault(element, set())
        if rerun := self.as_rerun(element):
            self._held[rerun.origin].discard(rerun.task)
            tasks = [rerun.task]
        touched = [task for task in sorted(tasks) if self._sort_in(task, element)]
        if not held and (rerun or not self._submission.packed):
            self.verdicts[element] = DONE
            return

        evidence, in_grace, new_end, forgiven = gather_evidence(self._submission, element, described, answer)
        verdict = decide(evidence)
        if verdict.reason == NOT_SUBMITTED and self._notes.feeding:
            verdict = self._while_unqueued(held, described)
        if self._notes.is_halted and not described.attempts and not (held and held <= self._notes.cancelled):
            verdict = _HALTED  # Should its job still start, the launcher finds the limit reached.
        if element in self._notes.cancelled_elements and not verdict.final:
            verdict = _CANCELLED
        if new_end:
            self.new_ends[element], self.elements[element] = new_end, described._replace(end=new_end)
        is_new = (verdict, forgiven) != self._last_judged.get(element)
        self.verdicts[element], self._last_judged[element] = verdict, (verdict, forgiven)
        for task in sorted(held) if is_new else touched:
            self._judge_task(task, element, forgiven)
        if in_grace and not verdict.final:
            self.in_grace.add(element)

    def _sort_in(self, task: int, element: int) -> bool:
        """Returns whether the task is the element's, and still without a value."""
        log, entry = self._log, self._entries.get(task)
        if (entry and entry.values) or log.spans.of(task, len(log.spans.all)):
            return False
        holder = element if self._submission.packed else None
        if values := log.values.get(task):
            self._entries[task] = TaskSnapshot(DONE, log.starts.get(task), values, None, None, None, holder)
            self._value_count += 1
            self.ended.append(task)
            self.growing.pop(task, None)
            self._held[element].discard(task)
            if entry and entry.element is not None:
                self._held[entry.element].discard(task)
            return False
        if entry and entry.element is not None and entry.element != element:
            if entry.element > element:  # It has moved on to an element of its own.
                return False
            self._held[entry.element].discard(task)
        self._held[element].add(task)
        return True

    def _while_unqueued(self, held: set[int], element: ElementSnapshot) -> Verdict:
        if element.refusal:
            return Verdict(State.FAILED, Cause.REFUSED)
        if held and held <= self._notes.cancelled:
            return _CANCELLED
        if self._notes.is_stranded:
            return Verdict(State.PENDING, reason=WAITS_FOR_CLIENT)
        if trouble := self._notes.trouble.words:
            return Verdict(State.PENDING, reason=NOT_QUEUED_YET + trouble)
        is_gated = self._submission.awaited_sweeps and not self._notes.jobs
        return Verdict(State.PENDING, reason=WAITS_FOR_SWEEP if is_gated else WAITS_FOR_ROOM)

    def _judge_task(self, task: int, element: int, forgiven: int) -> None:
        log, described, own = self._log, self.elements[element], self.verdicts[element]
        failure = log.failures.get(task) if log.holders.get(task) == element else None
        if failure and forgiven >= 0 and failure.facts["attempt"] <= forgiven:
            failure = None
        attempt, is_cancelled = latest_of(described.current_attempts), task in self._notes.cancelled
        if damaged := self._rejected.get(task):
            own = DAMAGED
        elif self._submission.packed:
            own = decide_packed(own, packed_task_state(task, failure, attempt, is_cancelled))
            own = _LOST if own == DONE else own
        elif own.final and is_cancelled:  # A late job has found the note, and has given up.
            own = _CANCELLED
        self.growing.pop(task, None)
        if own.cause and GROWTH in self._submission.requires:
            resource = lacking(self._submission, own, attempt, failure)
            if resource and self._plan_growth(task, element, resource):
                own = _CANCELLED if is_cancelled else Verdict(State.PENDING, reason=GETS_MORE[resource])
        if own.final and own != self._entries.get(task, (None,))[0]:
            self.ended.append(task)
        holder = element if self._submission.packed else None
        start, error = log.starts.get(task), log.errors.get(task)
        self._entries[task] = TaskSnapshot(own, start, (), error, failure, damaged, holder)

    def _plan_growth(self, task: int, element: int, resource: Resource) -> bool:
        options, described = self._submission.options, self.elements[element]
        more = (described.allowance or Allowance.at_first(options)).doubled(resource, options)
        if more is None or not self._is_seen_to(element, resource):
            return False
        if task not in self._notes.cancelled:
            if self._submission.packed and not self.as_rerun(element):
                self.growing[task] = (
                    RerunElement(task, element).element(len(self._initial.tasks_by_element)),
                    more,
                )
            else:
                self.growing[task] = element, more._replace(first_attempt=count_of(described.attempts))
        return True

    def _is_seen_to(self, element: int, resource: Resource) -> bool:
        """Whether anybody is going to queue the element again."""
        if self._submission.backend != "local":
            return self._notes.feeding is not None
        # A supervisor allows more time before it notes an element's end. It does not enforce memory.
        return resource == "time" and not self.elements[element].end

    def _judge_unstarted(self) -> None:
        """Packed tasks that no element has taken."""
        for task in self._notes.cancelled - self._cancelled:
            self._cancelled.add(task)
            if task not in self._entries and not self._log.spans.of(task, len(self._log.spans.all)):
                self._entries[task] = TaskSnapshot(_CANCELLED)
                self.ended.append(task)
        own = {element: self.verdicts[element] for element in self._initial.tasks_by_element}
        unstarted = (
            _for_unstarted_tasks(own)
            if self._submission.shares_tasks
            else {element: _for_unstarted_tasks({element: own[element]})[element] for element in own}
        )
        if any(verdict.final for verdict in unstarted.values()) and self._is_halted_by_now():
            unstarted = {element: _HALTED if own.final else own for element, own in unstarted.items()}
        if self.has_unstarted_tasks:
            for element, verdict in unstarted.items():
                if verdict.final and verdict != self._unstarted.get(element):
                    self.ended.extend(self._initial.tasks_by_element[element])
        self._unstarted = unstarted

    def _is_halted_by_now(self) -> bool:
        """The note may have come after the notes were read, and before the ends that it explains."""
        is_limited = "max_failures" in self._submission.options
        return self._notes.is_halted or (is_limited and is_there(self._submission.folder.halted))


def _for_unstarted_tasks(elements: Mapping[int, Verdict]) -> dict[int, Verdict]:
    """For each hand, the verdict on a task that none of these elements has started, though any may."""
    live = Counter(verdict for verdict in elements.values() if not verdict.final)
    if any(verdict.state is State.RUNNING for verdict in live):
        return dict.fromkeys(elements, Verdict(State.PENDING, reason=WAITS_ITS_TURN))
    if live:
        return dict.fromkeys(elements, live.most_common(1)[0][0])
    return {element: own if own.cause else _LOST for element, own in elements.items()}
