"""Parsing the user's code, from any thread."""

from __future__ import annotations

import ast
import os
import threading
import warnings

# Some releases of Python 3.11 and 3.12 raise SystemError if two threads parse at once (CPython issue 106905).
_parsing = threading.RLock()


def parse(text: str | bytes) -> ast.Module:
    with _parsing, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has warned of it already, when it ran.
        return ast.parse(text)


def _renew_lock() -> None:
    global _parsing
    _parsing = threading.RLock()


# A forked child lacks the thread that would release the lock. Windows has no fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
