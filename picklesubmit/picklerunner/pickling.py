"""cloudpickle, with exceptions that survive the trip and classes that are defined only once."""

from __future__ import annotations

import copyreg
import functools
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO

import cloudpickle

from .records import Chunks, Record

# Classes that travel by value and are complete in this process.
_live_classes: weakref.WeakSet[type] = weakref.WeakSet()


def dump(value: object) -> Chunks:
    """Pickle to a list of chunks, in which large buffers are referred to and not copied."""
    sink = _Sink()
    _Pickler(sink, protocol=5).dump(value)
    return sink.chunks


def load(record: Record, on_definition: Callable[[Any], None] | None = None) -> Any:
    """Unpickle a payload. ``on_definition`` hears of each function and class that comes by value."""
    with record.payload() as file:
        return _Unpickler(file, on_definition).load()


class _Sink:
    def __init__(self) -> None:
        self.chunks: list[memoryview] = []

    def write(self, data: Any) -> None:
        self.chunks.append(pickle.PickleBuffer(data).raw())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, BaseException) and self._would_call_custom_constructor(type(obj)):
            reduction: Any = obj.__reduce__()
            _, args, *state = reduction
            slots = {name: getattr(obj, name) for name in _slot_names(type(obj)) if hasattr(obj, name)}
            return _rebuild_exception, (type(obj), args), {**(state[0] if state else {}), **slots}
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            _live_classes.add(obj)
        return reduced

    def _would_call_custom_constructor(self, cls: type) -> bool:
        """Pickle calls ``cls(*exception.args)``, which few hand-written constructors expect."""

        def in_python(*names: str) -> bool:
            return any(isinstance(getattr(cls, name), types.FunctionType) for name in names)

        reduces_itself = in_python("__reduce__", "__reduce_ex__") or cls in self.dispatch_table
        return in_python("__init__", "__new__") and not reduces_itself


def _slot_names(cls: type) -> list[str]:
    return list(copyreg._slotnames(cls))  # type: ignore[attr-defined]


def _rebuild_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Stored pickles name this function: it must stay importable from here."""
    builtin: Any = next(
        base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException)
    )
    exception: BaseException = builtin.__new__(cls, *args)
    builtin.__init__(exception, *args)
    return exception


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, on_definition: Callable[[Any], None] | None) -> None:
        super().__init__(file)
        self._on_definition = on_definition

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name in ("_class_setstate", "_function_setstate"):
            return functools.partial(_define, found, self._on_definition)
        return found


def _define(
    set_state: Callable[[Any, Any], object], on_definition: Callable[[Any], None] | None, obj: Any, state: Any
) -> None:
    if isinstance(obj, type):
        # Left to itself, cloudpickle would replace a live class's methods with the pickled copies.
        if obj in _live_classes:
            return
        _live_classes.add(obj)
    set_state(obj, state)
    if on_definition:
        on_definition(obj)
