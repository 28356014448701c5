"""The one number by which a search judges a task that has returned."""

from __future__ import annotations

from typing import NamedTuple

from . import fields
from .reporter import Reporter


class Objective(NamedTuple):
    # None if the task gave no number under the metric's name.
    value: float | None
    was_pruned: bool
    # The step at which the task last reported the metric, if it did.
    step: int | None
    # The names of all the numbers that the task gave, for an error to offer.
    names: list[str]


def of(metric: str, result: object, reporter: Reporter) -> Objective:
    """As for ``sweep.best``, the name may have a prefix, and a returned number goes before a reported one."""
    latest, returned = reporter.latest(), fields.numbers_in(result)
    reported = {name: value for name, (_, value) in latest.items()}
    prefixed = {f"metric.{name}": value for name, value in reported.items()}
    prefixed |= {f"result.{name}": value for name, value in returned.items()}
    step, _ = latest.get(metric.removeprefix("metric."), (None, None))
    value = (prefixed | reported | returned).get(metric)
    return Objective(value, reporter.was_pruned, step, list(reported | returned))


def without_prefix(metric: str) -> str:
    return metric.removeprefix("metric.").removeprefix("result.")
