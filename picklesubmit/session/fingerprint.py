"""Digests of values and code that agree between processes, as pickles do not."""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import enum
import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

_LARGE = 1000
# These are derived from the rest, or tell only where in its file a class stands.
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
}


def code_digest(code: types.CodeType) -> bytes:
    """What the code does, whichever file and lines it stands in."""
    return Fingerprints().of(code)


def globals_read(code: types.CodeType) -> Iterator[str]:
    yield from (
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from globals_read(constant)


def travels_by_value(definition: Any) -> bool:
    """Whether a function or class is one that the node could not import."""
    module = definition.__module__
    if module == "__main__" or module not in sys.modules:
        return True
    return "<" in definition.__qualname__ and module.partition(".")[0] not in sys.stdlib_module_names


class Fingerprints:
    """A script's functions, classes and globals count by name; what they are goes to ``definitions``."""

    def __init__(self) -> None:
        self.definitions: dict[str, bytes] = {}
        # The functions and classes among those, by their own names.
        self.defined: dict[str, Any] = {}
        self._known: dict[int, tuple[bytes, object]] = {}
        self._open: dict[int, int] = {}
        self._steps = 0

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if value is None or kind in (bool, float, complex) or (kind is str and len(value) < _LARGE):
            return _digest(repr(value).encode())
        if kind is int:
            return _digest(hex(value).encode())
        if id(value) in self._known:
            return self._known[id(value)][0]
        if id(value) in self._open:
            return _digest(b"cycle %d" % (len(self._open) - self._open[id(value)]))
        self._open[id(value)], steps = len(self._open), self._steps
        try:
            digest = self._compound(value)
        finally:
            del self._open[id(value)]
        if self._steps - steps >= _LARGE or isinstance(value, type | types.FunctionType):
            self._known[id(value)] = digest, value  # Tasks often share it.
        return digest

    def _join(self, label: str, parts: Iterable[Any], *, ordered: bool = True) -> bytes:
        digests = [self.of(part) for part in parts]
        self._steps += len(digests)
        return _digest(label.encode(), *(digests if ordered else sorted(digests)))

    def _buffer(self, data: Any) -> bytes:
        self._steps += len(data)
        return _digest(b"bytes", data)

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (bytes, bytearray, str):
            return self._buffer(repr(value).encode() if kind is str else value)
        if kind in (tuple, list):
            return self._join(kind.__name__, value)
        if isinstance(value, set | frozenset):
            return self._join("set", value, ordered=False)
        if kind in (dict, types.MappingProxyType):
            return self._join("dict", value.items(), ordered=False)
        if isinstance(value, type | types.FunctionType | types.CodeType | types.ModuleType):
            return self._code(value)
        if isinstance(value, PurePath):
            return self._join("path", [str(value)])
        if isinstance(value, enum.Enum):
            return self._join("member", [kind, value.name, value.value])
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            return self._join("dataclass", [kind, fields | getattr(value, "__dict__", {})])
        if isinstance(value, classmethod | staticmethod | property):
            return self._join(
                kind.__name__, [getattr(value, "__func__", None) or getattr(value, "fget", None)]
            )
        return self._array(value) or self._reduced(value)

    def _array(self, value: Any) -> bytes | None:
        numpy, pandas, torch = map(sys.modules.get, ("numpy", "pandas", "torch"))
        if (
            numpy
            and isinstance(value, numpy.generic)
            and value.dtype.kind in "biufcU"
            and value.itemsize <= 8
        ):
            return self.of(value.item())
        if numpy and type(value) is numpy.ndarray:
            plain = not value.dtype.hasobject
            content = self._buffer(value.ravel().view("uint8").data) if plain else value.tolist()
            return self._join("array", [str(value.dtype), value.shape, content])
        if pandas and isinstance(value, pandas.DataFrame):
            return self._join("frame", [value.index, *(column for _, column in value.items())])
        if pandas and isinstance(value, pandas.Series | pandas.Index):
            index = value.index if isinstance(value, pandas.Series) else None
            return self._join("series", [value.name, index, str(value.dtype), value.to_numpy()])
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            return self._join("tensor", [str(value.dtype), tuple(value.shape), flat.numpy()])
        return None

    def _reduced(self, value: Any) -> bytes:
        """Any other object is what pickle would rebuild it from."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # cloudpickle has its own way with it, as with descriptors.
            return self._join("opaque", [type(value), getattr(value, "func", None)])
        if isinstance(recipe, str):
            return self._join("global", [getattr(value, "__module__", None), recipe])
        return self._join("object", [list(part) if isinstance(part, Iterator) else part for part in recipe])

    def _code(self, value: Any) -> bytes:
        if isinstance(value, types.ModuleType):
            return self._join("module", [value.__name__])
        if isinstance(value, types.CodeType):
            shape = (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_varnames)
            handlers = getattr(value, "co_exceptiontable", b"")
            return self._join("code", [value.co_code, value.co_consts, value.co_names, shape, handlers])
        if not travels_by_value(value):
            return self._join("import", [value.__module__, value.__qualname__])
        is_class = isinstance(value, type)
        if not is_class and not value.__qualname__.isidentifier():
            return self._function(value)  # Lambdas, closures and methods are told apart by content alone.
        name = f"{'class' if is_class else 'function'} {value.__name__}"
        if name not in self.definitions:
            self.defined[value.__name__] = value
            self.definitions[name] = b""
            self.definitions[name] = self._class(value) if is_class else self._function(value)
        return self._join("definition", [name])

    def _function(self, function: types.FunctionType) -> bytes:
        for name in globals_read(function.__code__):
            if name in function.__globals__ and f"global {name}" not in self.definitions:
                self.definitions[f"global {name}"] = b""
                self.definitions[f"global {name}"] = self.of(function.__globals__[name])
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        return self._join(
            "function", [function.__code__, function.__defaults__, function.__kwdefaults__, cells]
        )

    def _class(self, cls: type) -> bytes:
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in _CLASS_BOOKKEEPING and not _is_generated(cls, name, member)
        }
        return self._join("class", [cls.__bases__, members])


def _is_generated(cls: type, name: str, member: object) -> bool:
    """What Python adds to a class differs a little between one that was defined and one that was loaded."""
    if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        return True
    if issubclass(cls, enum.Enum) and name.startswith("_") and not isinstance(member, types.FunctionType):
        return True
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
