"""Naming the files in the workdir through which a later attempt continues an earlier attempt's fit."""

from __future__ import annotations

import collections
import weakref
from pathlib import Path

from ...context import Context, TaskContext, context
from ...format.protocol import RunnerSettings
from ...system.shared_disk import is_there, retry_io

# One process may run many packed tasks, and each counts from 0.
_counts: weakref.WeakKeyDictionary[Context, collections.Counter[str]] = weakref.WeakKeyDictionary()


def count_use(name: str) -> int:
    """How often this attempt has used the name, this time included."""
    counts = _counts.setdefault(context(), collections.Counter())
    counts[name] += 1
    return counts[name]


def file_for(kind: str, name: str, settings: RunnerSettings) -> Path:
    current = context()
    assert isinstance(current, TaskContext)
    return current.lightning_path(settings.code_from, name, kind)


def was_left_earlier(path: Path) -> bool:
    return bool(context().attempt) and retry_io(lambda: is_there(path), path)
