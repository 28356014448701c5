"""Files in the workdir, by which a later attempt takes up what an earlier one began."""

from __future__ import annotations

import collections
import weakref
from pathlib import Path

from ..context import Context, TaskContext, context
from ..protocol import RunnerSettings
from ..shared_disk import is_there, patiently

# One process may run many packed tasks, and each counts from 0.
_counts: weakref.WeakKeyDictionary[Context, collections.Counter[str]] = weakref.WeakKeyDictionary()


def next_file(kind: str, settings: RunnerSettings) -> Path:
    """A task may make several fits or loggers. The n-th of every attempt gets the same file."""
    current = context()
    assert isinstance(current, TaskContext)
    counts = _counts.setdefault(current, collections.Counter())
    counts[kind] += 1
    return current.lightning_path(settings.code_from, counts[kind], kind)


def was_left_earlier(path: Path) -> bool:
    return bool(context().attempt) and patiently(lambda: is_there(path), path)
