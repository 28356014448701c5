"""Comparing the values in modules with those of a fresh import, part by part, through outlines of digests.

Going part by part lets a change to ``CONFIG.rate`` travel while ``CONFIG.device`` stays the node's own.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...picklerunner.pickling import module_objects, reducers
from ...picklerunner.pickling.reducers import SCALARS
from ...picklerunner.script_state.changes import Change, is_tensor
from ...picklerunner.system.user_modules import Step, home_of, is_users_code, namespace_of
from ..usercode.places import Place
from .value_digests import DEFINITIONS, digest_of, is_plain, library_name_of, name_of

# A container with more entries, or a variable with more parts in all, is compared as one value.
_MOST_ENTRIES = 1000
_MOST_PARTS = 20_000
_DEEPEST = 40
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
# The parts of these types cannot be replaced, though the objects in those parts can change.
_FIXED_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}


class Outline(NamedTuple):
    # The digest of the whole value. If the value has parts, this covers only its type and length.
    digest: bytes
    has_resource: bool = False
    parts: dict[Step, Outline] | None = None
    # The places that hold this very object. Empty where identity does not matter, as for a number.
    holders: list[Place] | None = None
    # The value is the process's id, which differs on every import but must not travel.
    is_process_id: bool = False


class _TooLarge(Exception):
    pass


def of_modules(names: Iterable[str]) -> dict[str, Outline]:
    outliner = _Outliner()
    return {name: outliner.of_module(name) for name in names}


class _Outliner:
    def __init__(self) -> None:
        self._objects = module_objects.ModuleObjects(is_submission=True)
        # By id. Holding the objects keeps the ids from being reused.
        self._known: dict[int, tuple[Outline, object]] = {}
        self._open: set[int] = set()
        self._parts_left = 0

    def of_module(self, name: str) -> Outline:
        parts: dict[Step, Outline] = {}
        for variable, value in list(namespace_of(sys.modules[name]).items()):
            # A package gets its submodules as attributes whenever they are imported.
            is_submodule = sys.modules.get(f"{name}.{variable}", self) is value
            if variable.isidentifier() and not variable.startswith("__") and not is_submodule:
                self._parts_left = _MOST_PARTS
                try:
                    parts[variable] = self._of(value, Place(name, (variable,)))
                except _TooLarge:
                    parts[variable] = self._noted(value, self._whole(value), Place(name, (variable,)))
        return Outline(b"", parts=parts)

    def _of(self, value: Any, place: Place) -> Outline:
        self._parts_left -= 1
        if self._parts_left < 0:
            raise _TooLarge
        if type(value) in SCALARS:
            return Outline(*digest_of(value), is_process_id=type(value) is int and value == os.getpid())
        if issubclass(type(value), DEFINITIONS) and home_of(value) != place.module:
            return self._whole(value)
        if id(value) in self._open:
            return Outline(b"cycle")
        known = self._known.get(id(value))
        return self._noted(value, known[0] if known else self._new(value, place), place)

    def _new(self, value: Any, place: Place) -> Outline:
        is_ours = len(place.path) < _DEEPEST and not library_name_of(value, self._objects)
        if not is_ours or (parts := _parts_of(value)) is None:
            return self._whole(value)
        self._open.add(id(value))
        try:
            outlines = {step: self._of(part, place.inside(step)) for step, part in parts.items()}
        finally:
            self._open.discard(id(value))
        has_resource = any(outline.has_resource for outline in outlines.values())
        if has_resource and not is_plain(value):
            return self._whole(value)
        kind = name_of(value if issubclass(type(value), DEFINITIONS) else type(value))
        size = len(value) if type(value) in (list, tuple) else None
        return Outline(f"{kind} {size}".encode(), has_resource, outlines)

    def _whole(self, value: object) -> Outline:
        return Outline(*digest_of(value, self._objects))

    def _noted(self, value: Any, outline: Outline, place: Place) -> Outline:
        """Add the place to the object's holders, unless it is a tuple, or a named class or function."""
        is_named = issubclass(type(value), type | types.FunctionType) and "<" not in value.__qualname__
        if type(value) is not tuple:
            holders = outline.holders or []
            holders += [] if is_named else [place]
            outline = outline._replace(holders=holders)
            self._known[id(value)] = outline, value
        return outline


def _parts_of(value: Any) -> Mapping[Step, object] | None:
    """The parts that can be compared and changed separately, or ``None`` if the value counts as a whole."""
    kind: Any = type(value)
    if kind in (list, tuple, *_DICTS):
        if len(value) > _MOST_ENTRIES or (kind in _DICTS and not SCALARS.issuperset(map(type, value))):
            return None
        return {(key,): part for key, part in list(value.items() if kind in _DICTS else enumerate(value))}
    if kind in _FIXED_PARTS:
        return {name: getattr(value, name) for name in _FIXED_PARTS[kind]}
    if kind is types.FunctionType:
        return _parts_of_function(value)
    if issubclass(kind, type):
        return _parts_of_class(value)
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # The cell is empty.
            return {"cell_contents": value.cell_contents}
    has_own_pickling = (
        kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    )
    if (has_own_pickling and kind is not types.SimpleNamespace) or issubclass(kind, dict | list | set):
        return None
    if (
        not module_objects.can_refill(value)
        or home_of(value) == "__main__"
        or issubclass(kind, types.ModuleType)
    ):
        return None
    parts: dict[Step, object] = {}
    for name in ("__dict__", *reducers.slot_names(kind)):
        with contextlib.suppress(AttributeError):
            found = object.__getattribute__(value, name)
            parts |= found if name == "__dict__" else {name: found}
    return parts


def _parts_of_function(function: types.FunctionType) -> dict[Step, object]:
    names = ("__defaults__", "__kwdefaults__", "__closure__", *vars(function).keys() - {"__wrapped__"})
    return {name: getattr(function, name) for name in sorted(names)}


def _parts_of_class(cls: type) -> dict[Step, object]:
    """Leaves out the attributes in which Python or a library's metaclass keep notes as the class is used."""
    is_usual = type(cls).__name__ in ("type", "ABCMeta") or is_users_code(type(cls))
    hidden = ("__", "_abc_") if is_usual else ("_",)
    members = [member for member in list(vars(cls).items()) if not member[0].startswith("__annotate")]
    return {
        name: part
        for name, part in members
        if not name.startswith(hidden) or type(part) is types.FunctionType
    }


def differences(ours: Outline, fresh: Outline, place: Place) -> Iterator[Change]:
    """The changes that turn the fresh value at that place into this process's."""
    if is_same(ours, fresh):
        return
    # If the same places hold the object on both sides, change it in place. Otherwise the script has put
    # a new object here, and the other holders must keep the old one.
    is_same_object = set(ours.holders or ()) == set(fresh.holders or ())
    value = place.value()
    if is_same_object and (inside := _differences_inside(ours, fresh, place)) is not None:
        yield from inside
    elif reducers.is_dispatcher(value):
        yield Change(*place, {cls: f for cls, f in value.registry.items() if cls is not object}, "register")
    elif type(value) is ContextVar:
        yield Change(*place, value.get(None), "bind")
    else:
        yield place.change("fill" if is_same_object and ours.holders else "put")


def _differences_inside(ours: Outline, fresh: Outline, place: Place) -> list[Change] | None:
    """The changes to the value's parts, or ``None`` if the value has to be replaced as a whole."""
    if ours.parts is None or fresh.parts is None or ours.digest != fresh.digest:
        return None
    changes = [place.inside(step).change("delete") for step in fresh.parts if step not in ours.parts]
    for step, part in ours.parts.items():
        inner = place.inside(step)
        changes += (
            differences(part, fresh.parts[step], inner) if step in fresh.parts else [inner.change("put")]
        )
    kind = type(place.value())
    replaced = [change for change in changes if change.path[:-1] == place.path and not _is_in_place(change)]
    is_reordered = list(ours.parts) != [step for step in fresh.parts | ours.parts if step in ours.parts]
    if (replaced and kind in (tuple, *_FIXED_PARTS)) or (is_reordered and kind in _DICTS):
        return None
    return changes


def kept_in_place(
    ours: Outline, fresh: Outline, place: Place, changes: Mapping[Place, Change]
) -> Iterator[Place]:
    """The places where the node keeps the object that its own import has made, even if its state changes."""
    change, has_kept_holders = changes.get(place), set(fresh.holders or ()) <= set(ours.holders or ())
    if not has_kept_holders or (ours.parts and ours.digest != fresh.digest):
        return
    if ours.holders and (not change or (change.how == "fill" and is_tensor(change.value))):
        yield place
    for step, part in (ours.parts or {}).items() if not change else ():
        if fresh.parts and step in fresh.parts:
            yield from kept_in_place(part, fresh.parts[step], place.inside(step), changes)


def _is_in_place(change: Change) -> bool:
    return change.how == "fill" and (is_tensor(change.value) or module_objects.can_refill(change.value))


def is_same(one: Outline, other: Outline) -> bool:
    if one.is_process_id and other.is_process_id:
        return True
    if one.digest != other.digest or one.parts is None or other.parts is None:
        return one.digest == other.digest and one.parts is other.parts
    return list(one.parts) == list(other.parts) and all(
        map(is_same, one.parts.values(), other.parts.values())
    )


def at(outlines: Mapping[str, Outline], place: Place) -> Outline | None:
    """The outline of the place, or of the value around it if that value is compared as a whole."""
    outline = outlines.get(place.module)
    for step in place.path:
        if outline and outline.parts is not None:
            outline = outline.parts.get(step)
    return outline
