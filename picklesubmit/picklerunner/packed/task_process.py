"""A child process that runs packed tasks one after another, with outcomes and logs of its own.

    packer --(tasks to run)--> task process --(one byte: how its last task ended)--> packer

The process is kept from task to task, since a fork costs many times what a short task does. Even waking the
packer costs as much as such a task, so the child keeps starting tasks for 20 ms before it replies.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import mmap
import os
import signal
import struct
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from .. import context, shutdown
from ..assignment import Assignment
from ..call_task import Caller
from ..format import events, protocol, records
from ..format.packed_inputs import PackedInputs, Place
from ..format.rank_info import share_of, showing_only
from ..format.records import Record
from ..system import import_hook, processes
from ..system.shared_disk import log, retry_io
from . import leftovers, summaries
from .variables import Variables

SUCCEEDED, FAILED, PAUSED = b"s", b"f", b"p"

# A message with this many tasks fits in 512 bytes, which every system's pipes deliver in one piece.
MOST_TASKS_AT_A_TIME = 60

# A message has the time, the routine kind of error and the input file. Then, for each task, it has the
# position in that file and the attempt.
_HEAD = struct.Struct("dqI")
_TASK = struct.Struct("II")
_SECONDS_WITHOUT_REPLY = 0.02
# After this long the child has surely begun the last task that it will run before it replies.
SECONDS_TO_SETTLE = 2 * _SECONDS_WITHOUT_REPLY
# A signal for the whole job may reach the child this long before it reaches the packer.
SECONDS_FOR_OWN_SIGNAL = 0.3
# The child writes these bytes in shared memory for the packer: which of the message's tasks it has reached,
# how many starts it has recorded, its reply if it exits instead of sending one, and the kind of its last
# error. Then comes one byte for each task, which is set if that task has failed.
_REACHED, _STARTED, _LAST_REPLY, _KIND_OF_ERROR = range(4)
_KIND = struct.Struct("I")
_FAILURES = _KIND_OF_ERROR + _KIND.size
_THREAD_VARIABLES = ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS")
# The next task waits this long for a process that is finishing a save, and then starts beside it.
_SECONDS_BEFORE_SETTING_ASIDE = 10.0
_MOST_SET_ASIDE = 8


class TaskToRun(NamedTuple):
    place: Place
    attempt: int


class _Exit:
    """What one child waits for as it exits. The packer records that, as a file has only one writer."""

    _FORMAT = struct.Struct("q255p")

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, self._FORMAT.size)
        self._noted = b""
        self.pid = 0
        self.has_ended = False

    def tell(self, task: int, awaited: str) -> None:
        self._shared[:] = self._FORMAT.pack(task, awaited.encode(errors="replace"))

    def note_in(self, outcomes: Path) -> None:
        task, awaited = self._FORMAT.unpack(self._shared)
        if (awaited := b"" if self.has_ended else awaited) != self._noted:
            self._noted = awaited
            shutdown.note(outcomes, task, awaited.decode(errors="replace"))


class TaskProcess:
    """Both sides of the pipes. It forks a new child whenever the last has died or been set aside."""

    def __init__(self, assignment: Assignment, inputs: PackedInputs, writer: int) -> None:
        # The number in the names of its outcomes and logs.
        self.writer = writer
        self.outcomes = assignment.outcomes(writer)
        self.pid: int | None = None
        self.replies = self._requests = -1
        self._assignment = assignment
        self.began = 0.0
        # The child may record an error of this kind as final by itself, since the packer would do no more.
        self.routine_kind = -1
        # Whether the child was forked for the present message.
        self.is_new = True
        self._inputs = inputs
        self._whole_up_to = 0
        self._to_run: list[TaskToRun] = []
        self._shared_state = mmap.mmap(-1, _FAILURES + MOST_TASKS_AT_A_TIME)
        self._summariser = summaries.Summariser(self.outcomes)
        # The last entry is for the latest child. Any other child has been set aside, or has just ended.
        self._exits: list[_Exit] = []
        self._leaving_since: float | None = None

    @property
    def current(self) -> TaskToRun | None:
        """The task that the child has reached, or None if the child is idle."""
        return self._to_run[self._shared_state[_REACHED]] if self._to_run else None

    @property
    def may_move_on(self) -> bool:
        """Whether the child may still start another task by itself, which a signal could then hit."""
        return time.monotonic() < self.began + SECONDS_TO_SETTLE

    @property
    def last_reply(self) -> bytes:
        """How the last task ended, if the child has then begun to exit instead of replying."""
        return self._shared_state[_LAST_REPLY : _LAST_REPLY + 1].strip(b"\0")

    @property
    def kind_of_error(self) -> int:
        return int(_KIND.unpack_from(self._shared_state, _KIND_OF_ERROR)[0])

    def settled_count(self) -> int | None:
        """How many of its tasks the child will run, once that is certain and their starts are recorded."""
        if not self._to_run or self.may_move_on:
            return None
        reached, started = self._shared_state[_REACHED:_LAST_REPLY]
        return started if started > reached else None

    def begin(self, to_run: list[TaskToRun], others: Sequence[TaskProcess]) -> None:
        """Sends the child its next tasks, which must all be from one input file."""
        self.is_new = self.pid is None
        if self.is_new:
            self._fork(others)
        self._to_run, self.began = to_run, time.monotonic()
        self._shared_state[:] = bytes(len(self._shared_state))
        with contextlib.suppress(BrokenPipeError):  # The child has just died, which the packer will notice.
            body = b"".join(_TASK.pack(place.position, attempt) for place, attempt in to_run)
            os.write(
                self._requests, _HEAD.pack(self.began, self.routine_kind, to_run[0].place.input_file) + body
            )

    def take_back(self) -> tuple[list[tuple[TaskToRun, bool]], TaskToRun, bool]:
        """Returns the earlier tasks and whether each succeeded; then the last, and whether it has started.

        Call this once the child has replied or died.
        """
        to_run, self._to_run = self._to_run, []
        reached, started = self._shared_state[_REACHED:_LAST_REPLY]
        earlier = [(task, not self._shared_state[_FAILURES + n]) for n, task in enumerate(to_run[:reached])]
        return earlier, to_run[reached], started > reached

    def warn(self, signal_number: int) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal_number)

    def send(self, signal_number: int) -> None:
        """Signals the child and any subprocesses of its task."""
        if self.pid is not None:
            processes.signal_group(self.pid, signal_number)

    def send_to_all(self, signal_number: int) -> None:
        """Like ``send``, but it also signals the children that have been set aside."""
        for child in self._exits:
            if not child.has_ended:
                processes.signal_group(child.pid, signal_number)

    def set_aside(self) -> bytes:
        """If the child is slow to exit after a success, stops waiting for it and returns its reply."""
        # With GPUs we keep waiting, or the next task would find their memory taken.
        if self.last_reply != SUCCEEDED or self._assignment.rank_info.gpus:
            return b""
        self._leaving_since = self._leaving_since or time.monotonic()
        if (
            time.monotonic() < self._leaving_since + _SECONDS_BEFORE_SETTING_ASIDE
            or len(self._exits) > _MOST_SET_ASIDE
        ):
            return b""
        self.pid = None
        self.close()
        return SUCCEEDED

    def follow_exits(self) -> bool:
        """Records what exiting children wait for, unless a task may be writing. True if any is alive."""
        for child in self._exits:
            if child.pid != self.pid and not child.has_ended and os.waitpid(child.pid, os.WNOHANG)[0]:
                processes.signal_group(child.pid, signal.SIGKILL)
                child.has_ended = True
        if not self._to_run or self.last_reply:
            for child in self._exits:
                child.note_in(self.outcomes)
            self._exits = [child for child in self._exits if not child.has_ended]
        return bool(self._exits)

    def exit_status(self, *, block: bool = False) -> int | None:
        """Returns None unless the process has just ended. A negative status is the signal that killed it."""
        if self.pid is None:
            return None
        pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
        if not pid:
            return None
        self.send(signal.SIGKILL)  # This ends any subprocesses that the child left behind.
        self.pid, self._exits[-1].has_ended = None, True
        self.close()
        return os.waitstatus_to_exitcode(status)

    def mend(self) -> Record | None:
        """Drops the half-written record that a crash may leave, and returns the last whole one."""
        reader = records.RecordReader(self.outcomes, self._whole_up_to)
        whole = retry_io(reader.read_new, self.outcomes)
        self._whole_up_to = reader.offset
        if reader.cut_short:
            retry_io(lambda: os.truncate(self.outcomes, reader.offset), self.outcomes)
        return whole[-1] if whole else None

    def close(self) -> None:
        """Closes the pipes, which tells the child process to exit."""
        for descriptor in (self.replies, self._requests):
            if descriptor >= 0:
                os.close(descriptor)
        self.replies = self._requests = -1

    def _fork(self, others: Sequence[TaskProcess]) -> None:
        requests, self._requests = os.pipe()
        self.replies, replies = os.pipe()
        self._exits.append(_Exit())
        self._leaving_since = None
        self.pid = self._exits[-1].pid = os.fork()
        with contextlib.suppress(OSError):  # Both processes set the group, as either may need it first.
            os.setpgid(self.pid, self.pid)
        if self.pid == 0:
            processes.die_with_parent()
            for other in others:
                other.close()
            try:
                self._serve(requests, replies)
            except Exception as error:  # The child must never unwind into the packer's code.
                log(f"picklesubmit: cannot store the outcome: {error!r}")
                os._exit(protocol.EXIT_CANNOT_WRITE)
        os.close(requests)
        os.close(replies)

    def _serve(self, requests: int, replies: int) -> NoReturn:
        assignment = self._assignment
        gc.freeze()  # This keeps garbage collection from walking the list of tasks and copying its pages.
        signal.set_wakeup_fd(-1)
        for signal_number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(signal_number, signal.SIG_DFL)
        if self.writer and not assignment.by_hand:
            self._open_own_logs()
        rank_info = assignment.rank_info._replace(gpus=self._take_share())
        caller = Caller(assignment._replace(rank_info=rank_info), self.writer)
        variables, own_exit, task = Variables(), self._exits[-1], 0
        import_hook.around_imports(lambda _: variables.importing())
        while message := os.read(requests, _HEAD.size + MOST_TASKS_AT_A_TIME * _TASK.size):
            began, routine_kind, input_file = _HEAD.unpack_from(message)
            to_run = list(_TASK.iter_unpack(message[_HEAD.size :]))
            for index, (position, attempt) in enumerate(to_run):
                variables.put_back()
                variables.set(
                    protocol.CURRENT_TASK_VARIABLE, f"{input_file} {position} {attempt} {self.writer}"
                )
                task = self._inputs[input_file][position].number
                reply = self._run_task(caller, input_file, position, attempt)
                self._shared_state[_FAILURES + index] = reply == FAILED
                _KIND.pack_into(self._shared_state, _KIND_OF_ERROR, caller.kind_of_error)
                if assignment.settings.fresh_process or leftovers.has_work_under_way():
                    self._shared_state[_LAST_REPLY] = reply[0]
                    if reply == FAILED:
                        _let_signal_reach_packer(time.monotonic() - began)
                    if not assignment.settings.fresh_process:
                        gc.collect()  # The next task may start before this process has ended.
                    shutdown.leave(0, functools.partial(own_exit.tell, task), has_returned=reply == SUCCEEDED)
                if reply == FAILED and caller.kind_of_error != routine_kind:
                    break
                if index + 1 == len(to_run) or not self._move_on(index + 1, reply, began):
                    break
                if reply == FAILED:
                    self._record_failure(self._inputs[input_file][position])
            if reply == FAILED:
                _let_signal_reach_packer(time.monotonic() - began)
            os.write(replies, reply)
        shutdown.leave(0, functools.partial(own_exit.tell, task))

    def _record_failure(self, task: Record) -> None:
        facts = {"time": time.time(), "attempt": self._assignment.attempt}
        records.append(self.outcomes, records.encode(events.FAILED, task.number, (), **facts))

    def _move_on(self, following: int, reply: bytes, began: float) -> bool:
        """Returns whether the child goes on to the task at ``following`` without replying to the packer."""
        # The child may treat an error as final only if no TERM handler can have raised it.
        is_final = reply == SUCCEEDED or (
            reply == FAILED and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        )
        if not is_final or context.has_been_warned():
            return False
        # This is written before the clock is read, so a packer that looks after the time is up sees it.
        self._shared_state[_REACHED] = following
        if time.monotonic() > began + _SECONDS_WITHOUT_REPLY:
            self._shared_state[_REACHED] = following - 1
            return False
        return True

    def _run_task(self, caller: Caller, input_file: int, position: int, attempt: int) -> bytes:
        # A task's output is the stretch of the log from its own start to the next task's.
        logs = None if self._assignment.by_hand else retry_io(_sizes_of_logs, self.outcomes)
        task = self._inputs[input_file][position]
        offset = caller.record_start(task, logs=logs, **self._assignment.facts_of_input_file(input_file))
        self._shared_state[_STARTED] += 1
        try:
            reply = FAILED if caller.run(task, attempt) else SUCCEEDED
        except context.RequeueRequested:
            reply = PAUSED
        if reply == SUCCEEDED and not attempt and len(self._inputs[input_file]) >= summaries.LARGE_INPUT_FILE:
            self._summariser.add(task.number, offset)
        else:
            self._summariser.drop()
        _tidy_up()
        return reply

    def _take_share(self) -> list[str]:
        """Narrow this process to its part of the element's CPUs and GPUs. Returns those GPUs."""
        siblings = self._assignment.settings.tasks_at_once or 1
        gpus = share_of(self._assignment.rank_info.gpus, self.writer, siblings)
        if siblings > 1:
            cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 1)
            for name in _THREAD_VARIABLES:
                if os.environ.get(name, str(cpus)) == str(cpus):  # Any other number is the user's choice.
                    os.environ[name] = str(max(1, cpus // siblings))
            if gpus:
                os.environ.update(showing_only(gpus, os.environ))
            # We know which CPUs are the element's only if Slurm has bound it to them.
            if hasattr(os, "sched_getaffinity") and len(allowed := sorted(os.sched_getaffinity(0))) == cpus:
                os.sched_setaffinity(0, share_of(allowed, self.writer, siblings))
        return gpus

    def _open_own_logs(self) -> None:
        folder, element = self._assignment.folder, self._assignment.element
        for descriptor, name in ((1, folder.stdout), (2, folder.stderr)):
            first, own = name(element, 0), name(element, self.writer)
            if first.is_symlink() and not own.is_symlink():  # The user has named the logs.
                named = first.readlink()
                own.symlink_to(named.with_stem(f"{named.stem}.{self.writer}") if named.is_file() else named)
            with retry_io(functools.partial(own.open, "ab"), own) as file:
                os.dup2(file.fileno(), descriptor)


def _let_signal_reach_packer(seconds_run: float) -> None:
    """Waits, since a TERM handler may have raised the error. The packer knows that only from its own TERM."""
    if seconds_run > SECONDS_TO_SETTLE:  # Quick failures must stay cheap, so they do not wait.
        time.sleep(min(SECONDS_FOR_OWN_SIGNAL, seconds_run / 2))


def _sizes_of_logs() -> list[int]:
    return [os.fstat(1).st_size, os.fstat(2).st_size]


def _tidy_up() -> None:
    """Undo what a task commonly leaves behind that would fail the next one."""
    signal.alarm(0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, f"__{name}__")
        if stream.closed:
            stream = open(descriptor, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, f"__{name}__", stream)
        setattr(sys, name, stream)
