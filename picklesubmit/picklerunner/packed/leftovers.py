"""Noticing that a packed task has left work under way, which must not share the next task's process.

The user's code would take the next task's context for its own, and a save would die with a task that crashes.
"""

from __future__ import annotations

import _thread
import sys
import threading
from types import FrameType
from typing import Any

from ..system import callers


def has_work_under_way() -> bool:
    """A library's daemons and an idle pool do not count, as most would cost a process each task."""
    process = sys.modules.get("multiprocessing.process")
    if not (_thread._count() or (process and process._children)):
        return False
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = {ident: list(callers.stack(innermost)) for ident, innermost in frames.items()}
    if any(callers.owner_of(frame) is callers.Owner.USER for stack in stacks.values() for frame in stack):
        return True
    threads = [each for each in threading.enumerate() if each is not threading.current_thread()]
    if any(_is_about_to_call(each) or _is_awaited(each, stacks.get(each.ident or 0, [])) for each in threads):
        return True
    pooled = {
        child for each in threads if _runs_process_pool(each) for child in vars(each)["processes"].copy()
    }
    children = process.active_children() if process else ()
    return any(not child.daemon and child.pid not in pooled for child in children)


def _is_about_to_call(thread: Any) -> bool:
    """A timer, or a thread that has only just started, has none of the user's code on its stack yet."""
    if isinstance(thread, threading.Timer):
        return not thread.finished.is_set()
    target = getattr(thread, "_target", None) or thread.run
    while hasattr(target, "func"):  # It is a functools.partial.
        target = target.func
    code = getattr(target, "__code__", None)
    return code is not None and callers.is_users(target.__module__, code.co_filename)


def _is_awaited(thread: Any, stack: list[FrameType]) -> bool:
    """Whether Python's exit would have to wait for it."""
    if _runs_process_pool(thread):
        return bool(thread.pending_work_items)
    pools = sys.modules.get("concurrent.futures.thread")
    if pools and (queue := pools._threads_queues.get(thread)):
        names = {frame.f_code.co_name for frame in stack}
        is_in_call = any(frame.f_globals is vars(pools) and frame.f_code.co_name == "run" for frame in stack)
        return not queue.empty() or (is_in_call and names.isdisjoint(("set_result", "set_exception")))
    return not thread.daemon


def _runs_process_pool(thread: threading.Thread) -> bool:
    """For ``ProcessPoolExecutor``, and for joblib's pool, which derives from it."""
    return {"processes", "pending_work_items"} <= vars(thread).keys()
