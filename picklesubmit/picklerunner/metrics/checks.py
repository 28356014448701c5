"""Checking the step and the metrics that are passed to ``context.report``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..format.reports import TIME

_LARGEST_INTEGER = 2**63 - 1


def checked_step(step: object) -> int | None:
    if step is None:
        return None
    if isinstance(step, Mapping):
        raise TypeError("report() takes its metrics as keywords. Unpack the dict, as in report(**metrics).")
    number = as_number(step)
    if number is None or number % 1 or not 0 <= number <= _LARGEST_INTEGER:
        raise TypeError(
            f"report() cannot take {_described(step)} as its step. Expected a whole number from 0 up, "
            "and the metrics as keywords, as in report(step=3, loss=0.5)."
        )
    return int(number)


def checked_values(values: Mapping[str, object]) -> dict[str, float]:
    numbers = {}
    for name, value in values.items():
        if (number := as_number(value)) is None:
            raise TypeError(
                f"report() takes only numbers, but {name!r} is {_described(value)}. "
                "Reduce it to one number, or keep it in context.workdir or in the task's result."
            )
        numbers[name] = number
    if TIME in numbers:
        raise TypeError(f"report() keeps the name {TIME!r} for itself. Give the metric another.")
    return numbers


def as_number(value: Any) -> float | None:
    """NumPy, torch and JAX all give a Python value by ``item()``, and refuse if there are several."""
    if type(value) is float:
        return value
    try:
        plain = value.item() if hasattr(value, "item") else value
        if isinstance(plain, int) and abs(plain) <= _LARGEST_INTEGER:
            return int(plain)
        return float(plain) if hasattr(type(plain), "__float__") else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def _described(value: object) -> str:
    if shape := getattr(value, "shape", None):
        return f"a {type(value).__name__} of shape {shape}"
    if isinstance(value, int):
        return repr(value) if value.bit_length() < 1000 else "an integer too large for a float"
    if isinstance(value, str | float | None):
        return repr(value)[:60]
    return f"this {type(value).__name__}"
