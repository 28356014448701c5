"""Tables: built-in containers that hold only constants and one another, and so can be copied quickly.

A copy has its own lists, dicts and sets. It shares the constants, which no task can change.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from itertools import chain, compress, count, repeat
from operator import itemgetter, setitem
from typing import Any, NamedTuple

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_SCALARS_OF_LIBRARIES = {("datetime", "date"), ("datetime", "timedelta"), ("decimal", "Decimal")}
_FROZEN = {tuple, frozenset}
_MAPPINGS = {dict, defaultdict, Counter}
_MUTABLE = {list, set, *_MAPPINGS}
_FACTORIES = (None, int, float, str, list, set, dict)
CONTAINERS = _FROZEN | _MUTABLE
_MANY_LINKS = 100


class Survey(NamedTuple):
    is_table: bool
    # The number of parts that were looked at, and the mutable containers among them by id.
    size: int
    mutable: dict[int, Any]


def survey(whole: object) -> Survey:
    """It goes level by level, which leaves the loops over the parts to C."""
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
        kinds: set[Any] = set(map(type, mutable))
        self._groups = {kind: list(_among(mutable, {kind})) for kind in kinds}
        self._positions = dict(zip(map(id, chain.from_iterable(self._groups.values())), count()))
        # Each link is the position of a container, a key in it, and the position of what belongs there.
        self._holders: list[int] = []
        self._keys: list[object] = []
        self._held: list[int] = []
        # A large dict takes its links in one step.
        self._updates: list[tuple[int, list[object], itemgetter[Any]]] = []
        for position, holder in enumerate(chain.from_iterable(self._groups.values())):
            values = holder.values() if type(holder) in _MAPPINGS else holder
            if not _MUTABLE.isdisjoint(map(type, values)):
                is_linked = list(map(_MUTABLE.__contains__, map(type, values)))
                keys = list(compress(count() if values is holder else holder, is_linked))
                held = list(map(self._positions.__getitem__, map(id, compress(values, is_linked))))
                if values is not holder and len(keys) >= _MANY_LINKS:
                    self._updates.append((position, keys, itemgetter(*held)))
                else:
                    self._holders += repeat(position, len(keys))
                    self._keys += keys
                    self._held += held

    def copy(self) -> list[Any]:
        """New containers, which hold one another as the old ones do. Use ``counterpart`` to find one."""
        copies: list[Any] = []
        for kind, group in self._groups.items():
            copies += map(kind.copy, group)
        at = copies.__getitem__
        deque(map(setitem, map(at, self._holders), self._keys, map(at, self._held)), 0)
        for position, keys, held in self._updates:
            dict.update(copies[position], zip(keys, held(copies), strict=True))
        return copies

    def counterpart(self, part: object, copies: list[Any]) -> Any:
        position = self._positions.get(id(part))
        return part if position is None else copies[position]


def _is_scalar(kind: type) -> bool:
    if kind.__module__ == "numpy" and (numpy := sys.modules.get("numpy")):
        return issubclass(kind, numpy.number | numpy.bool_ | numpy.str_)
    return kind in _SCALARS or (kind.__module__, kind.__name__) in _SCALARS_OF_LIBRARIES


def _has_plain_factory(mapping: Any) -> bool:
    """A factory that the script defines has globals, which belong to one task."""
    return any(mapping.default_factory is each for each in _FACTORIES)


def _among(values: Collection[Any], kinds: Collection[type]) -> Iterable[Any]:
    return compress(values, map(kinds.__contains__, map(type, values))) if kinds else ()


def _by_id(values: Iterable[Any]) -> dict[int, Any]:
    listed = list(values)
    return dict(zip(map(id, listed), listed, strict=True))
