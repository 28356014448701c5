"""Staying safe when another thread forks, as ``multiprocessing`` does.

A forked child inherits every lock and open pipe, but not the threads that would release or close them.
"""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any

# Reentrant, so that a signal handler which forks cannot deadlock its own thread.
_starting = threading.RLock()


def in_every_child(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=reset)


def start_process(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """``subprocess.Popen``, during which no other thread can fork.

    A child forked in that time would keep the command's ends of the pipes open, so our reads would never end.
    """
    with _starting:
        return subprocess.Popen(command, **options)


def _renew_lock() -> None:
    global _starting
    _starting = threading.RLock()


if hasattr(os, "register_at_fork"):
    # The lambdas look the lock up at each fork, because a child has a new one.
    os.register_at_fork(
        before=lambda: _starting.acquire(),
        after_in_parent=lambda: _starting.release(),
        after_in_child=_renew_lock,
    )
