"""Ending the process once its outcome is stored, whatever the task left running."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

_SECONDS_FOR_LEFTOVERS = 2.0
_SECONDS_FOR_EXIT_HANDLERS = 60.0


def leave(status: int) -> NoReturn:
    """Exit as a script does, flushing files and running exit handlers, but do not hold the allocation."""
    _after(_SECONDS_FOR_LEFTOVERS, lambda: _abandon_leftovers(status))
    _after(_SECONDS_FOR_EXIT_HANDLERS, lambda: os._exit(status))
    sys.exit(status)


def _after(seconds: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # The task may have used up the thread limit.
        timer.start()


def _abandon_leftovers(status: int) -> None:
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        # The interpreter would wait for these threads before it ran the exit handlers.
        atexit._run_exitfuncs()
        os._exit(status)
