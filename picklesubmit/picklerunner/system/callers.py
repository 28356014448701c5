"""Telling from the stack whose code is running: the user's, a library's, or the runner's own."""

from __future__ import annotations

import functools
import sys
import zlib
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType, FrameType
from typing import NamedTuple

from .user_modules import is_installed, is_third_party

_RUNNER = ("picklesubmit.", "cloudpickle.")
# These read code, which a resume compares in another way.
_CODE_READERS = (
    *("importlib._bootstrap", "_frozen_importlib", "importlib.metadata"),
    *("zipimport", "pkgutil", "linecache"),
)

# The runner's function that calls the task. It counts as the user's, since the task may be a built-in.
task_callers: set[CodeType] = set()
# The runner's stand-ins for Python's own functions.
transparent: set[CodeType] = set()


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    PYTHON = auto()
    RUNNER = auto()


class Origin(NamedTuple):
    """Who has asked for a file: the user's code, or else a library."""

    is_user: bool
    # Whether the request came through glob, in any of its forms.
    is_glob: bool


THE_USER = Origin(is_user=True, is_glob=False)


@functools.cache
def owner_of_file(path: str) -> Owner:
    if is_third_party(path):
        return Owner.LIBRARY
    return Owner.PYTHON if path.startswith("<frozen") or is_installed(path) else Owner.USER


def owner_of(frame: FrameType) -> Owner:
    if str(frame.f_globals.get("__name__")).startswith(_RUNNER):
        if frame.f_code in transparent:
            return Owner.PYTHON
        return Owner.USER if frame.f_code in task_callers else Owner.RUNNER
    return owner_of_file(frame.f_code.co_filename)


def is_users(module: object, file: str | None) -> bool:
    is_ours = str(module).startswith(_RUNNER)
    return module == "__main__" or (not is_ours and owner_of_file(file or "<frozen>") is Owner.USER)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def origin_of(innermost: FrameType | None) -> Origin | None:
    """Who has called into the standard library. Returns None for the runner and for the import system."""
    is_glob = False
    for frame in stack(innermost):
        if (owner := owner_of(frame)) is not Owner.PYTHON:
            return None if owner is Owner.RUNNER else Origin(owner is Owner.USER, is_glob)
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_CODE_READERS):
            return None
        is_glob |= module == "glob" or frame.f_code.co_name in ("glob", "rglob")
    return Origin(True, is_glob)  # A pool's thread, which was handed a function of the standard library.


def site() -> int:
    """A number for the chain of calls in the user's code that has led here. It is never 0."""
    frames = (frame for frame in stack(sys._getframe()) if owner_of(frame) is Owner.USER)
    return zlib.crc32(ascii([(frame.f_code.co_name, frame.f_lasti) for frame in frames]).encode()) | 1
