"""Parsing the user's code into a syntax tree, safely from any thread."""

from __future__ import annotations

import ast
import contextlib
import warnings

from ...picklerunner.system import after_fork, gc_control

# Parsing needs a lock because it changes the warning filters, which all threads share.
_parsing = after_fork.Renewed()


def parse(text: str | bytes) -> ast.Module:
    # Garbage collection lets other threads run. If one of them parses too, Python 3.11 may raise SystemError.
    with _parsing.lock, gc_control.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave these warnings when it first compiled the code.
        return ast.parse(text)


def paused() -> contextlib.AbstractContextManager[object]:
    """No other thread parses during this block."""
    return _parsing.lock
