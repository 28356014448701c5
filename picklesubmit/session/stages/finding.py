"""Finding the tasks of earlier sweeps among the arguments of calls."""

from __future__ import annotations

import gc
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..task import Task
from ..tracking.sweep_tracker import SweepTracker

# Code leads to whole modules, and a sweep among the arguments is waited for only through ``dependency=``.
_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, types.FrameType, SweepTracker, Task)


def tasks_in(calls: Iterable[Iterable[object]]) -> dict[int, list[Task[Any]]]:
    """By the place of each call that has any, the tasks that its values lead to.

    Calls may share large objects, which may form cycles. So each object is looked into once, noting what
    holds it, and then the way from each task is followed back to the calls.
    """
    objects: dict[int, object] = {}
    holders: dict[int, list[int]] = defaultdict(list)
    places: dict[int, list[int]] = defaultdict(list)
    for place, values in enumerate(calls):
        # The garbage collector tracks no object that holds only numbers and text.
        for value in filter(gc.is_tracked, values):
            objects[id(value)] = value
            places[id(value)].append(place)
    to_search = list(objects.values())
    for holder in to_search:
        for part in () if issubclass(type(holder), _NOT_SEARCHED) else gc.get_referents(holder):
            if gc.is_tracked(part):
                holders[id(part)].append(id(holder))
                if id(part) not in objects:
                    objects[id(part)] = part
                    to_search.append(part)

    found: dict[int, list[Task[Any]]] = defaultdict(list)
    for task in (value for value in to_search if type(value) is Task):
        for place in {place for key in _leading_to(id(task), holders) for place in places.get(key, ())}:
            found[place].append(task)
    return found


def _leading_to(key: int, holders: dict[int, list[int]]) -> set[int]:
    reached, left = {key}, [key]
    while left:
        new = set(holders.get(left.pop(), ())) - reached
        reached |= new
        left += new
    return reached
