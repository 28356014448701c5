"""Keeping items as they were when they were yielded or submitted, though their objects change afterwards.

Each item is pickled at once. A large object in it is pickled apart, and is kept again only if it has changed,
so that the items go on sharing it.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import enum
import io
import pickle
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from ...errors import OptionError
from ...picklerunner.pickling import module_objects, pickles, reducers
from ...picklerunner.usercode import random_streams
from .mapped import whole_map_of

_LARGE_BYTES = 4096
_LARGE_LENGTH = 100
_BLOCK = 1 << 16
# Once the checks of a large object have taken this long without finding a change, they grow rarer.
_SECONDS_OF_CHECKS = 2.0
_NEVER_COPIED = (type, types.FunctionType, types.ModuleType, enum.Enum, BaseException, io.IOBase)


@dataclasses.dataclass(slots=True, eq=False)
class State:
    """An object as it was at one moment."""

    original: object
    chunks: list[Any]
    # What the pickle only refers to: what is never copied, the states of large objects, and their members.
    held: list[object]
    # By id, the objects in the pickle whose identity matters, each with its place in the pickle's memo.
    members: dict[int, tuple[int, object]]
    # Once it is loaded: the copy, and the unpickler's memo.
    loaded: tuple[object, dict[int, object]] | None = None

    @property
    def has_members(self) -> bool:
        return any(part.members for part in self._with_parts())

    def overlaps(self, other: State) -> bool:
        """Whether the two have an object in common that separate copies of them would not share."""
        return any(
            not mine.members.keys().isdisjoint(theirs.members.keys())
            for mine in self._with_parts()
            for theirs in other._with_parts()
            if mine is not theirs
        )

    def _with_parts(self) -> list[State]:
        return [self, *(part for part in self.held if isinstance(part, State) and part.members)]

    def is_like(self, other: State) -> bool:
        if (len(self.chunks), len(self.held)) != (len(other.chunks), len(other.held)):
            return False
        return all(map(_have_same_bytes, self.chunks, other.chunks)) and all(
            map(_is_like, self.held, other.held)
        )


class _Member(NamedTuple):
    """An object that lies inside a large one, and that the item has elsewhere too."""

    holder: State
    key: int


def _is_like(one: object, other: object) -> bool:
    if isinstance(one, _Member) and isinstance(other, _Member):
        return one.key == other.key and _is_like(one.holder, other.holder)
    return one is other or (isinstance(one, State) and isinstance(other, State) and one.is_like(other))


@dataclasses.dataclass(slots=True)
class _Large:
    latest: State
    # How many items have had it, and how many had when it was last checked.
    times_seen: int = 1
    checked_at: int = 1
    seconds_of_checks: float = 0.0
    has_changed: bool = False


class ItemStates:
    def __init__(self, *, may_skip_checks: bool) -> None:
        """``may_skip_checks`` needs a call of ``finish`` before any item is used."""
        self._may_skip_checks, self._is_finished = may_skip_checks, False
        self._objects = module_objects.ModuleObjects(is_submission=True)
        self._large: dict[int, _Large] = {}
        # The latest long text or bytes of each length. Some objects pickle as a new copy of their data.
        self._texts: dict[int, object] = {}
        # The bytes of first states, which only double the items' data. The memory watch spares them.
        self.doubled_bytes = 0
        # By the id of a copy that ``copy`` has made of an instance, that instance; and the copies.
        self.originals: dict[int, object] = {}
        self._copies: list[object] = []

    def take(self, item: Any) -> Any:
        """Returns what ``restore`` and ``copy`` need."""
        kind = type(item)
        if pickles.are_scalars(item if kind is tuple else item.values() if kind is dict else [item]):
            return dict(item) if kind is dict else item
        try:
            return _with_own_bytes(self._pickle_item(item))
        except (RecursionError, pickle.PicklingError):  # The submission will fail on it too, and say why.
            return item

    def finish(self) -> None:
        """Call it after the last item."""
        for large in list(self._large.values()):
            large.times_seen += 1
            self._check(large)
        self._is_finished = True

    def restore(self, taken: Any) -> Any:
        """The item itself if it has not changed by ``finish``, and otherwise a copy."""
        if type(taken) is not State:
            return taken
        if taken.is_like(self._pickle_item(taken.original)):
            return taken.original
        return self._load(taken, lambda state: self._large[id(state.original)].latest is state)[0]

    def copy(self, taken: Any) -> Any:
        """A copy in any case, for an item whose objects may yet change."""
        if type(taken) is not State:
            return taken
        try:
            return self._load(taken, lambda _: False)[0]
        except Exception:  # The node will not load it either, and then the task's error says why.
            return taken.original

    def _of_part(self, obj: Any) -> object | None:
        """What to hold in place of a part of an item, if anything."""
        if type(obj) in (str, bytes):
            if len(obj) < _LARGE_BYTES:
                return None
            if type(same := self._texts.get(len(obj))) is not type(obj) or same != obj:
                self._texts[len(obj)] = obj
            return self._texts[len(obj)]
        if not _may_be_large(obj) or self._is_never_copied(obj):
            return None
        if not (large := self._large.get(id(obj))):
            large = self._large[id(obj)] = _Large(_with_own_bytes(self._pickle(obj)))
            self.doubled_bytes += sum(map(len, large.latest.chunks))
        elif not self._is_finished:
            large.times_seen += 1
            is_settled = large.seconds_of_checks > _SECONDS_OF_CHECKS and not large.has_changed
            if not (self._may_skip_checks and is_settled) or large.times_seen >= 2 * large.checked_at:
                self._check(large)
        return large.latest

    def _check(self, large: _Large) -> None:
        began, obj = time.monotonic(), large.latest.original
        if not large.latest.is_like(self._pickle(obj, with_members=False)):
            if large.times_seen > large.checked_at + 1:
                raise OptionError(
                    f"A large {type(obj).__name__} that {large.checked_at:,} items had in common has changed "
                    "since, and it is not known after which item. Yield a copy of it once it changes."
                )
            large.latest, large.has_changed = _with_own_bytes(self._pickle(obj)), True
        large.checked_at = large.times_seen
        large.seconds_of_checks += time.monotonic() - began

    def _is_never_copied(self, obj: object) -> bool:
        """These are found by name, or stand for something that all their copies would have to share."""
        kind = type(obj)
        home = str(kind.__module__).partition(".")[0]
        if issubclass(kind, _NEVER_COPIED) or kind is object or random_streams.is_random_generator(obj):
            return True
        if home == "optuna" or whole_map_of(obj) is not None:
            return True
        return kind.__name__ != "Call" if home == "picklesubmit" else bool(self._objects.library_name_of(obj))

    def _pickle_item(self, item: object) -> State:
        state = self._pickle(item, self._of_part)
        parts = [part for part in state.held if isinstance(part, State)]
        holders = sorted((part for part in parts if part.members), key=lambda part: -len(part.members))
        outside = {*state.members, *(id(part.original) for part in parts)}
        apart: list[State] = []
        for part in holders:
            if all(
                id(part.original) not in a.members and a.members.keys().isdisjoint(part.members.keys())
                for a in apart
            ):
                apart.append(part)
        if apart == holders and all(part.members.keys().isdisjoint(outside) for part in apart):
            return state

        # An object is in several parts, as a model's parameters are in its optimiser too. It must stay one.
        def of_part(obj: object) -> object | None:
            for part in apart:
                if obj is part.original or id(obj) in part.members:
                    return part if obj is part.original else _Member(part, id(obj))
            return None if any(obj is part.original for part in holders) else self._of_part(obj)

        return self._pickle(item, of_part)

    def _pickle(
        self, whole: object, of_part: Callable[[object], object] | None = None, *, with_members: bool = True
    ) -> State:
        is_kept = self._is_never_copied
        pickler = _SplittingPickler(is_kept, of_part) if of_part else _Pickler(is_kept)
        pickler.dump(whole)
        memo = pickler.memo.copy() if with_members and (of_part or not _is_array(whole)) else {}
        for obj in (_held, *pickler.held, *([] if of_part else [whole])):
            memo.pop(id(obj), None)
        members = {key: entry for key, entry in memo.items() if _has_identity(entry[1])}
        return State(whole, pickler.chunks, pickler.held, members)

    def _load(self, state: State, is_unchanged: Callable[[State], bool]) -> tuple[object, dict[int, Any]]:
        def held(place: int) -> object:
            part = state.held[place]
            holder, key = part if isinstance(part, _Member) else (part, None)
            if not isinstance(holder, State):
                return part
            if is_unchanged(holder):
                return holder.original if key is None else holder.members[key][1]
            holder.loaded = holder.loaded or self._load(holder, is_unchanged)
            return holder.loaded[0] if key is None else holder.loaded[1][holder.members[key][0]]

        unpickler = _Unpickler(io.BytesIO(b"".join(state.chunks)), held)
        whole, memo = unpickler.load(), unpickler.memo.copy()
        for place, original in state.members.values():
            if module_objects.has_only_identity(original):
                self.originals[id(memo[place])] = original
                self._copies.append(memo[place])
        return whole, memo


def are_alike(one: object, other: object) -> bool:
    states = ItemStates(may_skip_checks=False)
    return states._pickle(one, with_members=False).is_like(states._pickle(other, with_members=False))


class _Pickler(pickle.Pickler):
    def __init__(self, is_never_copied: Callable[[object], bool]) -> None:
        self.chunks: list[Any] = []
        self.held: list[object] = []
        self._is_never_copied = is_never_copied
        chunks = self.chunks
        super().__init__(
            types.SimpleNamespace(write=lambda data: chunks.append(pickle.PickleBuffer(data).raw())), 5
        )

    def _hold(self, obj: object) -> int:
        self.held.append(obj)
        return len(self.held) - 1

    def reducer_override(self, obj: Any) -> Any:
        if obj is _held:
            return NotImplemented
        if not self._is_never_copied(obj):
            try:
                reduce = copyreg.dispatch_table.get(type(obj))
                recipe = reducers.of_view(obj) or (reduce(obj) if reduce else obj.__reduce_ex__(5))
            except Exception:  # The submission's own pickler may know how, or else it names the object.
                recipe = ""
            if not isinstance(recipe, str):
                return recipe
        return _held, (self._hold(obj),)


class _SplittingPickler(_Pickler):
    """It is asked about every object, which is too slow for a large one."""

    def __init__(
        self, is_never_copied: Callable[[object], bool], of_part: Callable[[object], object]
    ) -> None:
        super().__init__(is_never_copied)
        self._of_part = of_part
        self._places: dict[int, int] = {}

    def persistent_id(self, obj: object) -> int | None:
        if id(obj) not in self._places and (part := self._of_part(obj)) is not None:
            if not isinstance(part, State):  # It may be a temporary object, whose id another will get.
                return self._hold(part)
            self._places[id(obj)] = self._hold(part)
        return self._places.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, held: Callable[[int], object]) -> None:
        super().__init__(file)
        self._held = held

    def persistent_load(self, place: int) -> object:
        return self._held(place)

    def find_class(self, module: str, name: str) -> Any:
        return self._held


def _held(place: int) -> object:
    """The only name in these pickles. ``_Unpickler`` puts its own function in its place."""
    raise NotImplementedError


def _is_array(obj: object) -> bool:
    return hasattr(type(obj), "__array__")


def _has_identity(obj: object) -> bool:
    """Whether it can change, so that a second copy of it would not do."""
    return type(obj).__hash__ is None or module_objects.has_only_identity(obj) or _is_array(obj)


def _may_be_large(obj: Any) -> bool:
    if isinstance(obj, dict | list | set | tuple | frozenset | bytearray):
        return len(obj) >= _LARGE_LENGTH
    if _is_array(obj):
        with contextlib.suppress(Exception):  # A frame or a sparse tensor does not tell.
            return bool(type(obj).nbytes.__get__(obj) >= _LARGE_BYTES)
        return True
    # One that is written in C, such as a fitted tree, may pickle as new arrays each time.
    return (
        type(obj).__module__ != "builtins"
        and module_objects.has_only_identity(obj)
        and not module_objects.can_refill(obj)
    )


def _with_own_bytes(state: State) -> State:
    """A large buffer's chunk is only a view of the object's own memory."""
    state.chunks = list(map(bytes, state.chunks))
    return state


def _have_same_bytes(one: Any, other: Any) -> bool:
    """Views compare slowly, and a whole copy would not fit the processor's cache."""
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(one), _BLOCK))
    return len(one) == len(other) and all(bytes(one[block]) == bytes(other[block]) for block in blocks)
