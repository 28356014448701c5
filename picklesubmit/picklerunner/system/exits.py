"""Deciding whether a task that calls ``sys.exit`` has succeeded."""

from __future__ import annotations

from types import FrameType


def is_success(stop: SystemExit) -> bool:
    """Whether a SystemExit is a success: code 0 or None, and not raised in a signal handler.

    The time limit or a preemption would otherwise pass for a result.
    """
    if not (stop.code is None or (isinstance(stop.code, int) and stop.code == 0)):
        return False
    if type(stop).__name__ == "SIGTERMException":  # Lightning's handler leaves the exit to its training loop.
        return False
    entry = stop.__traceback__
    while entry and entry.tb_next:
        if _handles_signal(entry.tb_next.tb_frame, entry.tb_frame):
            return False
        entry = entry.tb_next
    return True


def _handles_signal(frame: FrameType, caller: FrameType) -> bool:
    """Whether ``frame`` is a signal handler's: Python passes a handler the frame that it interrupts."""
    given = frame.f_locals
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount + 1]
    values = [given.get(name) for name in names]
    return any(
        value is caller or (type(value) is tuple and value and value[-1] is caller) for value in values
    )
