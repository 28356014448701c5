"""The fields of a result or a config, by their dotted paths.

The sweep's table makes its columns of these, and a search finds its metric among them.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from .checks import as_number

# The key under which ``spread`` gives a result that has no fields.
WHOLE = object()

# Beyond these limits a value is data, such as a vocabulary or a model's weights, and stays in one column.
_MOST_FIELDS = 100
_MOST_PARTS = 1000
_DEEPEST = 8
_PLAIN = (str, int, float, bool, type(None), list, tuple)


class Placeholder:
    """Stands for an object of which only the fields are known."""

    fields: dict[str, Any]


def spread(result: Any) -> Mapping[Any, Any]:
    """The parts of a result that get a column each."""
    if isinstance(result, Placeholder):
        return result.fields
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        return {field.name: getattr(result, field.name, None) for field in dataclasses.fields(result)}
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return dict(zip(result._fields, result, strict=True))
    return result if isinstance(result, Mapping) else {WHOLE: result}


def column_name(key: object) -> str:
    return "result" if key is WHOLE else str(key)


def numbers_in(result: Any) -> dict[str, float]:
    """The numbers in a result, under the names that they have in the table."""
    parts = {}
    for key, value in spread(result).items():
        name = column_name(key)
        parts[name] = value
        parts |= {f"{name}.{path}": part for path, part in parts_of(value).items()}
    return {name: number for name, part in parts.items() if (number := number_of(part)) is not None}


def number_of(value: Any) -> float | None:
    with contextlib.suppress(Exception):  # The object's own methods may raise anything.
        return as_number(value)
    return None


def parts_of(value: Any) -> dict[str, Any]:
    """Empty unless the value has fields. ``{"optim": {"lr": 1}}`` gives ``{"optim.lr": 1}``."""
    if type(value) in _PLAIN or not (fields := _fields(value)):
        return {}
    parts = dict(itertools.islice(_leaves(fields, (id(value),)), _MOST_PARTS + 1))
    return parts if len(parts) <= _MOST_PARTS else {}


def _leaves(fields: Mapping[str, Any], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        is_leaf = type(value) in _PLAIN or id(value) in above or len(above) == _DEEPEST
        if is_leaf or not (inner := _fields(value)):
            yield name, value
        else:
            yield from ((f"{name}.{path}", leaf) for path, leaf in _leaves(inner, (*above, id(value))))


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        value = vars(value)
    elif isinstance(value, Placeholder):
        value = value.fields
    fields: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # The object's own methods may raise anything.
        names: Any = value if isinstance(value, Mapping) else _field_names(type(value))
        if len(names) <= _MOST_FIELDS and all(isinstance(name, str | int) for name in names):
            for name in names:
                with contextlib.suppress(Exception):  # OmegaConf raises for a value that is missing.
                    fields[str(name)] = value[name] if names is value else getattr(value, name)
    return fields


def _field_names(kind: type) -> list[str]:
    """Of a dataclass, a namedtuple, an attrs class or a pydantic model."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, tuple):
        return list(getattr(kind, "_fields", ()))
    return [field.name for field in getattr(kind, "__attrs_attrs__", ())] or list(
        getattr(kind, "__pydantic_fields__", None) or getattr(kind, "model_fields", ())
    )
