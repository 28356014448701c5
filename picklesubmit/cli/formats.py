"""A sweep's table as the text of a CSV or JSON file."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

Columns = Mapping[str, list[Any]]

_DEEPEST = 100
_LEFT_OUT = "..."
# Python refuses to write an integer of more than 4,300 digits in decimal.
_MOST_BITS = 14_000


def to_csv(columns: Columns) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in _rows(columns))
    return text.getvalue()


def to_json(columns: Columns) -> str:
    names, *rows = _rows(columns)
    return json.dumps([dict(zip(names, map(for_json, row), strict=True)) for row in rows], indent=2) + "\n"


FORMATS = {"csv": to_csv, "json": to_json}


def _rows(columns: Columns) -> list[list[Any]]:
    """The first row has the headings, and the first column has each task's index."""
    name = "task"
    while name in columns:
        name += "_"
    return [
        [name, *columns],
        *([index, *row] for index, row in enumerate(zip(*columns.values(), strict=True))),
    ]


def _cell(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, numbers.Real):
        return _text(_scalar(value))
    plain = for_json(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    # A spreadsheet would run such a cell as a formula.
    dangerous = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if dangerous and not isinstance(plain, int | float) else text


def for_json(value: Any) -> Any:
    """The value in the types that strict JSON can hold. Anything else becomes its text."""
    return _Converter().convert(value, depth=0)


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

    def convert(self, value: Any, depth: int) -> Any:
        if type(value) in (str, int, float, bool, type(None)):
            return _scalar(value)
        if id(value) in self._open or depth > _DEEPEST:
            # What lies too deep is never looked at, so it may refer to anything.
            self._earliest = min(self._earliest, self._open.get(id(value), (0, None))[0])
            return _LEFT_OUT
        place, outer = len(self._open), self._earliest
        self._open[id(value)], self._earliest = (place, value), place
        try:
            converted = self._convert_parts(value, depth + 1)
        except Exception:  # The object's own methods may raise anything.
            converted = _text(value)
        while self._earliest == place and len(self._open) > place:
            self._open.popitem()
        self._earliest = min(outer, self._earliest)
        return converted

    def _convert_parts(self, value: Any, depth: int) -> Any:
        if hasattr(value, "columns") and hasattr(value, "to_dict"):  # A DataFrame's text leaves rows out.
            value = value.to_dict("index" if value.index.is_unique else "records")
        if hasattr(value, "tolist") and not isinstance(value, type):
            value = value.tolist()
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {_text(key): self.convert(part, depth) for key, part in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [self.convert(part, depth) for part in value]
        return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else _text(value)
    if isinstance(value, int):
        return value if value.bit_length() <= _MOST_BITS else hex(value)
    return value if isinstance(value, str | None) else _text(value)


def _text(value: Any) -> str:
    try:
        return str(value)
    except Exception as error:
        return f"<{type(value).__name__}: str() raised {type(error).__name__}>"
