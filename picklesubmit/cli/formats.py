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


def to_csv(columns: Columns) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in _rows(columns))
    return text.getvalue()


def to_json(columns: Columns) -> str:
    names, *rows = _rows(columns)
    return json.dumps([_plain(dict(zip(names, row, strict=True))) for row in rows], indent=2) + "\n"


FORMATS = {"csv": to_csv, "json": to_json}


def _rows(columns: Columns) -> list[list[Any]]:
    """The heading first. The first column is the task's index."""
    name = "task"
    while name in columns:
        name += "_"
    return [
        [name, *columns],
        *([index, *row] for index, row in enumerate(zip(*columns.values(), strict=True))),
    ]


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, numbers.Real):
        return value
    plain = _plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    # A spreadsheet would run such a cell as a formula.
    dangerous = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if dangerous and not isinstance(plain, int | float) else text


def _plain(value: Any) -> Any:
    """What strict JSON can hold. Anything else becomes its text."""
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # A DataFrame's text leaves rows out.
        value = value.to_dict("index" if value.index.is_unique else "records")
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(part) for part in value]
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return value if isinstance(value, str | int | float | None) and is_finite else str(value)
