"""A child process that runs packed tasks one after another, with outcomes and logs of its own.

    packer --(turns: tasks to run)--> lane --(one byte: how its last task ended)--> packer

The process is kept from task to task, since a fork costs many times what a short task does. Even waking the
packer costs as much as one, so the lane takes turn after turn for as long as they succeed within a moment.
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
from typing import NoReturn

from . import context, processes, protocol, records, shutdown
from .assignment import Assignment
from .calling import Caller, log
from .rank_info import gpu_variable, share_of
from .records import Record
from .shared_disk import patiently

SUCCEEDED, FAILED, PAUSED = b"s", b"f", b"p"

# This many turns fit in 512 bytes, which every system's pipes deliver in one piece.
MOST_TURNS = 60

# A turn is a task's position among those of the element, and its attempt.
_TURN = struct.Struct("II")
_BEGAN = struct.Struct("d")
_SECONDS_ON_ITS_OWN = 0.02
_THREAD_VARIABLES = ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS")


class Lane:
    def __init__(self, assignment: Assignment, tasks: Sequence[Record], number: int) -> None:
        self.number = number
        self.outcomes = assignment.outcomes(number)
        self.pid: int | None = None
        self.replies = self._requests = -1
        self._assignment = assignment
        self._tasks = tasks
        self._whole_up_to = 0
        self._turns: list[tuple[int, int]] = []
        self._began = 0.0
        # The child process writes here which of the turns it has reached.
        self._reached = mmap.mmap(-1, 1)

    @property
    def position(self) -> int | None:
        """The position of the task that the lane is running, or None if it is idle."""
        return self._turns[self._reached[0]][0] if self._turns else None

    @property
    def may_move_on(self) -> bool:
        """Whether the lane may still start another task by itself, which a signal could then hit."""
        return time.monotonic() < self._began + 2 * _SECONDS_ON_ITS_OWN

    def begin(self, turns: list[tuple[int, int]], others: Sequence[Lane]) -> None:
        if self.pid is None:
            self._fork(others)
        self._turns, self._began, self._reached[0] = turns, time.monotonic(), 0
        with contextlib.suppress(BrokenPipeError):  # It has just died, which the packer will notice.
            message = _BEGAN.pack(self._began) + b"".join(_TURN.pack(*turn) for turn in turns)
            os.write(self._requests, message)

    def take_back(self) -> tuple[list[int], int, list[int]]:
        """Returns the positions that succeeded, the last one started, and those not started.

        Call this once the lane has replied or died.
        """
        positions, reached = [position for position, _ in self._turns], self._reached[0]
        self._turns = []
        return positions[:reached], positions[reached], positions[reached + 1 :]

    def warn(self, number: int) -> None:
        if self.pid is not None:
            os.kill(self.pid, number)

    def send(self, number: int) -> None:
        """Signals the lane and any subprocesses of its task."""
        if self.pid is not None:
            processes.signal_group(self.pid, number)

    def exit_status(self, *, block: bool = False) -> int | None:
        """Returns None unless the process has just ended. A negative status is the signal that killed it."""
        if self.pid is None:
            return None
        pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
        if not pid:
            return None
        self.send(signal.SIGKILL)  # This ends any subprocesses that it left behind.
        self.pid = None
        self.close()
        return os.waitstatus_to_exitcode(status)

    def mend(self) -> Record | None:
        """Drops the half-written record that a crash may leave, and returns the last whole one."""
        reader = records.RecordReader(self.outcomes, self._whole_up_to)
        whole = patiently(reader.read_new, self.outcomes)
        self._whole_up_to = reader.offset
        if reader.cut_short:
            patiently(lambda: os.truncate(self.outcomes, reader.offset), self.outcomes)
        return whole[-1] if whole else None

    def close(self) -> None:
        """Closes the pipes, which tells the child process to exit."""
        for descriptor in (self.replies, self._requests):
            if descriptor >= 0:
                os.close(descriptor)
        self.replies = self._requests = -1

    def _fork(self, others: Sequence[Lane]) -> None:
        requests, self._requests = os.pipe()
        self.replies, replies = os.pipe()
        self.pid = os.fork()
        with contextlib.suppress(OSError):  # Both processes set the group, as either may need it first.
            os.setpgid(self.pid, self.pid)
        if self.pid == 0:
            processes.die_with_parent()
            for lane in others:
                lane.close()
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
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        if self.number and not assignment.by_hand:
            self._open_own_logs()
        rank_info = assignment.rank_info._replace(gpus=self._take_share())
        caller = Caller(assignment._replace(rank_info=rank_info), self.outcomes)
        while message := os.read(requests, _BEGAN.size + MOST_TURNS * _TURN.size):
            (began,) = _BEGAN.unpack_from(message)
            for place, turn in enumerate(_TURN.iter_unpack(message[_BEGAN.size :])):
                self._reached[0] = place
                reply = self._take_turn(caller, *turn)
                if (
                    reply != SUCCEEDED
                    or time.monotonic() > began + _SECONDS_ON_ITS_OWN
                    or context.has_been_warned()
                ):
                    break
            os.write(replies, reply)
        shutdown.leave(0)

    def _take_turn(self, caller: Caller, position: int, attempt: int) -> bytes:
        os.environ[protocol.TURN_VARIABLE] = f"{position} {attempt}"
        # A task's output is the stretch of the log from its own start to the next task's.
        logs = None if self._assignment.by_hand else patiently(_sizes_of_logs, self.outcomes)
        try:
            reply = FAILED if caller.run(self._tasks[position], attempt, logs=logs) else SUCCEEDED
        except context.RequeueRequested:
            reply = PAUSED
        _tidy_up()
        return reply

    def _take_share(self) -> list[str]:
        """Narrow this process to its part of the element's CPUs and GPUs. Returns those GPUs."""
        lanes = self._assignment.settings.tasks_at_once or 1
        gpus = share_of(self._assignment.rank_info.gpus, self.number, lanes)
        if lanes > 1:
            cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 1)
            for name in _THREAD_VARIABLES:
                if os.environ.get(name, str(cpus)) == str(cpus):  # Any other number is the user's choice.
                    os.environ[name] = str(max(1, cpus // lanes))
            if gpus:
                os.environ[gpu_variable(os.environ)] = ",".join(gpus)
            # We know which CPUs are the element's only if Slurm has bound it to them.
            if hasattr(os, "sched_getaffinity") and len(allowed := sorted(os.sched_getaffinity(0))) == cpus:
                os.sched_setaffinity(0, share_of(allowed, self.number, lanes))
        return gpus

    def _open_own_logs(self) -> None:
        folder, element = self._assignment.folder, self._assignment.element
        for descriptor, name in ((1, folder.stdout), (2, folder.stderr)):
            first, own = name(element, 0), name(element, self.number)
            if first.is_symlink() and not own.is_symlink():  # The user has named the logs.
                named = first.readlink()
                own.symlink_to(named.with_stem(f"{named.stem}.{self.number}") if named.is_file() else named)
            with patiently(functools.partial(own.open, "ab"), own) as file:
                os.dup2(file.fileno(), descriptor)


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
