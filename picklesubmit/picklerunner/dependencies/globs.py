"""Working out which names in a folder a glob can match, so that only those are recorded."""

from __future__ import annotations

import fnmatch
import glob
import os

from .disk import ANY_FOLDER


class Globs:
    """A task's patterns. A glob is lazy, so several may be under way when a folder is listed."""

    def __init__(self) -> None:
        self._patterns: set[tuple[str, ...]] = set()

    def add(self, root: str, pattern: str) -> None:
        whole = os.path.normpath(os.path.join(glob.escape(os.path.abspath(root)), pattern))
        self._patterns.add(tuple(whole.split("/")))

    def patterns_in(self, folder: str) -> tuple[str, ...]:
        parts = folder.rstrip("/").split("/")
        found = {name for pattern in list(self._patterns) for name in _names_for(pattern, parts)}
        return tuple(sorted(found)) or ("*",)


def _names_for(pattern: tuple[str, ...], folder: list[str]) -> tuple[str, ...]:
    for depth, part in enumerate(pattern):
        if part == "**":
            return ANY_FOLDER, *(pattern[depth + 1 :] or ("*",))
        if depth == len(folder):
            return (part,)
        if not fnmatch.fnmatchcase(folder[depth], part):
            break
    return ()
