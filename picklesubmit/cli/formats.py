"""A sweep's table as the text of a CSV or JSON file."""

from __future__ import annotations

import csv
import io
import json
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from .json_values import for_json

Columns = Mapping[str, list[Any]]


def to_csv(columns: Columns) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(_converted(_rows(columns), _cell))
    return text.getvalue()


def to_json(columns: Columns) -> str:
    names, *rows = _rows(columns)
    return (
        json.dumps([dict(zip(names, row, strict=True)) for row in _converted(rows, for_json)], indent=2)
        + "\n"
    )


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


def _converted(rows: list[list[Any]], convert: Callable[[Any], Any]) -> list[list[Any]]:
    """Every row may have the same large argument, which is converted once."""
    distinct = {id(value): value for row in rows for value in row}
    cells = {key: convert(value) for key, value in distinct.items()}
    return [[cells[id(value)] for value in row] for row in rows]


def _cell(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, numbers.Real):
        return str(for_json(value) if isinstance(value, int) else value)
    plain = for_json(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    # A spreadsheet would run such a cell as a formula.
    dangerous = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if dangerous and not isinstance(plain, int | float) else text
