"""The detached process that runs one submission's elements, and ends when they have.

    config on stdin -> detach -> loop: start what fits, reap, keep time -> markers and notes in the folder

A client cancels by leaving a note, which works from any machine that sees the folder.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import select
import signal
import sys
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import TYPE_CHECKING

from ...picklerunner.format.layout import DELETED_PREFIX, SubmissionFolder
from ...picklerunner.format.protocol import EXIT_CANNOT_WRITE, GROUP_NOTICE, RUNS_AGAIN, Ending
from ...picklerunner.packed import claims, failure_limit
from ...picklerunner.system import processes
from ...picklerunner.system.shared_disk import (
    NO_ROOM,
    SECONDS_FOR_ERRORS,
    SECONDS_FOR_ROOM,
    is_temporary,
    retry_io,
    with_room,
)
from ..backends.local.config import SupervisorConfig, announce
from ..backends.local.gpu_locks import GpuPool
from ..store.heartbeats import SECONDS_BETWEEN_BEATS
from ..store.scheduler_log import SchedulerLog, end_now
from ..store.transactions import Phase, deciding_phase
from .awaited import AwaitedSweeps
from .element import RunningElement
from .more_time import allowances_after
from .slots import Slots

if TYPE_CHECKING:
    from .followers import Followers

_TICK_SECONDS = 0.1


class Supervisor:
    def __init__(self, config: SupervisorConfig) -> None:
        self._config = config
        self._folder = SubmissionFolder(Path(config.folder))
        self._scheduler_log = SchedulerLog(self._folder)
        self._gpus = GpuPool(config.gpus)
        self._pending = deque(() if config.waits_for_inputs else config.elements)
        self._slots = Slots(self._folder.sweep, config.elements_at_once, are_shared=config.shares_machine)
        # Each has a slot.
        self._running: dict[RunningElement, int] = {}
        self._endings: defaultdict[int, list[Ending]] = defaultdict(list)
        self._last_heartbeat = time.monotonic()
        self._quitting = False
        self._full_since: float | None = None
        self._awaited = AwaitedSweeps(config.after_sweeps, config.allow_failed)
        self._followers: Followers | None = None
        if config.waits_for_inputs:
            from . import followers  # Few runs need the tracker, and every run would pay for importing it.

            self._followers = followers.Followers(self._folder, self._scheduler_log)

    def handle_signals(self) -> None:
        """Whatever the client ignored or blocked, the tasks start with the defaults."""
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            # A dry run outlives its terminal, and a Ctrl-C that the client was told to ignore.
            stops = number != signal.SIGHUP and signal.getsignal(number) != signal.SIG_IGN
            handler = self._quit if stops else lambda *_: None
            signal.signal(number, handler if self._config.dry_run else signal.SIG_DFL)
        signal.signal(signal.SIGTERM, self._quit)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def run(self) -> None:
        wake_up = processes.wake_on_signals()
        while True:
            # While the folder is away, an ended task would seem to have left no outcome.
            if self._keep_in_touch() or self._quitting:
                self._reap()
                self._release_followers()
                self._start_what_fits()
            if not (self._pending or self._running or (self._followers and self._followers.waiting)):
                return
            if select.select([wake_up], [], [], _TICK_SECONDS)[0]:
                os.read(wake_up, 4096)

    def _quit(self, *_: object) -> None:
        self._quitting = True

    def _keep_in_touch(self) -> bool:
        """Returns ``False`` while the folder has an error that may pass."""
        try:
            self._scheduler_log.read_new()
            self._folder.attempts.stat()
            if time.monotonic() - self._last_heartbeat > SECONDS_BETWEEN_BEATS:
                os.utime(self._folder.supervisor)
                self._last_heartbeat = time.monotonic()
        except OSError as error:  # A passing error is no reason to end the tasks.
            is_long = time.monotonic() - self._last_heartbeat > SECONDS_FOR_ERRORS
            if isinstance(error, FileNotFoundError) and (is_long or _is_being_removed()):
                self._quit()
            return is_long or not is_temporary(error, self._folder.path)
        return True

    def _is_cancelled(self, element: int) -> bool:
        end = self._scheduler_log.ends.get(element)
        is_flagged = element in self._scheduler_log.cancelled_elements
        return self._quitting or is_flagged or (end is not None and end.state == "CANCELLED")

    def _is_halted(self, element: int) -> bool:
        return self._scheduler_log.is_halted and not self._folder.next_attempt(element)

    def _is_spare(self, element: int) -> bool:
        """Whether it is a packed element for which the others have left nothing to do."""
        if not self._config.tasks_at_once or element in self._scheduler_log.allowances:
            return False
        with contextlib.suppress(OSError):
            return self._folder.drained.exists() and not claims.is_needed(self._folder, element)
        return False

    def _reap(self) -> None:
        for running in list(self._running):
            if self._is_cancelled(running.element):
                running.stop("CANCELLED")
            if not running.advance():
                self._slots.give_back(self._running.pop(running))
                self._gpus.give_back(running.gpus)
                self._record_ending(running)

    def _record_ending(self, running: RunningElement) -> None:
        element = running.element
        marker = running.conclude(self._endings[element])
        more = {} if marker.ending is Ending.DONE else allowances_after(running, self._config, self._folder)
        self._pending.extend(more)
        # The marker comes before an end is noted, or the note would tell of what the files do not explain.
        with contextlib.suppress(OSError):
            if marker.ending not in (Ending.DONE, *RUNS_AGAIN) and not (more or self._is_cancelled(element)):
                self._count_failure(element)
        with contextlib.suppress(OSError):
            with_room(lambda: self._scheduler_log.add_allowances(more))
            write = functools.partial(marker.write, self._folder.marker(element, running.attempt))
            write() if self._is_cancelled(element) else with_room(write)
        if marker.ending and marker.ending in RUNS_AGAIN:
            self._endings[element].append(marker.ending)
            # Were it to wait for all the others, none would have failed for good before all had started.
            goes_first = self._config.max_failures and marker.ending is Ending.RETRY
            self._pending.insert(0 if goes_first else len(self._pending), element)
        elif marker.ending is not Ending.DONE and element not in more:
            self._note_end(element, running.stopped_as or "FAILED", f"{marker.status}:0")

    def _count_failure(self, element: int) -> None:
        """A packed element counts its own tasks."""
        config = self._config
        if config.max_failures and not config.tasks_at_once:
            self._scheduler_log.is_halted |= failure_limit.count_failure(
                self._folder.sweep, config.counted_together, element, config.max_failures
            )

    def _release_followers(self) -> None:
        if not (followers := self._followers):
            return
        with contextlib.suppress(OSError):  # The next look tries again.
            for element in followers.release(lambda own: self._is_cancelled(own) or self._is_halted(own)):
                if followers.has_only_cancelled_tasks(element):
                    self._note_end(element, "CANCELLED")
                else:
                    self._pending.append(element)

    def _start_what_fits(self) -> None:
        may_start = self._awaited.let_tasks_start()
        while self._pending:
            first = self._pending[0]
            if (
                may_start is False
                or self._is_cancelled(first)
                or self._is_spare(first)
                or self._is_halted(first)
            ):
                self._note_end(self._pending.popleft(), "CANCELLED")
                continue
            if not may_start or (slot := self._slots.take()) is None:
                return
            if (gpus := self._gpus.take(self._config.gpus_per_element)) is None:
                self._slots.give_back(slot)
                return
            allowance = self._scheduler_log.allowances.get(element := self._pending.popleft())
            time_limit = allowance.time if allowance else self._config.time_limit
            running = RunningElement(self._config, self._folder, element, gpus, time_limit)
            if self._start(running):
                self._running[running] = slot
                continue
            self._slots.give_back(slot)
            self._gpus.give_back(gpus)
            if self._full_since:
                return

    def _start(self, running: RunningElement) -> bool:
        """On a full disk, the element is pending again. To wait here would leave the others unwatched."""
        full_since, self._full_since = self._full_since, None
        try:
            return running.start()
        except OSError as error:
            if error.errno in NO_ROOM:
                self._full_since = full_since or time.monotonic()
            if self._full_since and time.monotonic() < self._full_since + SECONDS_FOR_ROOM:
                self._pending.appendleft(running.element)
            else:
                self._note_end(running.element, "FAILED", f"{EXIT_CANNOT_WRITE}:0")
            return False

    def _note_end(self, element: int, state: str, exit_code: str = "") -> None:
        end = end_now(state, f"{self._config.job}_{element}", self._folder.next_attempt(element), exit_code)
        with contextlib.suppress(OSError):
            self._scheduler_log.add_ends({element: end})
            self._end_other_roles(element)

    def _end_other_roles(self, failed: int) -> None:
        for role, path in enumerate(self._config.group):
            folder, job = SubmissionFolder(Path(path)), f"{self._config.job}_{role}"
            (notes := SchedulerLog(folder)).read_new()
            if role not in notes.ends:
                with folder.job_log(job).open("a") as log:
                    print(GROUP_NOTICE, failed, file=log)
                notes.add_ends({role: end_now("CANCELLED", job, folder.next_attempt(role) + 1)})


def _is_being_removed() -> bool:
    """The submission's folder is this process's working directory, so it is found even after a move."""
    if (path := _working_directory()) is None:
        return True
    folder = SubmissionFolder(path)
    if folder.sweep.path.name.startswith(DELETED_PREFIX):
        return True
    try:
        # A folder that has been moved away for a moment has no number.
        return path.name.isdecimal() and deciding_phase(folder) is Phase.REFUSED
    except FileNotFoundError:
        return _working_directory() in (None, path)  # Otherwise it has just been moved again.


def _working_directory() -> Path | None:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def main() -> None:
    config = SupervisorConfig(**json.load(sys.stdin))
    folder = SubmissionFolder(Path(config.folder))
    # The client waits for this process's pipes, which the child closes once it has announced itself.
    if os.fork():
        os._exit(0)
    if not config.dry_run:  # A dry run stays where Ctrl-C reaches it.
        os.setsid()
    retry_io(lambda: os.chdir(folder.path), folder.path)
    log = retry_io(lambda: folder.job_log(config.job).open("ab"), folder.path)
    (supervisor := Supervisor(config)).handle_signals()
    retry_io(lambda: announce(folder), folder.path)
    with open(os.devnull, "rb") as nothing, log:
        for source, descriptor in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(source.fileno(), descriptor)
    supervisor.run()
