"""Noticing that a packed task has left threads or processes running, so the next needs a new process.

Otherwise the user's leftover code would see the next task's context, and a save in the background would die
if that task crashed.
"""

from __future__ import annotations

import _thread
import sys
import threading
from types import FrameType
from typing import Any

from ..system import callers


def has_work_under_way() -> bool:
    """A library's daemons and an idle pool do not count, or many tasks would each cost a new process."""
    process_module = sys.modules.get("multiprocessing.process")
    if not (_thread._count() or (process_module and process_module._children)):
        return False
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = {ident: list(callers.stack(innermost)) for ident, innermost in frames.items()}
    if any(callers.owner_of(frame) is callers.Owner.USER for stack in stacks.values() for frame in stack):
        return True
    threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    if any(
        _is_about_to_call(thread) or _is_awaited(thread, stacks.get(thread.ident or 0, []))
        for thread in threads
    ):
        return True
    pooled = {
        child
        for thread in threads
        if _runs_process_pool(thread)
        for child in vars(thread)["processes"].copy()
    }
    children = process_module.active_children() if process_module else ()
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
    """Whether Python would have to wait for the thread before it could exit."""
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
