"""Keeping the user's source files as they were first frozen, for all the submissions of one executor.

Like a plain loop, an executor makes every call with the code that this process has imported, even if the
files are edited in the meantime.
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
        # By file, the spec of its module. A new spec shows that the module has been reloaded.
        self._specs: dict[str, ModuleSpec | None] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        specs = {
            file: namespace_of(sys.modules[name]).get("__spec__") for name, file in user_modules().items()
        }
        for file, spec in specs.items():
            # After a reload, the tasks get the new file too.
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
    """The file as the tasks get it: the pinned version if there is one, or else what is on disk."""
    pinned = _current.get()
    if pinned and path in pinned.files:
        return pinned.files[path]
    file = File(os.stat(path), Path(path).read_bytes())
    if pinned and path.endswith(".py"):
        pinned.files[path] = file
    return file


def paths() -> list[str]:
    """The pinned files, which are frozen even if they have been deleted or renamed since."""
    return list(pinned.files) if (pinned := _current.get()) else []
