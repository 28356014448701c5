"""Runs the many tasks of a packed element, so that one task's failure does not affect another.

    own hand, then own retries, then others' hands -> lanes -> a last line that tells the launcher what next

This process runs no code of the user's. A task that nobody has started is any element's to take, but once
started it stays with its element. An error is final only once "failed" has been added, because the task may
have raised only since the job was being stopped.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections import deque

from . import context, events, processes, protocol, records
from .assignment import Assignment, NotedTasks
from .claims import Claim, Tally
from .deadline import Deadline
from .earlier_runs import OtherAttempts
from .hands import Hands, Place, Solo
from .lane import FAILED, MOST_TURNS, PAUSED, SECONDS_FOR_OWN_SIGNAL, SECONDS_TO_SETTLE, SUCCEEDED, Lane, Turn
from .ledger import Ledger, is_late
from .memory_kills import MemoryKills
from .pool import Pool
from .protocol import Ending

_TICK_SECONDS = 0.25
_SECONDS_BETWEEN_LISTINGS = 4.0
_SECONDS_BEFORE_KILL = 3.0


class Packer:
    def __init__(self, assignment: Assignment, hands: Hands) -> None:
        self._assignment = assignment
        self._settings = settings = assignment.settings
        self._hands = hands
        self._lanes = [Lane(assignment, hands, number) for number in range(settings.tasks_at_once or 1)]
        self._other_attempts = OtherAttempts(assignment)
        self._ledger = Ledger(assignment)
        self._tally = Tally(assignment.folder, assignment.element)
        self._pool = None if Solo.of(assignment.element, settings.hand_count) else Pool(assignment, hands)
        self._claims: dict[Lane, Claim] = {}
        # Tasks that were started before. Those that need the whole time limit go ahead of all others.
        self._urgent: deque[int] = deque()
        self._again: deque[int] = deque()
        self._paused: list[int] = []
        self._cancelled = NotedTasks(assignment.folder, events.CANCEL)
        self._kill_at: dict[Lane, float] = {}
        self._deadline = Deadline(assignment.folder.deadline(assignment.element))
        self._may_requeue = settings.may_requeue and protocol.NO_REQUEUE_VARIABLE not in os.environ
        self._may_grow = bool(os.environ.get(protocol.MAY_GROW_VARIABLE))
        self._memory_kills = MemoryKills()
        self._first_began: float | None = None
        self._longest_turn = self._next_look = 0.0
        self._has_progressed = self._has_skipped = self._warning_passed_on = self._stopping = False

    def run(self) -> int:
        """Returns the element's exit status."""
        wake_up = processes.wake_on_signals()
        signal.signal(signal.SIGTERM, self._stop)
        self._tally.write(self._ledger.succeeded, is_needed=True)
        self._take_up_earlier_tasks()
        while True:
            self._look_around()
            self._hand_out()
            busy = [lane for lane in self._lanes if lane.turn]
            pause = (
                self._pool.pause() if self._pool and len(busy) < len(self._lanes) and self._may_take else None
            )
            if not busy:
                if pause is None:
                    break
                self._tally.write(self._ledger.succeeded, is_needed=True)
            longest = SECONDS_TO_SETTLE if self._claims else _TICK_SECONDS
            watched = [wake_up, *(lane.replies for lane in busy if not lane.last_reply)]
            ready = select.select(watched, [], [], longest if pause is None else min(pause, longest))[0]
            if wake_up in ready:
                os.read(wake_up, 4096)
            for lane in busy:
                self._collect(lane, lane.replies in ready)
        self._end_lanes(wake_up)
        if self._pool:
            self._pool.look_again()
        self._tally.write(self._ledger.succeeded, is_needed=bool(self._ledger.unfinished))
        return 128 + signal.SIGTERM if self._stopping else self._sign_off()

    def _end_lanes(self, wake_up: int) -> None:
        """Their exit handlers may take long, but must not cost the element its requeue."""
        for lane in self._lanes:
            lane.close()
        while True:
            for lane in self._lanes:
                lane.exit_status()
            if not (left := [lane for lane in self._lanes if lane.follow_exits()]):
                return
            for lane in left if self._out_of_time() else ():
                lane.send_to_all(signal.SIGKILL)
            if select.select([wake_up], [], [], _TICK_SECONDS)[0]:
                os.read(wake_up, 4096)

    def _stop(self, *_: object) -> None:
        self._stopping = True
        for lane in self._lanes:
            lane.send_to_all(signal.SIGTERM)

    def _take_up_earlier_tasks(self) -> None:
        ledger, lane = self._ledger, self._lanes[0]
        for task, interruption in ledger.interrupted.items():
            if interruption.began_late:
                ledger.cut_short.add(task)
            elif interruption.ending is Ending.OVERRAN:
                self._fail(lane, task, timed_out=True)
            elif interruption.ending is Ending.RETRY:  # The whole element was killed.
                memory = {"out_of_memory": True} if ledger.ran_out_of_memory(interruption) else {}
                self._fail_or_retry(
                    lane, task, status=-signal.SIGKILL, attempt=interruption.attempt, **memory
                )
        for task in sorted(self._left_to_run(), key=ledger.starts.__getitem__):
            (self._urgent if task in ledger.cut_short else self._again).append(task)

    def _left_to_run(self) -> list[int]:
        ended = self._ledger.failed | self._cancelled.tasks
        return [task for task in self._ledger.unfinished if task not in ended]

    def _task_at(self, place: Place) -> int:
        return self._hands.input_at(place).number

    def _look_around(self) -> None:
        """Pass the warning on, give up what waits behind a slow task, and end tasks that must not go on."""
        warning = self._settings.warning_signal
        if warning and context.has_been_warned() and not self._warning_passed_on:
            self._warning_passed_on = True
            for lane in self._lanes:
                lane.warn(signal.Signals[f"SIG{warning}"])
        for lane in self._lanes:
            lane.follow_exits()
        for lane in list(self._claims):
            if count := lane.settled_count():
                self._advance(lane, count, keep=False)
        now = time.time()
        if now < self._next_look:
            return
        self._next_look = now + _TICK_SECONDS
        with contextlib.suppress(OSError):  # The notes will still be there at the next look.
            self._cancelled.read_if_due(_SECONDS_BETWEEN_LISTINGS)
        for lane in self._lanes:
            if lane.turn and self._out_of_time():
                lane.send(signal.SIGKILL)
            elif lane in self._kill_at:
                if now > self._kill_at[lane]:
                    lane.send(signal.SIGKILL)
            elif not lane.may_move_on and (turn := lane.turn) and self._is_cancelled(turn.place):
                self._kill_at[lane] = now + _SECONDS_BEFORE_KILL
                lane.send(signal.SIGTERM)

    def _is_cancelled(self, place: Place) -> bool:
        return self._task_at(place) in self._cancelled.tasks

    def _out_of_time(self) -> bool:
        return self._may_requeue and self._deadline.has_passed()

    @property
    def _is_winding_down(self) -> bool:
        """After a warning no task starts, if a requeue can follow."""
        return self._stopping or self._out_of_time() or (self._may_requeue and context.has_been_warned())

    @property
    def _may_take(self) -> bool:
        """Another's task is left alone if it would probably run into this element's time limit."""
        has_time = self._deadline.seconds_left() > self._longest_turn
        return has_time and not (self._is_winding_down or self._assignment.by_hand)

    def _hand_out(self) -> None:
        for lane in self._lanes:
            if lane.turn:
                continue
            if self._is_winding_down:
                self._advance(lane, 0, keep=False)
            elif turns := self._next_turns(lane):
                lane.begin(turns, self._lanes)
                self._first_began = self._first_began or lane.began

    def _next_turns(self, lane: Lane) -> list[Turn]:
        pool = self._pool
        while True:
            if claim := self._claims.get(lane):
                if turns := self._turns_of(lane, claim):
                    return turns
            elif not self._urgent and pool and (claim := pool.take_own()):
                self._claims[lane] = claim
            elif waiting := self._urgent or self._again:
                if self._other_attempts.have_value(task := waiting.popleft()):
                    self._ledger.note_success(task)
                elif task not in self._cancelled.tasks:
                    place = self._hands.find(task, self._ledger.unfinished[task])
                    return [Turn(place, self._ledger.starts[task])]
            elif pool and self._may_take and (claim := pool.take_any()):
                self._claims[lane] = claim
            else:
                return []

    def _turns_of(self, lane: Lane, claim: Claim) -> list[Turn]:
        """The run's tasks up to the next that must not start. If that is the very next, it is passed over."""
        assert self._pool
        places = self._pool.places(claim, MOST_TURNS)
        done, cancelled = self._other_attempts.tasks_with_values(), self._cancelled.tasks
        tasks = list(map(self._task_at, places))
        count = next((n for n, task in enumerate(tasks) if task in done or task in cancelled), len(tasks))
        if not count:
            self._has_skipped |= tasks[0] not in done
            self._advance(lane, 1, keep=True)
        return [Turn(place, 0) for place in places[:count]]

    def _advance(self, lane: Lane, count: int, *, keep: bool) -> None:
        claim = self._claims.pop(lane, None)
        if claim and self._pool and (kept := self._pool.advance(claim, count, keep=keep)):
            self._claims[lane] = kept

    def _collect(self, lane: Lane, has_replied: bool) -> None:
        reply = os.read(lane.replies, 1) if has_replied else b""
        status, pid, was_signalled = None, lane.pid, lane in self._kill_at
        self._memory_kills.note_victims(each.pid for each in self._lanes)
        if not reply or was_signalled:
            if reply:
                lane.send(signal.SIGKILL)  # It has been sent a TERM that must not hit the next task.
            status = lane.exit_status(block=has_replied and not lane.last_reply)
            if status is None and (was_signalled or not (reply := lane.set_aside())):
                return
        self._longest_turn = max(self._longest_turn, time.monotonic() - lane.began)
        with contextlib.suppress(OSError):  # The next task must not start if it has been cancelled.
            self._cancelled.read_if_due(_TICK_SECONDS)
        ended, (place, _), has_started = lane.take_back()
        for each, has_succeeded in ended:
            self._note_quick_end(each.place, has_succeeded)
        task = self._task_at(place)
        if status is not None:
            self._kill_at.pop(lane, None)
            reply = reply or lane.last_reply
            last = lane.mend()
            if last and last.number == task and last.event in (events.START, events.ERROR, events.DONE):
                has_started, reply = True, SUCCEEDED if last.event == events.DONE else reply
                if last.event == events.ERROR and self._out_of_time():  # It had raised before we killed it.
                    reply = FAILED
            if status in (-signal.SIGTERM, -signal.SIGKILL) and not (self._stopping or self._out_of_time()):
                time.sleep(SECONDS_FOR_OWN_SIGNAL)
        # A lane's death is not laid on a task that had yet to begin, unless no lane can begin any.
        is_taken = has_started or (lane.is_new and not (ended or self._stopping or was_signalled))
        if not is_taken and lane not in self._claims:
            self._again.appendleft(task)
        if is_taken:
            self._ledger.unfinished[task] = place.hand
            self._ledger.starts[task] += has_started
            crash = {"status": status, "out_of_memory": pid in self._memory_kills.victims}
            self._judge(lane, task, reply, crash, was_signalled=was_signalled)
        self._advance(lane, len(ended) + is_taken, keep=True)

    def _note_quick_end(self, place: Place, has_succeeded: bool) -> None:
        self._has_progressed = True
        if has_succeeded:
            self._ledger.succeeded += 1
        else:
            self._ledger.unfinished[task := self._task_at(place)] = place.hand
            self._ledger.failed.add(task)

    def _judge(
        self, lane: Lane, task: int, reply: bytes, crash: dict[str, int | None], *, was_signalled: bool
    ) -> None:
        """Decide what follows the last task of a lane's turns."""
        if reply == SUCCEEDED:
            self._ledger.note_success(task)
            self._has_progressed = True
        elif task in self._cancelled.tasks:
            with contextlib.suppress(OSError):  # Its retry waits for this, but not for ever.
                self._note(lane, events.STOPPED, task)
        elif self._stopping:
            return
        elif was_signalled:  # The signal was meant for the lane's previous task, so this one runs again.
            self._again.appendleft(task)
        elif reply == PAUSED or (crash["status"] or 0) == self._settings.requeue_exit_code:
            self._paused.append(task)
            self._note(lane, events.PAUSED, task)
        elif reply != FAILED and self._out_of_time():
            began_late = is_late(lane.began, self._first_began or lane.began, time.monotonic())
            if began_late and task not in self._ledger.cut_short:
                self._has_progressed = True  # It goes first next time, so this cannot go on for ever.
                self._note(lane, events.PAUSED, task, cut_short=True)
            else:
                self._fail(lane, task, timed_out=True)
        elif self._fail_or_retry(lane, task, **({} if reply == FAILED else crash)):
            self._again.append(task)

    def _fail_or_retry(self, lane: Lane, task: int, **facts: object) -> bool:
        """Returns whether the task is to be retried. One that will get more memory keeps its retries."""
        if self._ledger.setbacks[task] >= self._settings.retries or (
            self._may_grow and facts.get("out_of_memory")
        ):
            self._fail(lane, task, **facts)
            return False
        self._ledger.setbacks[task] += 1
        self._note(lane, events.SETBACK, task)
        return True

    def _fail(self, lane: Lane, task: int, **facts: object) -> None:
        self._ledger.failed.add(task)
        self._has_progressed = True
        self._note(lane, events.FAILED, task, **{"attempt": self._assignment.attempt, **facts})

    def _note(self, lane: Lane, event: str, task: int, **facts: object) -> None:
        """Call this only while the lane is idle, so that its file has one writer at a time."""
        facts |= self._assignment.facts_of_hand(self._ledger.unfinished[task])
        records.append(lane.outcomes, records.encode(event, task, (), time=time.time(), **facts))

    def _charge_requeues(self) -> None:
        for task in self._paused:
            if self._ledger.requeues[task] >= self._settings.max_requeues:
                self._fail(self._lanes[0], task, out_of_requeues=True)
            else:
                self._note(self._lanes[0], events.CHARGED, task)

    def _sign_off(self) -> int:
        has_progressed = self._has_progressed
        if not has_progressed and self._may_requeue:
            self._charge_requeues()
        # It comes back for the tasks that it had no time to take, since the others may all end as it does.
        has_left_some = self._pool and self._pool.pause() is not None and not self._assignment.by_hand
        if self._left_to_run() or (has_left_some and self._may_requeue):
            # Only an attempt in which no task ended or paused counts towards the launcher's max_requeues.
            line = protocol.WANTS_TO_CONTINUE if has_progressed or self._paused else protocol.WANTS_REQUEUE
            status = protocol.EXIT_REQUEUE
        elif self._ledger.unfinished or self._has_skipped:
            line, status = protocol.CONCLUDED, 1  # A job that depends on this one must not start.
        else:
            line, status = protocol.FINISHED, 0
        records.append(self._lanes[0].outcomes, [line])
        return status
