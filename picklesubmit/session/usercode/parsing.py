"""Parsing the user's code, from any thread."""

from __future__ import annotations

import ast
import threading
import warnings

from ..hosts import forks

# Some releases of Python 3.11 and 3.12 raise SystemError if two threads parse at once (CPython issue 106905).
_parsing = threading.RLock()


def parse(text: str | bytes) -> ast.Module:
    with _parsing, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has warned of it already, when it ran.
        return ast.parse(text)


def _renew_lock() -> None:
    global _parsing
    _parsing = threading.RLock()


forks.in_every_child(_renew_lock)
