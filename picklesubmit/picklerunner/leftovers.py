"""Noticing that a packed task has left a thread behind which may still run the user's code."""

from __future__ import annotations

import _thread
import sys
import threading
from typing import Any

from .dependencies import callers


def runs_users_thread() -> bool:
    """A library's own threads and a pool's idle ones do not count, as most would cost a process each task."""
    if not _thread._count():
        return False
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = (frame for innermost in frames.values() for frame in callers.stack(innermost))
    return any(callers.owner_of(frame) is callers.Owner.USER for frame in stacks) or any(
        map(_is_about_to_call, threading.enumerate())
    )


def _is_about_to_call(thread: Any) -> bool:
    """A timer, or a thread that has only just started, has none of the user's code on its stack yet."""
    if isinstance(thread, threading.Timer):
        return not thread.finished.is_set()
    target = getattr(thread, "_target", None) or thread.run
    while hasattr(target, "func"):  # It is a functools.partial.
        target = target.func
    code = getattr(target, "__code__", None)
    return code is not None and callers.is_users(target.__module__, code.co_filename)
