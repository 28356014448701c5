"""Tables: built-in containers that hold only constants and one another, and so can be copied quickly.

A copy has its own lists, dicts and sets. It shares the constants, which no task can change.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress, count, repeat
from operator import methodcaller, setitem
from typing import Any, NamedTuple

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_SCALARS_OF_LIBRARIES = {("datetime", "date"), ("datetime", "timedelta"), ("decimal", "Decimal")}
_FROZEN = {tuple, frozenset}
_MAPPINGS = {dict, defaultdict, Counter}
_MUTABLE = {list, set, *_MAPPINGS}
_FACTORIES = (None, int, float, str, list, set, dict)
CONTAINERS = _FROZEN | _MUTABLE
_copy = methodcaller("copy")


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
    """A table that no task gets to see, and what it takes to copy it.

    Most containers are leaves: lists and dicts that hold only constants. To fill the last task's leaves anew
    is several times as fast as to make and link new ones, and is safe if nothing else still holds them.
    """

    def __init__(self, mutable: Collection[Any]) -> None:
        """``mutable`` has the containers that ``survey`` found."""
        self._branches: list[Any] = []
        self._lists: list[Any] = []
        self._dicts: list[Any] = []
        for each in mutable:
            is_leaf = type(each) in (list, dict) and _MUTABLE.isdisjoint(map(type, _values(each)))
            (self._branches if not is_leaf else self._lists if type(each) is list else self._dicts).append(
                each
            )
        self._positions = dict(zip(map(id, chain(self._branches, self._lists, self._dicts)), count()))
        self._links = _Links([], [], [])
        for position, branch in enumerate(self._branches):
            is_linked = list(map(_MUTABLE.__contains__, map(type, _values(branch))))
            self._links.holders.extend(repeat(position, sum(is_linked)))
            self._links.keys.extend(compress(branch if type(branch) in _MAPPINGS else count(), is_linked))
            self._links.held.extend(
                map(self._positions.__getitem__, map(id, compress(_values(branch), is_linked)))
            )
        is_inner = [position < len(self._branches) for position in self._links.held]
        self._between_branches = _Links(*(list(compress(column, is_inner)) for column in self._links))
        # The leaves that tasks get, and branches that lead to those. Tasks get only copies of these branches.
        self._leaves: list[Any] = []
        self._models: list[Any] = []
        self._own_references: int | None = None

    def copy(self) -> Callable[[object], Any]:
        """Returns a function that gives the copy's counterpart of any part of the original."""
        if self._references() == self._own_references:
            self._refill()
        else:
            self._make_leaves()
            self._own_references = self._references()
        branches, leaves = list(map(_copy, self._models)), self._leaves
        self._between_branches.tie(branches)

        def counterpart(part: object) -> Any:
            if (position := self._positions.get(id(part))) is None:
                return part
            return branches[position] if position < len(branches) else leaves[position - len(branches)]

        return counterpart

    def _references(self) -> int:
        return sum(map(sys.getrefcount, self._leaves))

    def _make_leaves(self) -> None:
        self._leaves = [*map(list.copy, self._lists), *map(dict.copy, self._dicts)]
        self._models = list(map(_copy, self._branches))
        self._links.tie(self._models + self._leaves)

    def _refill(self) -> None:
        dicts = self._leaves[len(self._lists) :]
        deque(map(list.__init__, self._leaves, self._lists), 0)
        deque(map(dict.clear, dicts), 0)
        deque(map(dict.update, dicts, self._dicts), 0)


class _Links(NamedTuple):
    """Each link is the position of a container, a key in it, and the position of what belongs there."""

    holders: list[int]
    keys: list[Any]
    held: list[int]

    def tie(self, containers: list[Any]) -> None:
        at = containers.__getitem__
        deque(map(setitem, map(at, self.holders), self.keys, map(at, self.held)), 0)


def _values(container: Any) -> Any:
    return container.values() if type(container) in _MAPPINGS else container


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
