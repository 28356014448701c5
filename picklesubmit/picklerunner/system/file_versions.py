"""Telling cheaply whether a file is still the one that was seen before."""

from __future__ import annotations

import os
from typing import NamedTuple


class FileVersion(NamedTuple):
    size: int
    mtime_ns: int


def version_of(path: str) -> FileVersion | None:
    try:
        details = os.stat(path)
    except OSError:
        return None
    return FileVersion(details.st_size, details.st_mtime_ns)
