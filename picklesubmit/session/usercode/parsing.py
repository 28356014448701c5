"""Parsing the user's code, from any thread."""

from __future__ import annotations

import ast
import contextlib
import warnings

from ...picklerunner.system import after_fork, gc_control

# The warning filters are shared by all threads.
_parsing = after_fork.Renewed()


def parse(text: str | bytes) -> ast.Module:
    # A collection lets other threads run. If one of them parses too, Python 3.11 may raise SystemError.
    with _parsing.lock, gc_control.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has warned of it already, when it ran.
        return ast.parse(text)


def paused() -> contextlib.AbstractContextManager[object]:
    """No other thread parses during this block."""
    return _parsing.lock
