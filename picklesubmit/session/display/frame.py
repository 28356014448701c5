"""A sweep's table, and its tasks' reports, as pandas DataFrames."""

from __future__ import annotations

from itertools import chain
from typing import Any

from ...errors import require
from ...picklerunner.format.reports import STEP, TIME
from ..tracking import curves
from ..tracking.sweep_tracker import SweepTracker
from .table import free_name, table


def to_frame(tracker: SweepTracker) -> Any:
    pandas = require("pandas", "pandas", "to_frame()")

    def series(values: list[Any]) -> Any:
        kinds = set(map(type, values))
        if kinds == {int, type(None)}:
            # pandas would make floats of these, and round the large ones.
            return pandas.Series(
                values, dtype="Int64" if all(abs(v or 0) < 2**63 for v in values) else object
            )
        is_plain = all(map(pandas.api.types.is_scalar, values))
        return pandas.Series(values, dtype=None if is_plain else object)

    return pandas.DataFrame({name: series(values) for name, values in table(tracker).items()}).rename_axis(
        "task"
    )


def history(tracker: SweepTracker) -> Any:
    pandas = require("pandas", "pandas", "history()")
    numpy = require("numpy", "pandas", "history()")
    by_row = {index: own.by_step() for index, own in curves.by_row(tracker.refresh_anew()).items()}
    counts = [len(own[STEP]) for own in by_row.values()]

    def column(name: str, kind: str) -> Any:
        parts = (own.get(name) or [None] * len(own[STEP]) for own in by_row.values())
        return numpy.concatenate([numpy.array(part, kind) for part in ((), *parts)])

    columns = {
        "task": numpy.repeat(numpy.array(list(by_row), "int64"), counts),
        "step": column(STEP, "int64"),
        "time": pandas.to_datetime(column(TIME, "int64"), unit="ms", utc=True),
    }
    taken = set(columns)
    names = (name for name in dict.fromkeys(chain.from_iterable(by_row.values())) if name not in (STEP, TIME))
    return pandas.DataFrame(
        columns | {free_name(name, "metric", taken): column(name, "float64") for name in names}
    )
