"""Quick copies of tables, which are built-in containers that hold only constants and one another.

A copy has its own lists, dicts and sets. It shares the constants, which no task can change.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress
from typing import Any, NamedTuple

from .reducers import SCALARS

_SCALARS_OF_LIBRARIES = {("datetime", "date"), ("datetime", "timedelta"), ("decimal", "Decimal")}
_FROZEN = {tuple, frozenset}
_MAPPINGS = {dict, defaultdict, Counter}
_MUTABLE = {list, set, *_MAPPINGS}
_FACTORIES = (None, int, float, str, list, set, dict)
CONTAINERS = _FROZEN | _MUTABLE


class Survey(NamedTuple):
    is_table: bool
    # The number of parts that were looked at, and the mutable containers among them by id.
    size: int
    mutable: dict[int, Any]


def survey(whole: object) -> Survey:
    """Finds out whether ``whole`` is a table. Going level by level leaves the loops over the parts to C."""
    mutable: dict[int, Any] = {}
    # What lies inside a tuple must be constant, as a tuple is not copied.
    level, inside, size = [whole], list[Any](), 0
    while level or inside:
        size += len(level) + len(inside)
        kinds, inner_kinds = set(map(type, level)), set(map(type, inside))
        if not all(map(_is_scalar, (kinds - CONTAINERS) | (inner_kinds - _FROZEN))):
            return Survey(False, size, mutable)
        frozen = _by_id(chain(_among(level, kinds & _FROZEN), _among(inside, inner_kinds & _FROZEN)))
        found = _by_id(_among(level, kinds & _MUTABLE))
        for key in found.keys() & mutable.keys():
            del found[key]
        mutable |= found
        if not all(map(_has_plain_factory, _among(found.values(), kinds & {defaultdict}))):
            return Survey(False, size, mutable)
        values = map(dict.values, _among(found.values(), kinds & _MAPPINGS))
        level = [*chain.from_iterable(found.values()), *chain.from_iterable(values)]
        inside = list(chain.from_iterable(frozen.values()))
    return Survey(True, size, mutable)


class Original:
    """A table that no task gets to see, and what it takes to copy it."""

    def __init__(self, mutable: Collection[Any]) -> None:
        """``mutable`` has the containers that ``survey`` found."""
        self._containers = list(mutable)
        self._positions = {id(container): position for position, container in enumerate(self._containers)}
        # Where one container holds another: the holder's position, the key in it, and the other's position.
        self._links = [
            (position, key, self._positions[id(part)])
            for position, container in enumerate(self._containers)
            for key, part in (container.items() if type(container) in _MAPPINGS else enumerate(container))
            if type(part) in _MUTABLE
        ]

    def copy(self) -> Callable[[object], Any]:
        """Returns a function that gives the copy's counterpart of any part of the original."""
        copies = [container.copy() for container in self._containers]
        for holder, key, held in self._links:
            copies[holder][key] = copies[held]
        return lambda part: copies[self._positions[id(part)]] if id(part) in self._positions else part


def _is_scalar(kind: type) -> bool:
    if kind.__module__ == "numpy" and (numpy := sys.modules.get("numpy")):
        return issubclass(kind, numpy.number | numpy.bool_ | numpy.str_)
    return kind in SCALARS or (kind.__module__, kind.__name__) in _SCALARS_OF_LIBRARIES


def _has_plain_factory(mapping: Any) -> bool:
    """A factory that the script defines has globals, which belong to one task."""
    return any(mapping.default_factory is factory for factory in _FACTORIES)


def _among(values: Collection[Any], kinds: Collection[type]) -> Iterable[Any]:
    return compress(values, map(kinds.__contains__, map(type, values))) if kinds else ()


def _by_id(values: Iterable[Any]) -> dict[int, Any]:
    listed = list(values)
    return dict(zip(map(id, listed), listed, strict=True))
