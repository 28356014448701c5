"""Keeping the user's source files as they were first frozen, for all the submissions of one executor.

Like a plain loop, an executor makes every call with the code that this process has, whatever is edited.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from ...picklerunner.system.user_modules import namespace_of, user_modules


class File(NamedTuple):
    details: os.stat_result
    content: bytes


class PinnedSources:
    def __init__(self) -> None:
        self.files: dict[str, File] = {}
        # By file. Reloading a module gives it a new spec.
        self._specs: dict[str, ModuleSpec | None] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        specs = {
            file: namespace_of(sys.modules[name]).get("__spec__") for name, file in user_modules().items()
        }
        for file, spec in specs.items():
            # If this process has read the file again, the tasks do too.
            if self._specs.get(file) is not spec:
                self.files.pop(file, None)
        self._specs = specs
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[PinnedSources | None] = ContextVar("pinned sources", default=None)


def read(path: str) -> File:
    """The file as the tasks are to have it."""
    pinned = _current.get()
    if pinned and path in pinned.files:
        return pinned.files[path]
    file = File(os.stat(path), Path(path).read_bytes())
    if pinned and path.endswith(".py"):
        pinned.files[path] = file
    return file


def paths() -> list[str]:
    """They are frozen even if they have been deleted or renamed since."""
    return list(pinned.files) if (pinned := _current.get()) else []
