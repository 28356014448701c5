"""Finding the tasks of earlier sweeps among a call's arguments."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable
from typing import Any

from ..task import Task
from ..tracking.sweep_tracker import SweepTracker

DEEPEST = 20
# Code leads to whole modules, and a sweep among the arguments is waited for only through ``dependency=``.
_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, types.FrameType, SweepTracker)

Tasks = tuple[Task[Any], ...]


class Finder:
    """It looks into each object once, so the objects must stay alive while it is in use."""

    def __init__(self) -> None:
        self._found: dict[int, Tasks] = {}

    def tasks_in(self, values: Iterable[object], depth: int = 0) -> Tasks:
        found: list[Task[Any]] = []
        # The garbage collector tracks no object that holds only numbers and text.
        for value in filter(gc.is_tracked, values):
            if type(value) is Task:
                found.append(value)
            elif depth < DEEPEST and not issubclass(type(value), _NOT_SEARCHED):
                if id(value) not in self._found:
                    self._found[id(value)] = ()  # The value may lead back to itself.
                    self._found[id(value)] = self.tasks_in(gc.get_referents(value), depth + 1)
                found += self._found[id(value)]
        return tuple({id(task): task for task in found}.values())
