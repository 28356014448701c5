"""Finding the part of an object that cannot be pickled."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

from ...errors import SerializationError
from ...picklerunner import pickling
from .fingerprint import globals_read

_DEEPEST = 30


def explain(error: Exception, names: dict[str, object]) -> SerializationError:
    """``names`` has the parts of what was being pickled, under the names that the user knows them by."""
    path, culprit = _find(names) or next(iter(names.items()))
    kind = type(culprit)
    return SerializationError(
        f"Cannot pickle {path}, which is a {kind.__module__}.{kind.__qualname__}: {error}. "
        "Nothing was queued. Create that object inside the function, or pass what is needed to make it."
    )


def _find(names: dict[str, object]) -> tuple[str, object] | None:
    found: tuple[str, object] | None = None
    parts: Iterator[tuple[str, object]] = iter(names.items())
    seen: dict[int, object] = {}
    for _ in range(_DEEPEST):
        failing = next(((step, part) for step, part in parts if id(part) not in seen and _fails(part)), None)
        if failing is None:
            break
        step, part = failing
        seen[id(part)] = part
        found = ((found[0] if found else "") + step, part)
        parts = _parts(part)
    return found


def _fails(value: object) -> bool:
    try:
        pickling.dump(value)
    except Exception:
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, types.MethodType):
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    for name in (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())):
        if name not in ("__dict__", "__weakref__", "_abc_impl"):
            with contextlib.suppress(Exception):
                yield f".{name}", getattr(value, name)
    if _fails(type(value)):
        yield f" -> class {type(value).__name__}", type(value)


def _parts_of_function(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name in globals_read(function.__code__):
        if name in function.__globals__:
            yield f" -> global {name}", function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield f" -> closure variable {name}", cell.cell_contents
    yield " -> defaults", function.__defaults__
    yield " -> defaults", function.__kwdefaults__
