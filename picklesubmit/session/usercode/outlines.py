"""Outlines of the values in modules, which can be compared between processes part by part.

Going part by part lets a change to ``CONFIG.rate`` travel while ``CONFIG.device`` stays the node's own.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import hashlib
import io
import os
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...picklerunner import owned, recipes
from ...picklerunner.changes import Change, Step, is_tensor
from ...picklerunner.modules import home_of, is_users_code, namespace_of
from .places import Place

# A larger container counts as a whole, and so does a variable with more parts than that in all.
_MOST_ENTRIES = 1000
_MOST_PARTS = 20_000
_DEEPEST = 40
_SCALARS = frozenset({str, bytes, int, float, complex, bool, type(None)})
_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
# The parts of these cannot be replaced, though the objects there can change.
_FIXED_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}


class Outline(NamedTuple):
    # Of the whole value; or, if it has parts, of its kind alone.
    digest: bytes
    parts: dict[Step, Outline] | None = None
    # The places that hold this very object. It is empty for what has no identity of its own.
    holders: list[Place] | None = None
    # Somewhere inside is a lock, a connection or the like.
    has_resource: bool = False
    # It differs on every import, yet is of use only in its own process.
    is_process_id: bool = False


class _TooLarge(Exception):
    pass


def of_modules(names: Iterable[str]) -> dict[str, Outline]:
    outliner = _Outliner()
    return {name: outliner.of_module(name) for name in names}


def digest_of(value: object) -> bytes:
    return _Digester(owned.ModuleObjects(is_submission=True)).outline(value).digest


class _Outliner:
    def __init__(self) -> None:
        self._objects = owned.ModuleObjects(is_submission=True)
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
                    parts[variable] = self._remember(value, self._whole(value), Place(name, (variable,)))
        return Outline(b"", parts)

    def _of(self, value: Any, place: Place) -> Outline:
        self._parts_left -= 1
        if self._parts_left < 0:
            raise _TooLarge
        if type(value) in _SCALARS:
            digest = hashlib.sha1(pickle.dumps(value, 5), usedforsecurity=False).digest()
            return Outline(digest, is_process_id=type(value) is int and value == os.getpid())
        if id(value) in self._known:
            return self._remember(value, self._known[id(value)][0], place)
        if id(value) in self._open:
            return Outline(b"cycle")
        is_ours = len(place.path) < _DEEPEST and not self._objects.library_name_of(value)
        if not is_ours or (parts := parts_of(value, place)) is None:
            outline = self._whole(value)
            return (
                outline
                if isinstance(value, type | types.FunctionType)
                else self._remember(value, outline, place)
            )
        self._open.add(id(value))
        try:
            outlines = {step: self._of(part, place.inside(step)) for step, part in parts.items()}
        finally:
            self._open.discard(id(value))
        has_resource = any(outline.has_resource for outline in outlines.values())
        if has_resource and not _is_plain(value):
            return self._remember(value, self._whole(value), place)
        kind = _name_of(value if isinstance(value, type | types.FunctionType) else type(value))
        size = len(value) if type(value) in (list, tuple) else None
        return self._remember(value, Outline(f"{kind} {size}".encode(), outlines, None, has_resource), place)

    def _whole(self, value: object) -> Outline:
        outline = _Digester(self._objects).outline(value)
        # The insides of a library's pool or console differ with the process, whatever the script does.
        if outline.has_resource and not _is_plain(value):
            return outline._replace(digest=_name_of_resource(value).encode())
        return outline

    def _remember(self, value: object, outline: Outline, place: Place) -> Outline:
        if isinstance(value, type | types.FunctionType | types.ModuleType) and home_of(value) != place.module:
            return Outline(_name_of(value).encode()) if outline.parts is not None else outline
        if type(value) is not tuple:
            outline = outline if outline.holders is not None else outline._replace(holders=[])
            outline.holders.append(place)  # type: ignore[union-attr]
            self._known[id(value)] = outline, value
        return outline


def _is_plain(value: object) -> bool:
    """Whether it only holds what the program has put there."""
    return is_users_code(value) or type(value).__module__ in (
        "builtins",
        "types",
        "argparse",
        "collections",
        "queue",
    )


def parts_of(value: Any, place: Place) -> Mapping[Step, object] | None:
    """What can be compared and changed separately. It is ``None`` for a value that counts as a whole."""
    kind: Any = type(value)
    if kind in (list, tuple, *_DICTS):
        if len(value) > _MOST_ENTRIES or (kind in _DICTS and not _SCALARS.issuperset(map(type, value))):
            return None
        return {(key,): part for key, part in list(value.items() if kind in _DICTS else enumerate(value))}
    if kind in _FIXED_PARTS:
        return {name: getattr(value, name) for name in _FIXED_PARTS[kind]}
    if kind is types.FunctionType:
        return _parts_of_function(value) if home_of(value) == place.module else None
    if issubclass(kind, type):
        return _parts_of_class(value) if home_of(value) == place.module else None
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # It is empty.
            return {"cell_contents": value.cell_contents}
    has_own_pickling = (
        kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    )
    if (has_own_pickling and kind is not types.SimpleNamespace) or issubclass(kind, dict | list | set):
        return None
    if not owned.can_refill(value) or home_of(value) == "__main__" or issubclass(kind, types.ModuleType):
        return None
    parts: dict[Step, object] = {}
    for name in ("__dict__", *copyreg._slotnames(kind)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            found = object.__getattribute__(value, name)
            parts |= found if name == "__dict__" else {name: found}
    return parts


def _parts_of_function(function: types.FunctionType) -> dict[Step, object]:
    names = ("__defaults__", "__kwdefaults__", "__closure__", *vars(function).keys() - {"__wrapped__"})
    return {name: getattr(function, name) for name in sorted(names)}


def _parts_of_class(cls: type) -> dict[Step, object]:
    """Python, and a library's metaclass, keep notes in a class, and add to them as it is used."""
    is_plain = type(cls).__name__ in ("type", "ABCMeta") or is_users_code(type(cls))
    hidden = ("__", "_abc_") if is_plain else ("_",)
    members = list(vars(cls).items())
    return {
        name: part
        for name, part in members
        if not name.startswith(hidden) or type(part) is types.FunctionType
    }


def _name_of(definition: Any) -> str:
    if isinstance(definition, types.ModuleType):
        return str(namespace_of(definition).get("__name__"))
    return f"{home_of(definition)} {definition.__qualname__}"


def _name_of_resource(resource: object) -> str:
    file_name = getattr(resource, "name", "") if isinstance(resource, io.IOBase) else ""
    return f"{_name_of(type(resource))} {file_name}"


class _Digester(pickle.Pickler):
    """Hashes a pickle that does not depend on the process: on the order of its sets, or on shared strings."""

    def __init__(self, objects: owned.ModuleObjects) -> None:
        self._hash = hashlib.sha1(usedforsecurity=False)
        super().__init__(types.SimpleNamespace(write=self._add), 5)
        self.fast = True  # This turns the memo off, and ``_met`` does its work.
        self._objects, self._has_resource = objects, False
        self._met: dict[int, tuple[int, object]] = {}

    def outline(self, value: object) -> Outline:
        try:
            self.dump(value)
        except Exception:  # It is nested too deeply, or changes while it is read.
            return Outline(_name_of(type(value)).encode(), has_resource=True)
        return Outline(self._hash.digest(), has_resource=self._has_resource)

    def _add(self, data: Any) -> None:
        self._hash.update(pickle.PickleBuffer(data).raw())

    def persistent_id(self, obj: Any) -> str | None:
        kind = type(obj)
        if kind in _SCALARS or kind is tuple:
            return None
        if kind in (set, frozenset):
            texts = (repr(part) if type(part) in _SCALARS else self._apart(part) for part in obj)
            return " ".join(sorted(texts))
        if recipes.is_dispatcher(obj):
            return " ".join(
                f"{_name_of(cls)} {self._apart(function)}" for cls, function in obj.registry.items()
            )
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            return _name_of(obj) + self._closure_of(obj)
        if id(obj) in self._met:
            return str(self._met[id(obj)][0])
        self._met[id(obj)] = len(self._met), obj
        if kind in (list, dict):
            return None
        if stream := next(
            (name for name in ("stdin", "stdout", "stderr") if obj is getattr(sys, name)), None
        ):
            return stream
        return str(name) if (name := self._objects.library_name_of(obj)) else None

    def _apart(self, part: object) -> str:
        digester = _Digester(self._objects)
        digester._met = dict(self._met) if len(self._met) < _MOST_ENTRIES else {}
        return digester.outline(part).digest.hex()

    def _closure_of(self, function: object) -> str:
        """Two functions from one factory differ only in what they close over."""
        if type(function) is not types.FunctionType or "<" not in function.__qualname__:
            return ""
        values = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                values += [cell.cell_contents] if type(cell.cell_contents) in _SCALARS else []
        return f" {function.__code__.co_firstlineno} {values}"

    def reducer_override(self, obj: Any) -> Any:
        try:
            if is_tensor(obj):  # Its pickle has an address.
                content = (
                    obj.detach().cpu().to_dense().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
                )
                return tuple, (
                    (str(obj.dtype), str(obj.device), tuple(obj.shape), obj.requires_grad, content.numpy()),
                )
            if type(obj).__name__ == "memmap" and obj.filename:  # Its content may be huge, and is the file's.
                return tuple, ((str(obj.filename), obj.offset, obj.shape, str(obj.dtype), obj.mode),)
            if type(obj) in (staticmethod, classmethod, property):
                return tuple, ([obj.fget if type(obj) is property else obj.__func__],)
            if type(obj) is types.MappingProxyType:
                return tuple, ([dict(obj)],)
            reduce = copyreg.dispatch_table.get(type(obj))
            recipe = reduce(obj) if reduce else obj.__reduce_ex__(5)
        except Exception:
            self._has_resource = True
            return str, (_name_of_resource(obj),)
        return (str, (recipe,)) if isinstance(recipe, str) else recipe


def differences(ours: Outline, fresh: Outline, place: Place) -> Iterator[Change]:
    """The changes that turn the fresh value at that place into this process's."""
    if is_same(ours, fresh):
        return
    # If the same places hold it, it is taken for the same object. Otherwise the others must keep the old one.
    is_same_object = set(ours.holders or ()) == set(fresh.holders or ())
    value = place.value()
    if ours.parts is not None and fresh.parts is not None and ours.digest == fresh.digest and is_same_object:
        inside = [
            Change(*place.inside(step), None, "delete") for step in fresh.parts if step not in ours.parts
        ]
        for step, part in ours.parts.items():
            is_new = step not in fresh.parts
            inside += (
                [place.inside(step).change("put")]
                if is_new
                else differences(part, fresh.parts[step], place.inside(step))
            )
        is_fixed = type(value) in (tuple, *_FIXED_PARTS) and any(
            len(change.path) == len(place.path) + 1 and not _is_in_place(change) for change in inside
        )
        order = [step for step in fresh.parts | ours.parts if step in ours.parts]
        is_reordered = type(value) in _DICTS and order != list(ours.parts)
        if not is_fixed and not is_reordered:
            yield from inside
            return
    if recipes.is_dispatcher(value):
        yield Change(*place, {cls: f for cls, f in value.registry.items() if cls is not object}, "register")
    else:
        yield place.change("fill" if is_same_object and ours.holders else "put")


def _is_in_place(change: Change) -> bool:
    return change.how == "fill" and (is_tensor(change.value) or owned.can_refill(change.value))


def is_same(one: Outline, other: Outline) -> bool:
    if one.is_process_id and other.is_process_id:
        return True
    if one.digest != other.digest or one.parts is None or other.parts is None:
        return one.digest == other.digest and one.parts is other.parts
    return list(one.parts) == list(other.parts) and all(
        map(is_same, one.parts.values(), other.parts.values())
    )


def at(outlines: Mapping[str, Outline], place: Place) -> Outline | None:
    """The outline of that place, or of the whole that it lies in."""
    outline = outlines.get(place.module)
    for step in place.path:
        if outline and outline.parts is not None:
            outline = outline.parts.get(step)
    return outline
