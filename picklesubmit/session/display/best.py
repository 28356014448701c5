"""Finding the task with the best value of a metric, or of a field of the results."""

from __future__ import annotations

from ...errors import OptionError
from ...options.pruning import Mode
from ...picklerunner.metrics import as_number
from ..tracking import curves
from ..tracking.sweep_tracker import SweepTracker
from . import table
from .standings import no_such_name


def best(tracker: SweepTracker, name: str, mode: Mode | None) -> tuple[int, int]:
    """Returns the task's index and id. It takes the names of ``to_frame``, with or without their prefix."""
    sweep = tracker.refresh_anew()
    if (mode := curves.mode_of(sweep, name) if mode is None else mode) is None:
        raise OptionError(f"Say which {name!r} is best: add mode='min' for the lowest, or mode='max'.")
    by_name: dict[str, dict[int, float]] = {}
    for index, own in curves.by_row(sweep).items():
        for metric, value in own.latest().values.items():
            by_name.setdefault(metric, {})[index] = value
    values = by_name.get(name) or by_name.get(name.removeprefix("metric."))
    if values is None:
        tracker.require_trust()
        fields = {
            field: {
                index: number
                for index, value in enumerate(column)
                if (number := as_number(value)) is not None
            }
            for field, column in table.leaves_of(table.results_of(tracker, sweep)[1]).items()
        }
        values = fields.get(name) or fields.get(name.removeprefix("result."))
        by_name |= {field: numbers for field, numbers in fields.items() if numbers}
    if not values:
        raise no_such_name(
            sweep.manifest.name, f"reported or returned a number named {name!r}", list(by_name)
        )
    if not (order := curves.ranked(values, mode)):
        raise OptionError(f"No task is best, as {name!r} is NaN for all that have it. See sweep.history().")
    return order[0], sweep.rows[order[0]]
