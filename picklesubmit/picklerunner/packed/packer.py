"""Runs the many tasks of a packed element, so that one task's failure does not affect another.

    own input file, then own retries, then others' files -> task processes -> a last line for the launcher

This process, the packer, runs none of the user's code. Any element may take a task that nobody has started,
but a started task stays with its element. An error is final only once a "failed" record follows it, because
the task may have raised only because the job was being stopped.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections import deque

from .. import context
from ..assignment import Assignment, NotedTasks
from ..earlier_runs import OtherAttempts
from ..format import events, protocol, records
from ..format.packed_inputs import PackedInputs, Place
from ..format.protocol import Ending
from ..system import processes
from ..system.memory_kills import MemoryKills
from . import failure_limit
from .claims import Claim, SuccessCount
from .deadline import Deadline
from .node_watch import Location, NodeWatch, Status
from .progress import ElementProgress, is_late
from .task_process import (
    FAILED,
    MOST_TASKS_AT_A_TIME,
    PAUSED,
    SECONDS_FOR_OWN_SIGNAL,
    SECONDS_TO_SETTLE,
    SUCCEEDED,
    TaskProcess,
    TaskToRun,
)
from .unstarted import UnstartedTasks

_TICK_SECONDS = 0.25
_SECONDS_BETWEEN_LISTINGS = 4.0
_SECONDS_BEFORE_KILL = 3.0


class Packer:
    def __init__(self, assignment: Assignment, inputs: PackedInputs) -> None:
        self._assignment = assignment
        self._settings = settings = assignment.settings
        self._inputs = inputs
        self._processes = [
            TaskProcess(assignment, inputs, number) for number in range(settings.tasks_at_once or 1)
        ]
        self._other_attempts = OtherAttempts(assignment)
        self._progress = ElementProgress(assignment)
        self._success_count = SuccessCount(assignment.folder, assignment.element)
        self._unstarted = None if assignment.rerun else UnstartedTasks(assignment, inputs)
        self._claims: dict[TaskProcess, Claim] = {}
        # Tasks to start again. The urgent ones go ahead of all others, the rest after the element's own.
        self._urgent: deque[int] = deque()
        self._again: deque[int] = deque()
        self._early_retries: deque[int] = deque()
        self._paused: list[int] = []
        self._cancelled = NotedTasks(assignment.folder, events.CANCEL)
        self._kill_at: dict[TaskProcess, float] = {}
        # For each process that was killed for passing ``task_time``, the task that it was running.
        self._overdue: dict[TaskProcess, int] = {}
        self._watch = NodeWatch(assignment)
        # For each process that runs a task to test a location, that location.
        self._tries_for: dict[TaskProcess, Location] = {}
        # By task, the facts of failures that are not final yet, because the node may have caused them.
        self._provisional_failures: dict[int, dict[str, int | None]] = {}
        self._deadline = Deadline(assignment.folder.deadline(assignment.element))
        self._may_requeue = settings.may_requeue and protocol.NO_REQUEUE_VARIABLE not in os.environ
        self._may_grow = bool(os.environ.get(protocol.MAY_GROW_VARIABLE))
        self._memory_kills = MemoryKills()
        self._first_began: float | None = None
        self._longest_call = self._next_look = 0.0
        self._has_progressed = self._has_skipped = self._warning_passed_on = self._stopping = False

    def run(self) -> int:
        """Returns the element's exit status."""
        wake_up = processes.wake_on_signals()
        signal.signal(signal.SIGTERM, self._stop)
        self._success_count.write(self._progress.succeeded, is_needed=True)
        self._take_up_earlier_tasks()
        while True:
            self._check_processes()
            self._start_tasks()
            busy = [process for process in self._processes if process.current]
            pause = (
                self._unstarted.pause()
                if self._unstarted and len(busy) < len(self._processes) and self._may_take_from_others
                else None
            )
            if not busy:
                if pause is None and not self._awaits_node_check:
                    break
                self._success_count.write(self._progress.succeeded, is_needed=True)
            longest = SECONDS_TO_SETTLE if self._claims else _TICK_SECONDS
            watched = [wake_up, *(process.replies for process in busy if not process.last_reply)]
            ready = select.select(watched, [], [], longest if pause is None else min(pause, longest))[0]
            if wake_up in ready:
                os.read(wake_up, 4096)
            for process in busy:
                self._collect(process, process.replies in ready)
                if not process.current and self._watch.is_in_doubt:
                    break  # Its next task may clear the node, so that starts before more failures count.
        if self._watch.status is Status.FAULTY:
            self._watch.leave()
        self._end_processes(wake_up)
        if self._unstarted:
            self._unstarted.look_again()
        self._success_count.write(self._progress.succeeded, is_needed=bool(self._progress.unfinished))
        return 128 + signal.SIGTERM if self._stopping else self._write_last_line()

    def _end_processes(self, wake_up: int) -> None:
        """Ends the task processes. Their exit handlers may be slow, but must not cost the requeue."""
        for process in self._processes:
            process.close()
        while True:
            for process in self._processes:
                process.exit_status()
            if not (alive := [process for process in self._processes if process.follow_exits()]):
                return
            for process in alive if self._out_of_time() else ():
                process.send_to_all(signal.SIGKILL)
            if select.select([wake_up], [], [], _TICK_SECONDS)[0]:
                os.read(wake_up, 4096)

    def _stop(self, *_: object) -> None:
        self._stopping = True
        for process in self._processes:
            process.send_to_all(signal.SIGTERM)

    def _take_up_earlier_tasks(self) -> None:
        progress, first_process = self._progress, self._processes[0]
        for task, interruption in progress.interrupted.items():
            if interruption.began_late:
                progress.cut_short.add(task)
            elif interruption.ending is Ending.OVERRAN:
                self._fail(first_process, task, timed_out=True)
            elif interruption.ending is Ending.RETRY:  # The whole element was killed.
                memory = {"out_of_memory": True} if progress.ran_out_of_memory(interruption) else {}
                self._fail_or_retry(
                    first_process, task, status=-signal.SIGKILL, attempt=interruption.attempt, **memory
                )
        for task in sorted(self._left_to_run(), key=progress.starts.__getitem__):
            (self._urgent if task in progress.cut_short else self._again).append(task)

    def _left_to_run(self) -> list[int]:
        ended = self._progress.failed | self._cancelled.tasks
        return [task for task in self._progress.unfinished if task not in ended]

    def _task_at(self, place: Place) -> int:
        return self._inputs.input_at(place).number

    def _check_processes(self) -> None:
        """Passes the warning on, frees ranges held up by a slow task, and ends tasks that must stop."""
        warning = self._settings.warning_signal
        if warning and context.has_been_warned() and not self._warning_passed_on:
            self._warning_passed_on = True
            for process in self._processes:
                process.warn(signal.Signals[f"SIG{warning}"])
        for process in self._processes:
            process.follow_exits()
        for process in list(self._claims):
            if count := process.settled_count():
                self._advance(process, count, keep=False)
        now = time.time()
        if now < self._next_look:
            return
        self._next_look = now + _TICK_SECONDS
        with contextlib.suppress(OSError):  # The notes will still be there at the next look.
            self._cancelled.read_if_due(_SECONDS_BETWEEN_LISTINGS)
        if self._unstarted and self._watch.status is Status.PAUSED:
            self._unstarted.look_if_due()
        self._watch.look(is_drained=bool(self._unstarted and self._unstarted.is_drained))
        for process in self._processes:
            if process.current and self._out_of_time():
                process.send(signal.SIGKILL)
            elif process in self._kill_at:
                if now > self._kill_at[process]:
                    process.send(signal.SIGKILL)
            elif not process.may_move_on and (to_run := process.current) and self._is_cancelled(to_run.place):
                self._kill_at[process] = now + _SECONDS_BEFORE_KILL
                process.send(signal.SIGTERM)
            elif (to_run := process.current) and self._is_overdue(process):
                self._kill_at[process], self._overdue[process] = now, self._task_at(to_run.place)
                process.send(signal.SIGKILL)  # No other signal ends a task that is stuck in C code.

    def _is_overdue(self, process: TaskProcess) -> bool:
        limit = self._settings.task_time
        if not limit or process.last_reply:  # A process may go on saving after its task has ended.
            return False
        return time.monotonic() > process.began + SECONDS_TO_SETTLE + limit

    def _is_cancelled(self, place: Place) -> bool:
        return self._task_at(place) in self._cancelled.tasks

    def _out_of_time(self) -> bool:
        return self._may_requeue and self._deadline.has_passed()

    @property
    def _is_winding_down(self) -> bool:
        """After a warning no task starts, if a requeue can follow."""
        return self._stopping or self._out_of_time() or (self._may_requeue and context.has_been_warned())

    @property
    def _may_take_from_others(self) -> bool:
        """Another element's task is left alone if it would probably run into this element's time limit."""
        has_time = self._deadline.seconds_left() > self._longest_call
        return has_time and self._may_start_new and not (self._is_winding_down or self._assignment.by_hand)

    @property
    def _may_start_new(self) -> bool:
        return self._watch.status is Status.WORKS and not self._cancelled.is_halted

    @property
    def _may_change_node(self) -> bool:
        """Whether a requeue can take this element's tasks to another node."""
        return self._may_requeue and not self._watch.has_come_back

    @property
    def _is_leaving(self) -> bool:
        return self._watch.status is Status.FAULTY and self._may_change_node

    @property
    def _awaits_node_check(self) -> bool:
        """Whether the element is paused, and has work to do once it is known if its node is at fault."""
        if self._watch.status is not Status.PAUSED or self._is_winding_down:
            return False
        has_new = self._unstarted and self._unstarted.pause() is not None and not self._cancelled.is_halted
        return bool(has_new or self._left_to_run())

    @property
    def _has_urgent_tasks(self) -> bool:
        """A retry must not be spent on a node that may be about to prove bad."""
        return bool(self._urgent or (self._early_retries and not self._watch.is_in_doubt))

    def _start_tasks(self) -> None:
        is_held_up = self._is_winding_down or self._is_leaving or self._watch.status is Status.PAUSED
        for process in self._processes:
            if process.current:
                continue
            while self._provisional_failures and not is_held_up:
                task, facts = self._provisional_failures.popitem()
                self._fail(process, task, **facts)
            if is_held_up or self._has_urgent_tasks or self._watch.is_in_doubt or not self._may_start_new:
                self._advance(process, 0, keep=False)
            if not is_held_up and (to_run := self._next_tasks(process)):
                process.begin(to_run, self._processes)
                self._first_began = self._first_began or process.began

    def _next_tasks(self, process: TaskProcess) -> list[TaskToRun]:
        unstarted = self._unstarted if self._may_start_new else None
        while True:
            if claim := self._claims.get(process):
                if to_run := self._tasks_of(process, claim):
                    return to_run
            elif unstarted and not self._has_urgent_tasks and (claim := self._take_next(unstarted, process)):
                self._claims[process] = claim
            elif waiting := self._urgent or self._early_retries or self._again:
                if self._other_attempts.have_value(task := waiting.popleft()):
                    self._progress.note_success(task)
                elif task not in self._cancelled.tasks:
                    place = self._inputs.find(task, self._progress.unfinished[task])
                    return [TaskToRun(place, self._progress.starts[task])]
            elif unstarted and self._may_take_from_others and (claim := unstarted.take_any()):
                self._claims[process] = claim
            else:
                return []

    def _take_next(self, unstarted: UnstartedTasks, process: TaskProcess) -> Claim | None:
        """Claims a task that tests a location if there is one to try, or else this element's own."""
        locations = {} if self._tries_for else self._watch.input_files_to_try()
        if locations and self._may_take_from_others and (claim := unstarted.take_from_first(locations)):
            self._tries_for[process] = locations[claim.input_file]
            return claim
        claim = unstarted.take_from(self._assignment.element)
        if not claim and self._watch.is_in_doubt and self._may_take_from_others:
            return unstarted.take_any()  # A new task tells more about the node than a retry.
        return claim

    def _tasks_of(self, process: TaskProcess, claim: Claim) -> list[TaskToRun]:
        """The range's next tasks, up to one that is done or cancelled. If that comes first, it is skipped."""
        assert self._unstarted
        # A success that tells about a node must be heard of at once, and not after a slow next task.
        is_test = process in self._tries_for or self._watch.is_in_doubt
        places = self._unstarted.places(claim, 1 if is_test else MOST_TASKS_AT_A_TIME)
        done, cancelled = self._other_attempts.tasks_with_values(), self._cancelled.tasks
        tasks = list(map(self._task_at, places))
        count = next((n for n, task in enumerate(tasks) if task in done or task in cancelled), len(tasks))
        if not count:
            self._has_skipped |= tasks[0] not in done
            self._advance(process, 1, keep=not self._tries_for.pop(process, None))
        return [TaskToRun(place, 0) for place in places[:count]]

    def _advance(self, process: TaskProcess, count: int, *, keep: bool) -> None:
        claim = self._claims.pop(process, None)
        if claim and self._unstarted and (kept := self._unstarted.advance(claim, count, keep=keep)):
            self._claims[process] = kept

    def _collect(self, process: TaskProcess, has_replied: bool) -> None:
        reply = os.read(process.replies, 1) if has_replied else b""
        status, pid, was_signalled = None, process.pid, process in self._kill_at
        self._memory_kills.note_victims(other.pid for other in self._processes)
        if not reply or was_signalled:
            if reply:
                # The process has been sent a TERM, which must not hit the next task.
                process.send(signal.SIGKILL)
            status = process.exit_status(block=has_replied and not process.last_reply)
            if status is None and (was_signalled or not (reply := process.set_aside())):
                return
        self._longest_call = max(self._longest_call, time.monotonic() - process.began)
        with contextlib.suppress(OSError):  # The next task must not start if it has been cancelled.
            self._cancelled.read_if_due(_TICK_SECONDS)
        ended, (place, _), has_started = process.take_back()
        for earlier, has_succeeded in ended:
            self._note_unreported_end(earlier.place, has_succeeded)
        task = self._task_at(place)
        if status is not None:
            self._kill_at.pop(process, None)
            reply = reply or process.last_reply
            last = process.mend()
            if last and last.number == task and last.event in (events.START, events.ERROR, events.DONE):
                has_started, reply = True, SUCCEEDED if last.event == events.DONE else reply
                if last.event == events.ERROR and self._out_of_time():  # The task raised before we killed it.
                    reply = FAILED
            if status in (-signal.SIGTERM, -signal.SIGKILL) and not (self._stopping or self._out_of_time()):
                time.sleep(SECONDS_FOR_OWN_SIGNAL)
        # If the process died before the task began, the task is not charged with that. A new process is the
        # exception, or one that always dies at its start would be forked for ever.
        is_taken = has_started or (process.is_new and not (ended or self._stopping or was_signalled))
        if not is_taken and process not in self._claims:
            self._again.appendleft(task)
        if is_taken:
            self._progress.unfinished[task] = place.input_file
            self._progress.starts[task] += has_started
            crash = {"status": status, "out_of_memory": pid in self._memory_kills.victims}
            self._judge(process, task, reply, crash, was_signalled=was_signalled)
        self._overdue.pop(process, None)
        self._advance(process, len(ended) + is_taken, keep=not self._tries_for.pop(process, None))

    def _note_unreported_end(self, place: Place, has_succeeded: bool) -> None:
        self._has_progressed = True
        if has_succeeded:
            self._progress.succeeded += 1
            self._watch.note_success()
        else:
            self._progress.unfinished[task := self._task_at(place)] = place.input_file
            self._progress.failed.add(task)

    def _judge(
        self,
        process: TaskProcess,
        task: int,
        reply: bytes,
        crash: dict[str, int | None],
        *,
        was_signalled: bool,
    ) -> None:
        """Decides what becomes of the last task that the process reached."""
        if reply == SUCCEEDED:
            self._progress.note_success(task)
            self._has_progressed = True
            self._watch.note_success(self._tries_for.get(process), task)
        elif task in self._cancelled.tasks:
            # A retry of the task waits for this note, though not for ever.
            with contextlib.suppress(OSError):
                self._note(process, events.STOPPED, task)
        elif self._stopping:
            return
        elif self._overdue.get(process) == task:
            self._judge_failure(process, task, 0, {"timed_out": True, "task_time": self._settings.task_time})
        elif was_signalled:  # The signal was meant for the previous task, so this task runs again.
            self._again.appendleft(task)
        elif reply == PAUSED or (crash["status"] or 0) == self._settings.requeue_exit_code:
            self._paused.append(task)
            self._note(process, events.PAUSED, task)
        elif reply != FAILED and self._out_of_time():
            began_late = is_late(process.began, self._first_began or process.began, time.monotonic())
            if began_late and task not in self._progress.cut_short:
                self._has_progressed = True  # The task goes first next time, so this cannot repeat for ever.
                self._note(process, events.PAUSED, task, cut_short=True)
            else:
                self._fail(process, task, timed_out=True)
        elif reply == FAILED:
            self._judge_failure(process, task, process.kind_of_error, {})
        else:
            self._judge_failure(process, task, crash["status"] or 0, crash)

    def _judge_failure(
        self, process: TaskProcess, task: int, kind: int, facts: dict[str, int | None]
    ) -> None:
        input_file, tried_for = self._progress.unfinished[task], self._tries_for.get(process)
        # Running out of memory says nothing about the node, as the limit is the same everywhere.
        is_over_node_limit = not facts.get("out_of_memory") and self._watch.note_failure(
            task, input_file, kind, tried_for
        )
        if not (facts or self._settings.retries or self._settings.max_failures) and self._watch.is_routine(
            kind
        ):
            process.routine_kind = kind
        is_last_try = "task_time" in facts or self._progress.setbacks[task] >= self._settings.retries
        if is_last_try and is_over_node_limit and self._may_change_node:
            self._provisional_failures[task] = facts
            self._note(process, events.PAUSED, task)
        elif is_last_try:
            self._fail(process, task, **facts)
        elif self._fail_or_retry(process, task, **facts):
            # With max_failures the retry goes first, or no failure would be final until all tasks had
            # started.
            (self._early_retries if self._settings.max_failures else self._again).append(task)

    def _fail_or_retry(self, process: TaskProcess, task: int, **facts: object) -> bool:
        """Returns whether the task is to be retried. A task that will get more memory keeps its retries."""
        if self._progress.setbacks[task] >= self._settings.retries or (
            self._may_grow and facts.get("out_of_memory")
        ):
            self._fail(process, task, **facts)
            return False
        self._progress.setbacks[task] += 1
        self._note(process, events.SETBACK, task)
        return True

    def _fail(self, process: TaskProcess, task: int, **facts: object) -> None:
        self._progress.failed.add(task)
        self._has_progressed = True
        self._note(process, events.FAILED, task, **{"attempt": self._assignment.attempt, **facts})
        settings = self._settings
        may_go_again = (self._may_grow and facts.get("out_of_memory")) or (
            settings.may_get_more_time and facts.get("timed_out") and "task_time" not in facts
        )
        if settings.max_failures and settings.counted_together and not may_go_again:
            self._cancelled.is_halted |= failure_limit.count_failure(
                self._assignment.folder.sweep, settings.counted_together, task, settings.max_failures
            )

    def _note(self, process: TaskProcess, event: str, task: int, **facts: object) -> None:
        """Call this only while the process is idle, so that its outcomes have one writer at a time."""
        facts |= self._assignment.facts_of_input_file(self._progress.unfinished[task])
        records.append(process.outcomes, records.encode(event, task, (), time=time.time(), **facts))

    def _charge_requeues(self) -> None:
        for task in self._paused:
            if self._progress.requeues[task] >= self._settings.max_requeues:
                self._fail(self._processes[0], task, out_of_requeues=True)
            else:
                self._note(self._processes[0], events.CHARGED, task)

    def _write_last_line(self) -> int:
        has_progressed = self._has_progressed or self._is_leaving
        if not has_progressed and self._may_requeue:
            self._charge_requeues()
        # The element requeues for tasks that it had no time to take, as all others may run out of time too.
        has_left_some = (
            self._unstarted and self._unstarted.pause() is not None and not self._assignment.by_hand
        )
        must_take_no_more = self._cancelled.is_halted or (
            self._watch.status is Status.FAULTY and not self._may_change_node
        )
        if self._left_to_run() or (has_left_some and self._may_requeue and not must_take_no_more):
            # Only an attempt in which no task ended or paused counts towards the launcher's max_requeues.
            line = protocol.WANTS_TO_CONTINUE if has_progressed or self._paused else protocol.WANTS_REQUEUE
            status = protocol.EXIT_REQUEUE
        elif self._progress.unfinished or self._has_skipped or (has_left_some and must_take_no_more):
            line, status = protocol.CONCLUDED, 1  # A job that depends on this one must not start.
        else:
            line, status = protocol.FINISHED, 0
        records.append(self._processes[0].outcomes, [line])
        return status
