"""Runs the many tasks of a packed element, so that one task's failure does not affect another.

    earlier attempts + cancel notes -> what is left -> lanes -> a last line that tells the launcher what next

This process runs no code of the user's. A lane stores values and errors, but an error is final only once
this process has added "failed", because the task may have raised only since the job was being stopped.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import time
from collections import Counter, deque

from . import context, events, processes, protocol, records
from .assignment import Assignment, Cancellations
from .deadline import Deadline
from .lane import FAILED, MOST_TURNS, PAUSED, SUCCEEDED, Lane
from .memory_kills import MemoryKills
from .protocol import Ending, Marker
from .records import Record
from .shared_disk import patiently

_TICK_SECONDS = 0.25
_SECONDS_BEFORE_KILL = 3.0
# A signal for the whole job may reach a lane a moment before it reaches this process.
_SECONDS_FOR_OWN_SIGNAL = 0.3
_RECALLED = {events.START, events.CHARGED, events.DONE, events.FAILED, events.SETBACK, events.PAUSED}


class Packer:
    def __init__(self, assignment: Assignment, tasks: list[Record]) -> None:
        self._assignment = assignment
        self._settings = assignment.settings
        self._tasks = tasks
        self._lanes = [Lane(assignment, tasks, number) for number in range(self._settings.tasks_at_once or 1)]
        self._waiting: deque[int] = deque()
        self._starts: Counter[int] = Counter()
        self._setbacks: Counter[int] = Counter()
        self._requeues: Counter[int] = Counter()
        self._paused: list[int] = []
        self._succeeded: set[int] = set()
        self._failed: set[int] = set()
        self._cancelled = Cancellations(assignment.folder)
        self._kill_at: dict[Lane, float] = {}
        self._deadline = Deadline(assignment.folder.deadline(assignment.element))
        self._may_requeue = self._settings.may_requeue and protocol.NO_REQUEUE_VARIABLE not in os.environ
        self._memory_kills = MemoryKills()
        self._ended_before = 0
        self._next_look = 0.0
        self._warning_passed_on = False
        self._stopping = False

    def run(self) -> int:
        """Returns the element's exit status."""
        wake_up = processes.wake_on_signals()
        signal.signal(signal.SIGTERM, self._stop)
        self._recall()
        while True:
            self._look_around()
            busy = self._hand_out()
            if not busy:
                break
            ready = select.select([wake_up, *(lane.replies for lane in busy)], [], [], _TICK_SECONDS)[0]
            if wake_up in ready:
                os.read(wake_up, 4096)
            for lane in busy:
                self._collect(lane, lane.replies in ready)
        for lane in self._lanes:
            lane.close()
        for lane in self._lanes:
            lane.exit_status(block=True)
        return 128 + signal.SIGTERM if self._stopping else self._sign_off()

    def _stop(self, *_: object) -> None:
        self._stopping = True
        for lane in self._lanes:
            lane.send(signal.SIGTERM)

    def _recall(self) -> None:
        """Take up where the earlier attempts left off."""
        assignment = self._assignment
        interrupted: dict[int, tuple[int, Ending | None]] = {}
        for attempt in range(assignment.attempt):
            stored, path = self._records_of(attempt), assignment.folder.marker(assignment.element, attempt)
            marker = patiently(functools.partial(Marker.read, path), path)
            for record in stored:
                task = record.number
                if record.event == events.START:
                    self._starts[task] += 1
                    interrupted[task] = attempt, marker.ending if marker else None
                elif record.event == events.CHARGED:
                    self._requeues[task] += 1
                else:
                    interrupted.pop(task, None)
                    if record.event == events.SETBACK:
                        self._setbacks[task] += 1
                    elif record.event == events.FAILED:
                        self._failed.add(task)
                    elif record.event == events.DONE and record.is_intact():
                        self._succeeded.add(task)
            if marker and marker.ending is Ending.FAILED:
                self._failed.clear()  # The user queued it again by hand, to retry the failed tasks.
        self._ended_before = len(self._succeeded) + len(self._failed)
        for task, (attempt, ending) in interrupted.items():
            if ending is Ending.OVERRAN:
                self._fail(self._lanes[0], task, timed_out=True)
            elif ending is Ending.RETRY:  # The whole element was killed, as for using too much memory.
                self._fail_or_retry(self._lanes[0], task, status=-signal.SIGKILL, attempt=attempt)
        left = [position for position, task in enumerate(self._tasks) if not self._has_ended(task.number)]
        # Tasks with the fewest starts go first, so that retries do not delay the other tasks.
        self._waiting.extend(sorted(left, key=lambda position: self._starts[self._tasks[position].number]))

    def _records_of(self, attempt: int) -> list[Record]:
        lanes = (self._assignment.earlier_outcomes(attempt, lane.number) for lane in self._lanes)
        stored = [record for lane in lanes for record in lane if record.event in _RECALLED]
        # A retried task may have changed lanes, so the records of several lanes are merged by time.
        return stored if len(self._lanes) == 1 else sorted(stored, key=lambda r: r.facts.get("time", 0))

    def _has_ended(self, task: int) -> bool:
        return task in self._succeeded or task in self._failed or task in self._cancelled.tasks

    def _is_cancelled(self, position: int | None) -> bool:
        return position is not None and self._tasks[position].number in self._cancelled.tasks

    def _look_around(self) -> None:
        """Pass the warning on, and end the tasks that are cancelled or out of time."""
        warning = self._settings.warning_signal
        if warning and context.has_been_warned() and not self._warning_passed_on:
            self._warning_passed_on = True
            for lane in self._lanes:
                lane.warn(signal.Signals[f"SIG{warning}"])
        now = time.time()
        if now < self._next_look:
            return
        self._next_look = now + _TICK_SECONDS
        with contextlib.suppress(OSError):  # The notes will still be there at the next look.
            self._cancelled.read_new()
        for lane in self._lanes:
            if lane.position is not None and self._out_of_time():
                lane.send(signal.SIGKILL)
            elif lane in self._kill_at:
                if now > self._kill_at[lane]:
                    lane.send(signal.SIGKILL)
            elif not lane.may_move_on and self._is_cancelled(lane.position):
                self._kill_at[lane] = now + _SECONDS_BEFORE_KILL
                lane.send(signal.SIGTERM)

    def _out_of_time(self) -> bool:
        return self._may_requeue and self._deadline.has_passed()

    def _hand_out(self) -> list[Lane]:
        """Returns the lanes that have a task. After a warning no task starts, if a requeue can follow."""
        winding_down = (
            self._stopping or self._out_of_time() or (self._may_requeue and context.has_been_warned())
        )
        # Several lanes get one task at a time, so that no task waits behind a slow one while a lane is idle.
        most = MOST_TURNS if len(self._lanes) == 1 else 1
        for lane in self._lanes:
            turns: list[tuple[int, int]] = []
            while lane.position is None and self._waiting and len(turns) < most and not winding_down:
                if not self._is_cancelled(position := self._waiting.popleft()):
                    turns.append((position, self._starts[self._tasks[position].number]))
            if turns:
                lane.begin(turns, self._lanes)
        return [lane for lane in self._lanes if lane.position is not None]

    def _collect(self, lane: Lane, has_replied: bool) -> None:
        reply = os.read(lane.replies, 1) if has_replied else b""
        status, pid, was_signalled = None, lane.pid, lane in self._kill_at
        self._memory_kills.note_victims(each.pid for each in self._lanes)
        if not reply or was_signalled:
            if reply:
                lane.send(signal.SIGKILL)  # It has been sent a TERM that must not hit the next task.
            if (status := lane.exit_status(block=has_replied)) is None:
                return
        succeeded, position, untouched = lane.take_back()
        task = self._tasks[position].number
        self._succeeded.update(self._tasks[each].number for each in succeeded)
        self._waiting.extendleft(reversed(untouched))
        self._starts[task] += 1
        if status is not None:
            self._kill_at.pop(lane, None)
            last = lane.mend()
            reply = SUCCEEDED if last and (last.event, last.number) == (events.DONE, task) else reply
            if status in (-signal.SIGTERM, -signal.SIGKILL) and not (self._stopping or self._out_of_time()):
                time.sleep(_SECONDS_FOR_OWN_SIGNAL)
        if reply == SUCCEEDED:
            self._succeeded.add(task)
        elif self._stopping or task in self._cancelled.tasks:
            return
        elif was_signalled:  # The signal was meant for the lane's previous task, so this one runs again.
            self._waiting.appendleft(position)
        elif reply == PAUSED or (status is not None and status == self._settings.requeue_exit_code):
            self._paused.append(task)
            self._note(lane, events.PAUSED, task)
        elif reply != FAILED and self._out_of_time():
            self._fail(lane, task, timed_out=True)
        else:
            crash = {"status": status, "out_of_memory": pid in self._memory_kills.victims}
            if self._fail_or_retry(lane, task, **({} if reply == FAILED else crash)):
                self._waiting.append(position)

    def _fail_or_retry(self, lane: Lane, task: int, **facts: object) -> bool:
        """Returns whether the task has a retry left."""
        if self._setbacks[task] >= self._settings.retries:
            self._fail(lane, task, **facts)
            return False
        self._setbacks[task] += 1
        self._note(lane, events.SETBACK, task)
        return True

    def _fail(self, lane: Lane, task: int, **facts: object) -> None:
        self._failed.add(task)
        self._note(lane, events.FAILED, task, **{"attempt": self._assignment.attempt, **facts})

    def _note(self, lane: Lane, event: str, task: int, **facts: object) -> None:
        """Call this only while the lane is idle, so that its file has one writer at a time."""
        records.append(lane.outcomes, records.encode(event, task, (), time=time.time(), **facts))

    def _charge_requeues(self) -> None:
        for task in self._paused:
            if self._requeues[task] >= self._settings.max_requeues:
                self._fail(self._lanes[0], task, out_of_requeues=True)
            else:
                self._note(self._lanes[0], events.CHARGED, task)

    def _sign_off(self) -> int:
        progressed = len(self._succeeded) + len(self._failed) > self._ended_before
        if not progressed and self._may_requeue:
            self._charge_requeues()
        if all(self._has_ended(task.number) for task in self._tasks):
            # A cancelled task counts against the element too, so that no dependent job starts.
            all_succeeded = len(self._succeeded) == len(self._tasks)
            line, status = (protocol.FINISHED, 0) if all_succeeded else (protocol.CONCLUDED, 1)
        else:
            # Only an attempt in which no task ended or paused counts towards the launcher's max_requeues.
            line = protocol.WANTS_TO_CONTINUE if progressed or self._paused else protocol.WANTS_REQUEUE
            status = protocol.EXIT_REQUEUE
        records.append(self._lanes[0].outcomes, [line])
        return status
