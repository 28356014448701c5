"""Any value in the types that strict JSON can hold: whole, or as a description that says it is left out."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import enum
import json
import math
import re
import types
from collections import UserString
from collections.abc import Collection, Iterator, Mapping, MappingView, Sequence, Set
from pathlib import PurePath
from typing import Any

import picklesubmit as ps

from .._support import rows_of_frame

# Python's csv module reads no cell of over 131,072 characters.
_MOST_CHARACTERS = 100_000
# What a value takes at least, with the comma and space after it.
_SHORTEST_VALUE = 3
_DEEPEST = 100
_START_OF_STRING = 10
_LEFT_OUT = "..."
# Python refuses to write an integer of more than 4,300 digits in decimal.
_MOST_BITS = 14_000
_ELLIPSIS = re.compile(r"\.\.\.|[\u2026\u22ee\u22ef]")
_COLLECTIONS: tuple[type[Any], ...] = (Sequence, Set, MappingView, array.array)
# Their text is all that there is to say, though some are sequences or lead to much else.
_WRITTEN_AS_TEXT = (
    *(type, types.FunctionType, types.ModuleType, enum.Enum, PurePath),
    *(range, bytes, bytearray, UserString, ps.Sweep, ps.Task),
)


class _TooLarge(BaseException):
    """It is no ``Exception``, so that it passes wherever an object's own errors are caught."""


def for_json(value: Any) -> Any:
    try:
        return _Converter().convert(value, depth=0)
    except _TooLarge:
        return _description(value)


class _Converter:
    """Converts one cell, and leaves out what would never end.

    An object is "open" while it is being converted, and is left out if it is met again in that time. One that
    refers to an earlier open object stays open as long as that one does. Otherwise, objects that all refer to
    each other would be written once for every path between them.
    """

    def __init__(self) -> None:
        # By id: the object's place in this dict, and the object itself, so that its id is not reused.
        self._open: dict[int, tuple[int, object]] = {}
        # The first place that the object being converted refers to.
        self._earliest = 0
        self._characters = self._too_deep = 0

    def convert(self, value: Any, depth: int) -> Any:
        if isinstance(value, str | int | float | None):
            return self._counted(_scalar(value))
        if id(value) in self._open or depth > _DEEPEST:
            self._too_deep += depth > _DEEPEST
            # What lies too deep is never looked at, so it may refer to anything.
            self._earliest = min(self._earliest, self._open.get(id(value), (0, None))[0])
            return self._counted(_LEFT_OUT)
        place, outer = len(self._open), self._earliest
        self._open[id(value)], self._earliest = (place, value), place
        try:
            converted = self._convert_parts(value, depth + 1)
        except Exception:  # The object's own methods may raise anything.
            converted = self._convert_object(value, depth + 1)
        while self._earliest == place and len(self._open) > place:
            self._open.popitem()
        self._earliest = min(outer, self._earliest)
        return converted

    def _counted(self, plain: Any) -> Any:
        """Takes a scalar, or a container whose parts have been counted."""
        if isinstance(plain, str) and len(plain) > _MOST_CHARACTERS:
            plain = _description(plain)
        self._characters += 2 + (
            2 if isinstance(plain, list | dict) else len(json.dumps(plain, ensure_ascii=False))
        )
        if self._characters > _MOST_CHARACTERS:
            raise _TooLarge
        return plain

    def _convert_parts(self, value: Any, depth: int) -> Any:
        if isinstance(value, _WRITTEN_AS_TEXT):
            return self._counted(_text(value))
        if (shape := _shape(value)) and math.prod(filter(None, shape)) * _SHORTEST_VALUE > _MOST_CHARACTERS:
            return self._counted(_description(value))
        plain = _unpacked(value)
        if isinstance(plain, Mapping):
            pairs = [(self._key(key, depth), self.convert(part, depth)) for key, part in plain.items()]
            # Two keys, such as 1 and "1", may have one text.
            return self._counted(dict(pairs) if len(dict(pairs)) == len(pairs) else list(map(list, pairs)))
        if isinstance(plain, _COLLECTIONS) and not isinstance(plain, (str, *_WRITTEN_AS_TEXT)):
            return self._counted([self.convert(part, depth) for part in plain])
        return (
            self._convert_object(value, depth) if type(plain) is type(value) else self.convert(plain, depth)
        )

    def _key(self, key: Any, depth: int) -> str:
        converted = self.convert(key, depth)
        if isinstance(converted, str):
            return converted
        return text if not _ELLIPSIS.search(text := _text(key)) else json.dumps(converted)

    def _convert_object(self, value: Any, depth: int) -> Any:
        """Its text, unless that leaves something out. Its attributes go first, as the text may not end."""
        attributes, too_deep = _attributes(value), self._too_deep
        parts = {name: self.convert(part, depth) for name, part in attributes.items()}
        if self._too_deep > too_deep:  # Nothing is known of the size of its text.
            public = {name: part for name, part in parts.items() if not name.startswith("_")}
            return self._counted({"__class__": type(value).__name__, **public})
        text = _text(value)
        if not _ELLIPSIS.search(text):
            # What an object hides without saying so may be a password, so only its public data counts.
            parts = {name: part for name, part in parts.items() if not name.startswith("_")}
            data = [part for name, part in parts.items() if _is_due_in(text, attributes[name])]
            if all(str(leaf) in text for leaf in _leaves(data)):
                return self._counted(text)
        if not parts:
            return self._counted(f"<{type(value).__name__}, as its own str() abbreviates it: {text}>")
        return self._counted({"__class__": type(value).__name__, **parts})


def _unpacked(value: Any) -> Any:
    """What a frame, an array or a dataclass holds, as built-in values. Anything else stays as it is."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "iloc"):  # The labels of pandas are data too.
        if hasattr(value, "columns"):
            if value.index.is_unique and value.columns.is_unique:
                return value.to_dict("index")
            data = list(value.itertuples(index=False, name=None))
            return {"index": value.index, "columns": value.columns, "data": data}
        if (labels := value.index.tolist()) != list(range(len(value))):
            pairs = list(zip(labels, value.tolist(), strict=True))
            return dict(pairs) if value.index.is_unique else pairs
    if (rows := rows_of_frame(value, _MOST_CHARACTERS)) is not None:
        return rows
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m") and hasattr(value, "tobytes"):
        return value.astype(str).tolist()  # NumPy would give times in nanoseconds as bare integers.
    for method in ("to_dense", "toarray"):
        value = getattr(value, method)() if hasattr(value, method) else value
    for method in ("tolist", "to_list", "to_pylist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value.__array__().tolist() if hasattr(value, "__array__") else value


def _attributes(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for kind in type(value).__mro__[:-1]:
        for name, slot in vars(kind).items():
            if not name.startswith("__") and (isinstance(slot, types.MemberDescriptorType) or name == "args"):
                with contextlib.suppress(Exception):
                    found[name] = getattr(value, name)
    with contextlib.suppress(Exception):
        found |= {str(name): part for name, part in vars(value).items()}
    return found


def _is_due_in(text: str, attribute: Any) -> bool:
    """Whether the text is cut short unless it has all of that: a collection, or a string that it begins."""
    if isinstance(attribute, str):
        return len(attribute) > _START_OF_STRING and attribute[:_START_OF_STRING] in text
    return not isinstance(attribute, _WRITTEN_AS_TEXT) and bool(_shape(attribute))


def _leaves(plain: Any) -> Iterator[Any]:
    if isinstance(plain, list | dict):
        for part in plain.values() if isinstance(plain, dict) else plain:
            yield from _leaves(part)
    else:
        yield plain


def _shape(value: Any) -> tuple[int, ...]:
    """It is empty if the value has no size."""
    with contextlib.suppress(Exception):
        return tuple(map(int, value.shape))
    with contextlib.suppress(Exception):
        return (len(value),) if isinstance(value, Collection) else ()
    return ()


def _description(value: Any) -> str:
    shape = _shape(value)
    size = f" of shape {shape}" if len(shape) > 1 else f" of length {shape[0]}" if shape else ""
    return f"<{type(value).__name__}{size}: left out, as it takes over {_MOST_CHARACTERS:,} characters>"


def _scalar(value: str | float | None) -> str | float | None:
    if isinstance(value, float):
        return value if math.isfinite(value) else _text(value)
    return hex(value) if isinstance(value, int) and value.bit_length() > _MOST_BITS else value


def _text(value: Any) -> str:
    try:
        return str(value)
    except Exception as error:
        return f"<{type(value).__name__}: str() raised {type(error).__name__}>"
