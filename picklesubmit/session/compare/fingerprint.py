"""Fingerprints of arguments and code, by which a resume tells what has changed.

Unlike pickles, they are the same in every process. A function or class that the script has under its own
name counts only by that name. Its content goes to ``definitions``, as do the globals that it reads, so
editing it is a change of code and not of arguments. Any other function or class, such as a lambda or one of
several from a loop, counts by its content.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PosixPath, PurePosixPath
from typing import Any, TypeVar

import cloudpickle

from ...picklerunner.pickling import lazy_annotations, reducers
from ...picklerunner.pickling.cloudpickle_internals import travels_by_value
from ...picklerunner.pickling.find_unpicklable import globals_read
from ...picklerunner.pickling.pickles import name_in_script
from ...picklerunner.usercode import random_streams
from ..payload import arrays, memmaps, studies
from . import caches

_LARGE = 1000
# Class attributes that follow from the others, or that tell only where in its file the class stands.
_CLASS_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__firstlineno__", "_abc_impl"),
    *(
        "__dataclass_fields__",
        "__dataclass_params__",
        "__annotations__",
        "__static_attributes__",
        "__slots__",
    ),
    *("__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
    *("__signature__", "__classdictcell__"),
}
# In a class's schema, pydantic adds addresses to the names of classes, as in "__main__.Config:94011270".
_KEYS_OF_REFERENCES = ("ref", "schema_ref", "cls_ref")
_ADDRESS = re.compile(r":\d{7,}\b")
_PATHS = (PosixPath, PurePosixPath)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


def code_digest(code: types.CodeType) -> bytes:
    """A digest of what the code does, which ignores its file and line numbers."""
    return Fingerprints().of(code)


class Fingerprints:
    def __init__(self, name_of: Callable[[Any], str | None] = name_in_script) -> None:
        """``name_of`` gives the name under which the script has, or had, a function or class."""
        self.definitions: dict[str, bytes] = {}
        # Every function and class that was met and that travels by value.
        self.met: list[Any] = []
        self.generators: list[object] = []
        # Every short string that was met. Some may name a file or a module.
        self.texts: set[str] = set()
        self._name_of = name_of
        # The innermost custom container being digested, such as a config tree: see ``caches.in_use``.
        self._container: object = None
        self._refills: dict[int, tuple[set[str], object]] = {}
        self._postponed: deque[tuple[str, Callable[[], bytes]]] = deque()
        self._known: dict[tuple[int, bool], tuple[bytes, object]] = {}
        self._open: dict[int, int] = {}
        self._in_code = self._in_schema = False
        self._steps = self._cycles = self._meetings = 0
        # The part of ``_known`` that has no function or class in it.
        self._known_data: dict[tuple[int, bool], tuple[bytes, object]] = {}

    def of(self, value: Any) -> bytes:
        digest = self._of(value)
        # Definitions are digested separately, so that a digest does not depend on how it was reached.
        self._in_code = True
        try:
            while self._postponed:
                name, compute = self._postponed.popleft()
                if name not in self.definitions:
                    self.definitions[name] = compute()
        finally:
            self._in_code = False
        return digest

    def definitions_in(self, value: Any) -> set[str]:
        """The names in ``definitions`` that this value leads to, whatever else has been digested."""
        apart = Fingerprints(self._name_of)
        apart._known, apart._known_data = dict(self._known_data), self._known_data
        apart.of(value)
        return set(apart.definitions)

    def _of(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str and len(value) < _LARGE:
            self.texts.add(value)
            if self._in_schema and value.startswith("__main__."):  # A closure may hold a reference too.
                value = _ADDRESS.sub("", value)
            return _digest(repr(value).encode())
        if value is None or kind in (bool, float, complex):
            return _digest(repr(value).encode())
        if kind is int:
            return _digest(hex(value).encode())
        if known := self._known.get(key := (id(value), self._in_code)):
            self._meetings += key not in self._known_data
            return known[0]
        if id(value) in self._open:
            self._cycles += 1
            return _digest(b"cycle %d" % (len(self._open) - self._open[id(value)]))
        self._open[id(value)], steps, cycles = len(self._open), self._steps, self._cycles
        meetings = self._meetings
        try:
            digest = self._compound(value)
        finally:
            del self._open[id(value)]
        is_costly = self._steps - steps >= _LARGE or isinstance(value, type | types.FunctionType)
        if is_costly and self._cycles == cycles:  # Tasks often share a costly value.
            self._known[key] = digest, value
            if self._meetings == meetings:
                self._known_data[key] = digest, value
        return digest

    def _join(self, label: str, parts: Iterable[Any], *, ordered: bool = True) -> bytes:
        digests = [self._of(part) for part in parts]
        self._steps += len(digests)
        return _digest(label.encode(), *(digests if ordered else sorted(digests)))

    def _items(self, mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        return map(_without_address, mapping.items()) if self._in_schema else mapping.items()

    def _buffer(self, data: Any) -> bytes:
        self._steps += len(data)
        return _digest(b"bytes", data)

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (bytes, bytearray, str):
            return _digest(
                kind.__name__.encode(), self._buffer(repr(value).encode() if kind is str else value)
            )
        if kind in (tuple, list):
            return self._join(kind.__name__, value)
        if isinstance(value, set | frozenset):
            members = self._join("set", value, ordered=False)
            if kind in (set, frozenset):
                return members
            return self._join("set of a class", [kind, members, getattr(value, "__dict__", None)])
        if kind in (dict, types.MappingProxyType):
            return self._join("dict", self._items(value), ordered=self._in_code)
        if kind in _VIEWS:
            return self._join(kind.__name__, value)
        if reducers.is_dispatcher(value) and travels_by_value(value):
            return self._join("dispatcher", value.registry.items(), ordered=False)
        if isinstance(value, type | types.FunctionType):
            return self._definition(value)
        if isinstance(value, types.CodeType):
            return self._code(value, None)
        if isinstance(value, types.ModuleType):
            return self._join("module", [value.__name__])
        if kind.__module__.startswith("picklesubmit.") and hasattr(kind, "_identity"):
            return self._join(kind.__name__, value._identity())
        if kind in _PATHS:
            return self._join("path", [str(value)])
        if isinstance(value, enum.Enum):
            return self._join("member", [kind, value.name, value.value])
        if dataclasses.is_dataclass(value) and _has_only_attributes(kind):
            names = [*(field.name for field in dataclasses.fields(value)), *reducers.slot_names(kind)]
            fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
            return self._join(
                "dataclass", [kind, self._state(value, fields | getattr(value, "__dict__", {}))]
            )
        if isinstance(value, classmethod | staticmethod):
            return self._join(kind.__name__, [value.__func__])
        if isinstance(value, property):
            return self._join("property", [value.fget, value.fset, value.fdel])
        if isinstance(value, functools.cached_property):
            return self._join("cached property", [kind, value.func])
        if isinstance(value, functools.singledispatchmethod):
            registry = self._join("dispatcher", value.dispatcher.registry.items(), ordered=False)
            return self._join("dispatching method", [kind, registry])
        if kind is TypeVar:  # Its module is left out: after loading, that is cloudpickle.
            return self._join("type variable", [value.__name__, value.__bound__, value.__constraints__])
        if lazy_annotations.is_forward_reference(value):
            return self._join("forward", lazy_annotations.reduce_forward_reference(value)[1])
        if address := studies.address_of(value):
            return self._join("storage", [address])
        return self._array(value) or self._reduced(value)

    def _array(self, value: Any) -> bytes | None:
        numpy, masked, pandas, torch = map(sys.modules.get, ("numpy", "numpy.ma", "pandas", "torch"))
        if numpy and type(value) in (numpy.bool_, numpy.int64, numpy.float64, numpy.str_):
            return self._of(value.item())  # A grid from numpy.arange is the same as one from range.
        if numpy and isinstance(value, numpy.ndarray) and (identity := memmaps.identity_of(value)):
            return self._join("mapped array", identity)
        if masked and type(value) is masked.MaskedArray:
            return self._join("masked array", [value.data, masked.getmaskarray(value), value.fill_value])
        if numpy and type(value) in (numpy.ndarray, numpy.memmap):
            plain = not value.dtype.hasobject
            content = self._buffer(value.ravel().view("uint8").data) if plain else value.tolist()
            return self._join("array", [str(value.dtype), value.shape, content])
        if pandas and isinstance(value, pandas.DataFrame):
            columns = [column for _, column in value.items()]
            return self._join("frame", [_labels(value), value.index, value.columns, *columns])
        if pandas and isinstance(value, pandas.Series | pandas.Index):
            index = value.index if isinstance(value, pandas.Series) else None
            categories = [getattr(value.dtype, name, None) for name in ("categories", "ordered")]
            # Left to itself, pandas would round large integers beside a missing value to floats.
            content = value.to_numpy(dtype=None if isinstance(value.dtype, numpy.dtype) else object)  # type: ignore[union-attr]
            return self._join("series", [_labels(value), index, str(value.dtype), categories, content])
        if torch and isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_quantized:
                return None
            content = arrays.bytes_of_tensor(value)
            return self._join("tensor", [str(value.dtype), tuple(value.shape), value.requires_grad, content])
        return None

    def _reduced(self, value: Any) -> bytes:
        """Digest any other object by what pickle would rebuild it from."""
        if random_streams.is_random_generator(value):
            self.generators.append(value)
        try:
            reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # The value cannot be pickled, so no stored value can be like it.
            return self._join("opaque", [type(value), getattr(value, "func", None)])
        if isinstance(recipe, str):
            module = getattr(value, "__module__", None)
            return self._join(
                "named",
                [module, recipe, getattr(value, "__wrapped__", None) if module == "__main__" else None],
            )
        parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
        outer = self._container
        self._container = value if isinstance(value, Collection) else outer
        try:
            if len(parts) > 2:
                parts[2] = self._state(value, parts[2])
            return self._join("object", parts)
        finally:
            self._container = outer

    def _state(self, owner: Any, state: Any) -> Any:
        """An object's state without its caches. The order in which attributes were set does not count."""
        if (
            type(state) is tuple
            and len(state) == 2
            and all(type(part) in (dict, type(None)) for part in state)
        ):
            return [self._state(owner, part) for part in state]  # These are its __dict__ and its slots.
        if type(state) is not dict:
            return state
        refilled = self._refilled(owner, state)
        # pydantic splits its state into the tables "__dict__" and "__pydantic_private__".
        attributes = [
            (name, self._state(owner, value))
            if isinstance(name, str) and name.startswith("__") and name.endswith(("dict__", "private__"))
            else (name, caches.in_use(name, value, self._container))
            for name, value in self._items(state)
            if name not in refilled and not caches.is_cache(name, value)
        ]
        return self._join("state", attributes, ordered=False) if attributes else None

    def _refilled(self, owner: Any, state: dict[Any, Any]) -> set[str]:
        """The cached properties that give the same value when computed again. An assigned one may not."""
        if not (names := caches.filled_properties(owner, state)):
            return set()
        if id(owner) not in self._refills:
            self._refills[id(owner)] = set(names), owner  # A value may lead back to its owner.
            again = caches.computed_again(owner, names)
            same = {name for name, value in again.items() if self._is_same(value, state[name])}
            self._refills[id(owner)] = same, owner
        return self._refills[id(owner)][0]

    def _is_same(self, one: Any, other: Any) -> bool:
        """Compares with separate fingerprints, so that a cached value adds nothing to ``definitions``."""
        apart = Fingerprints(self._name_of)
        apart._refills = self._refills
        return apart._of(one) == apart._of(other)

    def _definition(self, value: Any) -> bytes:
        if not travels_by_value(value):
            return self._join("import", [value.__module__, value.__qualname__])
        self.met.append(value)
        self._meetings += 1
        kind, content = ("class", self._class) if isinstance(value, type) else ("function", self._function)
        if (name := self._name_of(value)) is None:
            return content(value)
        self._postponed.append((f"{kind} {name}", lambda: content(value)))
        return self._join(kind, [name])

    def _code(self, code: types.CodeType, doc: str | None) -> bytes:
        constants = code.co_consts
        if doc is not None and constants[:1] == (doc,) and not _loads_first_constant(code):
            constants = (None, *constants[1:])
        variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        shape = (
            code.co_argcount,
            code.co_posonlyargcount,
            code.co_kwonlyargcount,
            code.co_varnames,
            variadic,
        )
        handlers = getattr(code, "co_exceptiontable", b"")
        return self._join("code", [code.co_code, constants, code.co_names, shape, handlers])

    def _function(self, function: Any) -> bytes:
        # A decorator from a library reads that library's globals, whose names could hide the script's.
        namespace = function.__globals__
        prefix = "" if namespace.get("__name__") == "__main__" else f"{namespace.get('__name__')}."
        for name in globals_read(function.__code__):
            if name in namespace:
                self._postponed.append(
                    (f"global {prefix}{name}", functools.partial(self._of, namespace[name]))
                )
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return self._join(
            "function", [self._code(function.__code__, function.__doc__), defaults, cells, vars(function)]
        )

    def _class(self, cls: Any) -> bytes:
        members = [
            (name, member.value if isinstance(member, enum.Enum) and type(member) is cls else member)
            for name, member in {**vars(cls), **getattr(cls, "_member_map_", {})}.items()
            if name not in _CLASS_BOOKKEEPING and not _is_generated(cls, name, member)
        ]
        digests = [self._member(*pair) for pair in sorted(members, key=lambda pair: pair[0])]
        return self._join("class", [cls.__qualname__, cls.__bases__, digests])

    def _member(self, name: str, member: object) -> bytes:
        outer, self._in_schema = self._in_schema, name.startswith("__pydantic_")
        try:
            return self._of((name, member))
        finally:
            self._in_schema = outer


def _without_address(item: tuple[Any, Any]) -> tuple[Any, Any]:
    key, value = item
    if type(key) is str and key == "definitions" and type(value) is list:  # Their order may be a set's.
        return key, sorted(value, key=lambda definition: _ADDRESS.sub("", definition["ref"]))
    is_reference = type(key) is str and key in _KEYS_OF_REFERENCES and type(value) is str
    return (key, _ADDRESS.sub("", value)) if is_reference else item


def _has_only_attributes(cls: type) -> bool:
    """False for a dataclass that derives from dict or int, say, which has content besides its attributes."""
    return all(base is object or base.__module__ != "builtins" for base in cls.__mro__)


def _labels(table: Any) -> list[object]:
    """What a pandas object has beside its numbers. A subclass names its own attributes in ``_metadata``."""
    names = ("name", "names", "attrs", *getattr(type(table), "_metadata", ()))
    known = {
        name: getattr(table, name) for name in names if hasattr(type(table), name) or name in vars(table)
    }
    subclass = None if type(table).__module__.startswith("pandas") else type(table)
    return [subclass, {name: list(value) if name == "names" else value for name, value in known.items()}]


def _loads_first_constant(code: types.CodeType) -> bool:
    """Whether the code uses the docstring's constant, as it does if one of its strings is equal to it."""
    return any(step.opcode in dis.hasconst and step.arg == 0 for step in dis.get_instructions(code))


def _is_generated(cls: type, name: str, member: object) -> bool:
    """Whether Python or a library has added the member. Such members differ once a class is unpickled."""
    if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        return True
    if issubclass(cls, enum.Enum) and name.startswith("_") and not isinstance(member, types.FunctionType):
        return True
    if name.startswith("__") and name.endswith(("_namespace__", "_cache__", "_setattr_handlers__")):
        return True  # pydantic notes the frame that made the class, and fills tables as the class is used.
    if name == "__hash__" and "generated" in getattr(getattr(member, "__code__", None), "co_filename", ""):
        return True  # attrs builds a string's hash into it, and that differs between processes.
    generated = dataclasses.is_dataclass(cls) and name in ("__repr__", "__replace__", "__match_args__")
    return generated or any(name in vars(base) and vars(base)[name] is member for base in cls.__mro__[1:])


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _digest(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:16]
