"""Parsing the user's code, from any thread."""

from __future__ import annotations

import ast
import contextlib
import os
import threading
import warnings

from ...picklerunner import garbage

# The warning filters are shared by all threads.
_parsing = threading.RLock()


def parse(text: str | bytes) -> ast.Module:
    # A collection lets other threads run. If one of them parses too, Python 3.11 may raise SystemError.
    with _parsing, garbage.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has warned of it already, when it ran.
        return ast.parse(text)


def paused() -> contextlib.AbstractContextManager[object]:
    """No other thread parses during this block."""
    return _parsing


def _renew_lock() -> None:
    global _parsing
    _parsing = threading.RLock()


# A forked child lacks the thread that would release the lock. Windows has no fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
