"""Ending the process once its outcome is stored, as a script ends: after its threads, children and handlers.

Python itself does the waiting. Two extra threads report what it waits for, and end a wait that lasts too
long.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from . import context
from .format import events, protocol, records
from .system.shared_disk import log

MOST_SECONDS = 30 * 60.0
# An error is reported, and a retry starts, only once the process has ended.
_SECONDS_AFTER_FAILURE = 20.0
# Exit handlers get this long once we have stopped waiting for threads and children.
SECONDS_FOR_EXIT_HANDLERS = 60.0
# A job that ran into its limit would count as failed for the jobs that depend on it, and not be requeued.
_SECONDS_BEFORE_LIMIT = 5.0
_SECONDS_FOR_LAST_HANDLERS = 2.0
_SECONDS_BEFORE_ASKING = 2.5
_SECONDS_BETWEEN_LOOKS = 0.5


def leave(
    status: int, tell: Callable[[str], None] = lambda _: None, *, has_returned: bool = True
) -> NoReturn:
    """Exits the process. ``tell`` is called with a description of whatever the exit waits for."""
    watch = _Watch(status, tell, has_returned)
    # Both threads start now, since Python may refuse to start one once it has begun to exit.
    for action in (watch.follow, watch.enforce_end):
        with contextlib.suppress(RuntimeError):  # The task may have used up the thread limit.
            threading.Thread(target=action, daemon=True).start()
    sys.exit(status)


class _Watch:
    def __init__(self, status: int, tell: Callable[[str], None], has_returned: bool) -> None:
        self._status, self._tell, self._has_returned = status, tell, has_returned
        # After the warning the limit is near anyway, and the task may be saving its state for a requeue.
        waits_long = has_returned or context.has_been_warned()
        self._give_up_at = time.time() + (MOST_SECONDS if waits_long else _SECONDS_AFTER_FAILURE)
        self._end_at = self._give_up_at + SECONDS_FOR_EXIT_HANDLERS

    def follow(self) -> None:
        told, began = "", time.time()
        # Most waits are short, and need not trouble Slurm.
        known = float(os.environ.get("SLURM_JOB_END_TIME") or "inf") - _SECONDS_BEFORE_LIMIT
        limit = min(began + _SECONDS_BEFORE_ASKING, known)
        time.sleep(_SECONDS_BETWEEN_LOOKS)  # An ordinary exit may take this long, and is not worth a line.
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if (awaited := _awaited()) and awaited != told:
                told = awaited
                log(f"picklesubmit: the task has ended, and its process waits for {told}")
                self._tell(told)
            if time.time() > limit:  # The limit may have been extended.
                limit = self._time_limit() - _SECONDS_BEFORE_LIMIT
            if time.time() > min(self._give_up_at, limit):
                break
        self._end_at = min(self._end_at, limit + _SECONDS_FOR_LAST_HANDLERS)
        log(f"picklesubmit: no time is left to wait for {told or 'the process'}; its work may be incomplete")
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.kill()
        if _lasting_threads():  # Python would wait for them before it ran the exit handlers.
            atexit._run_exitfuncs()
            os._exit(self._status)

    def enforce_end(self) -> None:
        while time.time() < self._end_at:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(self._status)

    def _time_limit(self) -> float:
        if "SLURM_JOB_ID" in os.environ:
            from .system import job_state  # It imports subprocess, which most tasks can do without.

            return job_state.own_end_time()
        # A local run that has its value loses nothing by running into the limit.
        return math.inf if self._has_returned else float(os.environ.get(protocol.DEADLINE_VARIABLE, "inf"))


def note(outcomes: Path, task: int, awaited: str) -> None:
    """Tells clients what the task's process waits for; or with "", that it has ended."""
    record = records.encode(events.FINISHING, task, (), **({"waits_for": awaited} if awaited else {}))
    with contextlib.suppress(OSError), outcomes.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
        # The launcher reads only the last line, so that is repeated.
        last = filter(file.read().endswith, (protocol.FINISHED, protocol.WANTS_REQUEUE))
        records.append(outcomes, [b"".join([*record, *last])], retry=False)


def _lasting_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if not thread.daemon and thread is not threading.main_thread()
    ]


def _awaited() -> str:
    names = [f"thread {thread.name!r}" for thread in _lasting_threads()]
    if process := sys.modules.get("multiprocessing.process"):
        # active_children() would reap them, in a race with the main thread.
        children = [child for child in list(process._children) if not child.daemon]
        names += sorted(f"process {child.name!r}" for child in children)
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    module = frame.f_globals.get("__name__") if frame else None
    if frame and frame.f_code.co_name == "<module>":  # The main thread has not begun to exit yet.
        return ""
    if module == "threading" or (module == "multiprocessing.util" and names):
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
    return f"exit handler {module}.{frame.f_code.co_name}" if frame else "an exit handler"
