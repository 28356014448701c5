"""Keeping items as they were when they were yielded or submitted, though their objects change afterwards.

Each item is pickled at once. A large object in it is pickled apart, and is kept again only if it has changed,
so that the items go on sharing it.
"""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import io
import pickle
import time
import types
from collections.abc import Callable
from typing import Any

from ...errors import OptionError
from ...picklerunner import owned, pickling, recipes, streams
from .mapped import whole_map_of

_LARGE_BYTES = 4096
_LARGE_LENGTH = 100
_BLOCK = 1 << 16
# Once the looks at a large object have taken this long without finding a change, they grow rarer.
_SECONDS_OF_LOOKING = 2.0
_NEVER_COPIED = (type, types.FunctionType, types.ModuleType, enum.Enum, BaseException, io.IOBase)


@dataclasses.dataclass(slots=True, eq=False)
class State:
    """An object as it was at one moment."""

    original: object
    chunks: list[Any]
    # What the pickle only refers to: objects that are never copied, and the states of large ones.
    held: list[object]
    # By their place in the pickle's memo, the instances that are equal only to themselves.
    instances: dict[int, object]
    copy: object = None

    def is_like(self, other: State) -> bool:
        if (len(self.chunks), len(self.held)) != (len(other.chunks), len(other.held)):
            return False
        return all(map(_have_same_bytes, self.chunks, other.chunks)) and all(
            mine is theirs or (type(mine) is State and type(theirs) is State and mine.is_like(theirs))
            for mine, theirs in zip(self.held, other.held, strict=True)
        )


@dataclasses.dataclass(slots=True)
class _Large:
    latest: State
    # How many items have had it, and how many had when it was last looked at.
    meetings: int = 1
    looked_at: int = 1
    seconds_of_looking: float = 0.0
    has_changed: bool = False


class ItemStates:
    def __init__(self, *, may_skip_looks: bool) -> None:
        """``may_skip_looks`` needs a call of ``finish`` before any item is used."""
        self._may_skip_looks, self._is_finished = may_skip_looks, False
        self._objects = owned.ModuleObjects(is_submission=True)
        self._large: dict[int, _Large] = {}
        # The latest long text or bytes of each length. Some objects pickle as a new copy of their data.
        self._texts: dict[int, object] = {}
        # The bytes that only double what the items hold themselves.
        self.doubled_bytes = 0
        # By the id of a copy that ``copy`` has made of an instance, that instance; and the copies.
        self.originals: dict[int, object] = {}
        self._copies: list[object] = []

    def take(self, item: Any) -> Any:
        """Returns what ``restore`` and ``copy`` need."""
        kind = type(item)
        if pickling.are_scalars(item if kind is tuple else item.values() if kind is dict else [item]):
            return dict(item) if kind is dict else item
        try:
            return _lasting(self._pickle(item, self._of_part))
        except (RecursionError, pickle.PicklingError):  # The submission will fail on it too, and say why.
            return item

    def finish(self) -> None:
        """Call it after the last item."""
        for large in list(self._large.values()):
            large.meetings += 1
            self._look_at(large)
        self._is_finished = True

    def restore(self, taken: Any) -> Any:
        """The item itself if it has not changed by ``finish``, and otherwise a copy."""
        if type(taken) is not State:
            return taken
        if taken.is_like(self._pickle(taken.original, self._of_part)):
            return taken.original
        return self._load(taken, lambda state: self._large[id(state.original)].latest is state)

    def copy(self, taken: Any) -> Any:
        """A copy in any case, for an item whose objects may yet change."""
        if type(taken) is not State:
            return taken
        try:
            return self._load(taken, lambda _: False)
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
        if not _is_large(obj) or self._is_never_copied(obj):
            return None
        if not (large := self._large.get(id(obj))):
            large = self._large[id(obj)] = _Large(_lasting(self._pickle(obj, None)))
            self.doubled_bytes += sum(map(len, large.latest.chunks))
        elif not self._is_finished:
            large.meetings += 1
            is_settled = large.seconds_of_looking > _SECONDS_OF_LOOKING and not large.has_changed
            if not (self._may_skip_looks and is_settled) or large.meetings >= 2 * large.looked_at:
                self._look_at(large)
        return large.latest

    def _look_at(self, large: _Large) -> None:
        began, obj = time.monotonic(), large.latest.original
        if not large.latest.is_like(now := self._pickle(obj, None)):
            if large.meetings > large.looked_at + 1:
                raise OptionError(
                    f"A large {type(obj).__name__} that {large.looked_at:,} items had in common has changed "
                    "since, and it is not known after which item. Yield a copy of it once it changes."
                )
            large.latest, large.has_changed = _lasting(now), True
        large.looked_at = large.meetings
        large.seconds_of_looking += time.monotonic() - began

    def _is_never_copied(self, obj: object) -> bool:
        """These are found by name, or stand for something that all their copies would have to share."""
        kind = type(obj)
        home = str(kind.__module__).partition(".")[0]
        if issubclass(kind, _NEVER_COPIED) or kind is object or streams.is_random_generator(obj):
            return True
        if home == "optuna" or whole_map_of(obj) is not None:
            return True
        return kind.__name__ != "Call" if home == "picklesubmit" else bool(self._objects.library_name_of(obj))

    def _pickle(self, whole: object, of_part: Callable[[object], object | None] | None) -> State:
        pickler = (
            _SplittingPickler(self._is_never_copied, of_part) if of_part else _Pickler(self._is_never_copied)
        )
        pickler.dump(whole)
        memo = pickler.memo.copy() if pickler.instances and of_part else {}
        return State(
            whole, pickler.chunks, pickler.held, dict(memo[key] for key in pickler.instances if key in memo)
        )

    def _load(self, state: State, is_unchanged: Callable[[State], bool]) -> Any:
        def held(place: int) -> object:
            if not isinstance(part := state.held[place], State):
                return part
            if part.copy is None:
                part.copy = part.original if is_unchanged(part) else self._load(part, is_unchanged)
            return part.copy

        unpickler = _Unpickler(io.BytesIO(b"".join(state.chunks)), held)
        whole = unpickler.load()
        memo = unpickler.memo.copy() if state.instances else {}
        self.originals |= {id(memo[place]): instance for place, instance in state.instances.items()}
        self._copies += map(memo.__getitem__, state.instances)
        return whole


def are_alike(one: object, other: object) -> bool:
    states = ItemStates(may_skip_looks=False)
    return states._pickle(one, None).is_like(states._pickle(other, None))


class _Pickler(pickle.Pickler):
    def __init__(self, is_never_copied: Callable[[object], bool]) -> None:
        self.chunks: list[Any] = []
        self.held: list[object] = []
        self.instances: list[int] = []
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
                recipe = recipes.of_view(obj) or (reduce(obj) if reduce else obj.__reduce_ex__(5))
            except Exception:  # The submission's own pickler may know how, or else it names the object.
                recipe = ""
            if not isinstance(recipe, str):
                self.instances += [id(obj)] * owned.has_only_identity(obj)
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


def _is_large(obj: Any) -> bool:
    if isinstance(obj, dict | list | set | tuple | frozenset | bytearray):
        return len(obj) >= _LARGE_LENGTH
    return hasattr(type(obj), "__array__") and getattr(obj, "nbytes", _LARGE_BYTES) >= _LARGE_BYTES


def _lasting(state: State) -> State:
    """A large buffer's chunk is only a view of the object's own memory."""
    state.chunks = list(map(bytes, state.chunks))
    return state


def _have_same_bytes(one: Any, other: Any) -> bool:
    """Views compare slowly, and a whole copy would not fit the processor's cache."""
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(one), _BLOCK))
    return len(one) == len(other) and all(bytes(one[block]) == bytes(other[block]) for block in blocks)
