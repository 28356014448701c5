"""Digests of a module's values, by which the script and a fresh import tell whether their values are equal.

Unlike a fingerprint, such a digest is fast on large data, and does not ignore caches.
"""

from __future__ import annotations

import contextlib
import copyreg
import hashlib
import io
import pickle
import sys
import types
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...picklerunner.pickling import reducers
from ...picklerunner.pickling.module_objects import ModuleObjects
from ...picklerunner.pickling.reducers import SCALARS
from ...picklerunner.script_state.changes import is_tensor
from ...picklerunner.system.user_modules import home_of, is_users_code, namespace_of
from ..arguments.mapped import whole_map_of
from ..payload.arrays import bytes_of_tensor

DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_HOMES_OF_CONTAINERS = ("builtins", "types", "argparse", "collections", "queue")
_OF_SYS = ("stdin", "stdout", "stderr", "path", "modules", "flags", "version_info")
_MOST_OBJECTS_PASSED_ON = 1000


class Digest(NamedTuple):
    hash: bytes
    # The value holds something that cannot be pickled, such as a lock or a connection.
    has_resource: bool = False


def digest_of(value: object, objects: ModuleObjects | None = None) -> Digest:
    """``objects`` saves looking through the modules again for each value."""
    if type(value) in SCALARS:
        return Digest(hashlib.sha1(pickle.dumps(value, 5), usedforsecurity=False).digest())
    digest = _Digester(objects or ModuleObjects(is_submission=True)).digest(value)
    # The insides of a library's pool or console differ with the process, whatever the script does.
    return (
        Digest(_name_of_resource(value).encode(), True)
        if digest.has_resource and not is_plain(value)
        else digest
    )


def is_plain(value: object) -> bool:
    """Whether the value is the user's own or a standard container, and so has no library's insides."""
    return is_users_code(value) or type(value).__module__ in _HOMES_OF_CONTAINERS


def library_name_of(obj: object, objects: ModuleObjects) -> str | None:
    """The name of an object that belongs to a library, such as ``sys.stdout``. Only that name is compared."""
    if name := next((name for name in _OF_SYS if obj is getattr(sys, name)), None):
        return f"sys.{name}"
    return ".".join(place) if (place := objects.library_name_of(obj)) else None


def name_of(definition: Any) -> str:
    if isinstance(definition, types.ModuleType):
        return str(namespace_of(definition).get("__name__"))
    is_lambda = definition.__name__ == "<lambda>" and hasattr(definition, "__code__")
    return (
        f"{home_of(definition)} {definition.__qualname__} {is_lambda and definition.__code__.co_firstlineno}"
    )


def _name_of_resource(resource: object) -> str:
    file_name = getattr(resource, "name", "") if isinstance(resource, io.IOBase) else ""
    return f"{name_of(type(resource))} {file_name}"


class _Digester(pickle.Pickler):
    """Hashes a pickle that is the same in every process, however sets are ordered or strings are shared."""

    def __init__(self, objects: ModuleObjects) -> None:
        self._hash = hashed = hashlib.sha1(usedforsecurity=False)
        super().__init__(
            types.SimpleNamespace(write=lambda data: hashed.update(pickle.PickleBuffer(data).raw())), 5
        )
        self.fast = True  # This turns the memo off, and ``_met`` does its work.
        self._objects, self._has_resource = objects, False
        self._met: dict[int, tuple[int, object]] = {}

    def digest(self, value: object) -> Digest:
        try:
            self.dump(value)
        except Exception:  # The value is nested too deeply, or changes while it is read.
            return Digest(name_of(type(value)).encode(), has_resource=True)
        return Digest(self._hash.digest(), self._has_resource)

    def persistent_id(self, obj: Any) -> str | None:
        kind = type(obj)
        if kind in SCALARS or kind is tuple:
            return None
        if kind in (set, frozenset):
            return " ".join(
                sorted(repr(part) if type(part) in SCALARS else self._apart(part) for part in obj)
            )
        if reducers.is_dispatcher(obj):
            return " ".join(self._apart(entry) for entry in obj.registry.items())
        if issubclass(kind, DEFINITIONS):
            return f"{name_of(obj)} {_scalars_in_closure(obj)}"
        if id(obj) in self._met:
            return str(self._met[id(obj)][0])
        self._met[id(obj)] = len(self._met), obj
        is_inner_container = kind in (list, dict) and len(self._met) > 1
        return None if is_inner_container else library_name_of(obj, self._objects)

    def _apart(self, part: object) -> str:
        digester = _Digester(self._objects)
        digester._met = dict(self._met) if len(self._met) < _MOST_OBJECTS_PASSED_ON else {}
        return digester.digest(part).hash.hex()

    def reducer_override(self, obj: Any) -> Any:
        try:
            if (content := _content_of(obj)) is not None:
                return tuple, (content,)
            reduce = copyreg.dispatch_table.get(type(obj))
            recipe = reduce(obj) if reduce else obj.__reduce_ex__(5)
        except Exception:
            self._has_resource = True
            return str, (_name_of_resource(obj),)
        return (str, (recipe,)) if isinstance(recipe, str) else recipe


def _scalars_in_closure(definition: object) -> list[object]:
    """Two functions from one factory differ only in what they close over."""
    values = []
    if type(definition) is types.FunctionType and "<" in definition.__qualname__:
        for cell in definition.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                values.append(cell.cell_contents)
    return [value for value in values if type(value) in SCALARS]


def _content_of(obj: Any) -> list[object] | None:
    """What to hash for an object whose own pickle is unsuitable, or None for any other object."""
    kind = type(obj)
    if is_tensor(obj):  # A tensor's pickle holds a memory address.
        if obj.layout != sys.modules["torch"].strided:
            sparse = obj.to_sparse().coalesce()
            return [tuple(obj.shape), sparse.indices(), sparse.values()]
        return [str(obj.dtype), str(obj.device), tuple(obj.shape), obj.requires_grad, bytes_of_tensor(obj)]
    if (whole := whole_map_of(obj)) is not None and whole.mode != "c":  # The file has the content.
        start = obj.ctypes.data - whole.ctypes.data + whole.offset
        return [str(whole.filename), start, obj.shape, obj.strides, str(obj.dtype), obj.flags.writeable]
    if kind is ContextVar:
        return [obj.name, obj.get(None)]
    if kind in (staticmethod, classmethod, property):
        return [obj.fget if kind is property else obj.__func__]
    return [dict(obj)] if kind is types.MappingProxyType else None
