"""A sweep as a pandas DataFrame."""

from __future__ import annotations

from typing import Any

from .. import report
from ..tracking.sweep_tracker import SweepTracker
from .extras import require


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

    return pandas.DataFrame(
        {name: series(values) for name, values in report.table(tracker).items()}
    ).rename_axis("task")
