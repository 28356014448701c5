"""Deciding the state of each element and each task of one submission, from what has been read of it.

``state.decide`` judges an element by its evidence. From that follow the verdicts on the tasks that the
element has taken, and last those on the packed tasks that no element has started.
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
    WAITS_FOR_INPUTS,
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
from .evidence import gather_evidence, lacking, packed_cause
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
        self._element_count = len(self._initial.tasks_by_element)
        self.elements = dict.fromkeys(self._initial.tasks_by_element, ElementSnapshot())
        self.verdicts = dict.fromkeys(self._initial.tasks_by_element, _PENDING)
        # The tasks in the order in which they ended. One may stand here more than once.
        self.ended = array("q")
        # Elements that are in their grace period, waiting for late files.
        self.in_grace: set[int] = set()
        # By element: an end that has yet to be noted in the folder.
        self.new_ends: dict[int, End] = {}
        # By task that ran out of memory or time: the element that will rerun it, and its higher limits.
        self.growing: dict[int, tuple[int, Allowance]] = {}
        self._entries: dict[int, TaskSnapshot] = {}
        self._value_count = 0
        self._unstarted: dict[int, Verdict] = {}
        # By element: the tasks that it has taken and that have no value yet.
        self._held = {
            element: set() if submission.packed else set(tasks)
            for element, tasks in self._initial.tasks_by_element.items()
        }
        # By element: its last verdict and last forgiven attempt. If they change, all its tasks are judged.
        self._last_judged: dict[int, tuple[Verdict, int]] = {}
        # By task: a stored value that has failed its checksum.
        self._rejected: dict[int, Record] = {}
        self._cancelled: set[int] = set()
        self._table: TaskTable | None = None

    @property
    def table(self) -> TaskTable:
        """The verdicts on all tasks. The same object is returned until something changes."""
        if self._table is None:
            self._table = TaskTable(self._initial, self._entries.copy(), self._log.spans, self._unstarted)
        return self._table

    @property
    def has_every_value(self) -> bool:
        return self._value_count + self._log.spans.task_count >= self._initial.task_count

    @property
    def has_every_end(self) -> bool:
        """Whether every task has ended. Packed elements may still be running or queued by then."""
        if self.has_every_value or not self._submission.packed:
            return self.has_every_value
        held = (self._entries[task].verdict for tasks in self._held.values() for task in tasks)
        return not self.has_unstarted_tasks and all(verdict.final for verdict in held)

    @property
    def has_unstarted_tasks(self) -> bool:
        return len(self._entries) + self._log.spans.task_count < self._initial.task_count

    def as_rerun(self, element: int) -> RerunElement | None:
        """None unless the element exists to rerun one packed task with higher limits."""
        if not self._submission.shares_tasks:
            return None
        return RerunElement.of(element, self._element_count)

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
        """Note the tasks of new spans as ended, and drop their entries, which the spans replace."""
        for tasks in summarised:
            self._table = None
            self.ended.extend(tasks)
            for task in self._entries.keys() & tasks:
                entry = self._entries.pop(task)
                self._value_count -= bool(entry.values)
                if entry.element is not None:
                    self._held[entry.element].discard(task)

    def disown(self, task: int, record: Record) -> int:
        """Forget a task's value because it is damaged. Returns the element that has to be judged again."""
        element = self.table.element_of(task)
        del self._log.values[task], self._entries[task]
        self._value_count -= 1
        self._rejected[task] = record
        self._held[element].add(task)
        return element

    def judge(
        self, tasks_by_element: Mapping[int, Iterable[int]], answers: Mapping[int, Answer | None]
    ) -> None:
        """Judge these elements and their given tasks. If an element's verdict changes, all its tasks too."""
        if tasks_by_element:
            self._table = None
            for element in sorted(tasks_by_element):
                self._judge_element(element, tasks_by_element[element], answers[element])
            if self._submission.packed:
                self._judge_unstarted()

    def held_by_element(self) -> dict[int, set[int]]:
        """Every element that is known, with its tasks that have no value."""
        known = (*self.elements, *self._notes.allowances)
        return {element: set(self._held.get(element, ())) for element in known}

    def _judge_element(self, element: int, tasks: Iterable[int], answer: Answer | None) -> None:
        self.in_grace.discard(element)
        self.elements[element] = described = self.describe(element)
        held = self._held.setdefault(element, set())
        if rerun := self.as_rerun(element):
            self._held[rerun.origin].discard(rerun.task)
            tasks = [rerun.task]
        touched = [task for task in sorted(tasks) if self._update_holder(task, element)]
        if not held and (rerun or not self._submission.packed):
            self.verdicts[element] = DONE
            return

        evidence, in_grace, new_end, forgiven = gather_evidence(self._submission, element, described, answer)
        verdict = decide(evidence)
        if verdict.reason == NOT_SUBMITTED and self._notes.feeding:
            verdict = self._verdict_while_unqueued(held, described)
        if self._notes.is_halted and not described.attempts and not (held and held <= self._notes.cancelled):
            verdict = _HALTED  # If its job still starts, the launcher finds the sweep halted.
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

    def _update_holder(self, task: int, element: int) -> bool:
        """Note the task's value, or else that the element holds it. Returns whether the element now does."""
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
            if entry.element > element:  # The task has moved on to a rerun element.
                return False
            self._held[entry.element].discard(task)
        self._held[element].add(task)
        return True

    def _verdict_while_unqueued(self, held: set[int], element: ElementSnapshot) -> Verdict:
        if element.refusal:
            return Verdict(State.FAILED, Cause.REFUSED)
        if held and held <= self._notes.cancelled:
            return _CANCELLED
        if self._notes.is_stranded:
            return Verdict(State.PENDING, reason=WAITS_FOR_CLIENT)
        if trouble := self._notes.trouble.words:
            return Verdict(State.PENDING, reason=NOT_QUEUED_YET + trouble)
        if self._submission.awaited_sweeps and not self._notes.jobs:
            return Verdict(State.PENDING, reason=WAITS_FOR_SWEEP)
        return Verdict(
            State.PENDING, reason=WAITS_FOR_INPUTS if self._submission.waits_for_inputs else WAITS_FOR_ROOM
        )

    def _judge_task(self, task: int, element: int, forgiven: int) -> None:
        log, described, own = self._log, self.elements[element], self.verdicts[element]
        failure = log.failures.get(task) if log.holders.get(task) == element else None
        if failure and forgiven >= 0 and failure.facts["attempt"] <= forgiven:
            failure = None
        attempt, is_cancelled = latest_of(described.current_attempts), task in self._notes.cancelled
        if damaged := self._rejected.get(task):
            own = DAMAGED
        elif self._submission.packed:
            is_running = attempt is not None and task in attempt.running
            own = decide_packed(own, packed_cause(failure, is_cancelled), is_running=is_running)
            own = _LOST if own == DONE else own
        elif own.final and is_cancelled:  # A job that started late has seen the cancellation and quit.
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
        """Plan to rerun the task with more of the resource. Returns False if it cannot get more."""
        options, described = self._submission.options, self.elements[element]
        more = (described.allowance or Allowance.at_first(options)).doubled(resource, options)
        if more is None or not self._will_be_queued_again(element, resource):
            return False
        if task not in self._notes.cancelled:
            if self._submission.packed and not self.as_rerun(element):
                self.growing[task] = RerunElement(task, element).element(self._element_count), more
            else:
                self.growing[task] = element, more._replace(first_attempt=count_of(described.attempts))
        return True

    def _will_be_queued_again(self, element: int, resource: Resource) -> bool:
        """Whether a feeder or the local supervisor is going to start the element again."""
        if self._submission.backend != "local":
            return self._notes.feeding is not None
        # The supervisor grants more time before it notes an element's end. It does not enforce memory.
        return resource == "time" and not self.elements[element].end

    def _judge_unstarted(self) -> None:
        """Judge the packed tasks that no element has taken."""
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
        """Looks on disk too: the halt may have come after we read the notes, and before the ends we saw."""
        may_halt = "max_failures" in self._submission.options or self._submission.search
        if may_halt and not self._notes.is_halted and is_there(self._submission.folder.halted):
            self._notes.read_halt()
        return self._notes.is_halted


def _for_unstarted_tasks(elements: Mapping[int, Verdict]) -> dict[int, Verdict]:
    """By element, the verdict on its initial tasks that nobody has started. Any of these elements may yet."""
    live = Counter(verdict for verdict in elements.values() if not verdict.final)
    if any(verdict.state is State.RUNNING for verdict in live):
        return dict.fromkeys(elements, Verdict(State.PENDING, reason=WAITS_ITS_TURN))
    if live:
        return dict.fromkeys(elements, live.most_common(1)[0][0])
    return {element: own if own.cause else _LOST for element, own in elements.items()}
