"""Recording which of the user's files the tasks import, so that a resume can ignore edits to the others."""

from __future__ import annotations

import os
import resource
import sys

from ..system.user_modules import is_installed, namespace_of
from .frozen import executed

_RUNNER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class Watch:
    """Gives the facts for one process's outcomes. A fact is given only once, so most outcomes have none."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._sizes: tuple[int, int] | None = None
        self._children = _work_of_children()
        self._has_told_of_children = False

    def news(self) -> dict[str, object]:
        facts: dict[str, object] = {}
        if (sizes := (len(sys.modules), len(executed))) != self._sizes:
            new = _users_files() - self._told
            if new or self._sizes is None:  # Even an empty list shows that this runner records imports.
                facts["imported"] = sorted(new)
            self._told |= new
            self._sizes = sizes
        if not self._has_told_of_children and self._has_had_children():
            facts["children"] = self._has_told_of_children = True
        return facts

    def forget(self) -> None:
        """Tell everything again, because the last news may not have been stored."""
        self._told, self._sizes, self._has_told_of_children = set(), None, False

    def _has_had_children(self) -> bool:
        """What another process imports cannot be seen from here."""
        pooled = getattr(sys.modules.get("multiprocessing.process"), "_children", None)
        return bool(pooled) or _work_of_children() != self._children


def _work_of_children() -> tuple[int, float]:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_minflt, usage.ru_utime


def _users_files() -> set[str]:
    paths = set(executed)
    for module in list(sys.modules.values()):
        path = namespace_of(module).get("__file__")
        if isinstance(path, str) and not path.startswith(_RUNNER) and not is_installed(path):
            paths.add(path)
    return paths
