"""From the values of a dict space to axes that need neither SciPy nor Optuna."""

from __future__ import annotations

import itertools
import math
import reprlib
from collections.abc import Mapping, Set
from typing import Any

from ...errors import OptionError
from ...picklerunner.search.space import MOST_CHOICES, Axis, Choices, Interval, label_of
from .. import frames, items
from ..compare.fingerprint import Fingerprints

# A distribution from one of these would otherwise pass for a fixed value, and reach the function as it is.
_HAVE_DISTRIBUTIONS = (
    *("scipy.stats._distn", "scipy.stats._continuous", "scipy.stats._discrete", "scipy.stats._multivariate"),
    *("scipy.stats._new_distributions", "scipy.stats._distribution_infrastructure"),
    *("optuna.distributions", "ray.tune.search.sample", "hyperopt.pyll", "skopt.space"),
)
_DEEPEST = 2
_EXPECTED = "Use a list, a range, or scipy's uniform, loguniform or randint; or make the space a function."
_BOUNDS = {
    "uniform": "Expected uniform(low, width), with a width above 0.",
    "randint": "Expected randint(low, high), with low < high.",
    **dict.fromkeys(("loguniform", "reciprocal"), "Expected loguniform(low, high), with 0 < low < high."),
}


def converted(space: Mapping[Any, Any]) -> dict[str, Any]:
    axes = {}
    for name, value in space.items():
        if not isinstance(name, str):
            raise OptionError(f"The space's key {name!r} is not valid. Expected the name of a parameter.")
        try:
            axes[name] = _axis(value)
        except _Unfit as problem:
            raise OptionError(f"The space's {name!r} {problem}") from None
    if not any(isinstance(axis, Axis) for axis in axes.values()):
        raise OptionError(f"The space {reprlib.repr(space)} has nothing to choose from. {_EXPECTED}")
    return axes


class _Unfit(Exception):
    """Its text is the rest of a sentence that begins with the key."""


def _axis(value: Any) -> Any:
    """Anything that is not an axis is returned as it is, and is a fixed value."""
    if type(value) is range and value:
        return Interval(min(value[0], value[-1]), max(value[0], value[-1]), step=abs(value.step))
    if _is_distribution(value):
        return _from_optuna(value) if type(value).__module__.startswith("optuna") else _from_scipy(value)
    if frames.is_frame(value):
        raise _Unfit("is a data frame. To give every task the whole frame, put it in a list of one.")
    axis = _choices(value) if items.is_collection(value) else value
    if _holds_distribution(axis.values if isinstance(axis, Choices) else value):
        raise _Unfit(
            "has a distribution inside it. Give that a key of its own, or make the space a function."
        )
    return axis


def _choices(values: Any) -> Choices:
    listed = list(itertools.islice(values, MOST_CHOICES + 1))
    if not listed:
        raise _Unfit("is empty, so there is nothing to choose. Give it a value, or leave the key out.")
    if len(listed) > MOST_CHOICES:
        raise _Unfit(
            f"has more than {MOST_CHOICES:,} choices. For numbers, use a range or a distribution. "
            "To give every task the whole object, put it in a list of one."
        )
    if isinstance(values, Set):  # Its order may differ in the next process, where a resume compares it.
        listed.sort(key=lambda value: (str(label_of(value)), Fingerprints().of(value)))
    return Choices.of(listed)


def _is_distribution(value: object) -> bool:
    return any(base.__module__.startswith(_HAVE_DISTRIBUTIONS) for base in type(value).__mro__)


def _holds_distribution(value: object, depth: int = _DEEPEST) -> bool:
    """Only plain containers are searched: a model may well have a distribution among its attributes."""
    if not (depth and isinstance(value, dict | list | tuple)):
        return _is_distribution(value)
    parts = itertools.islice(value.values() if isinstance(value, dict) else value, MOST_CHOICES)
    return any(_holds_distribution(part, depth - 1) for part in parts)


def _from_scipy(frozen: Any) -> Interval:
    kind = getattr(getattr(frozen, "dist", None), "name", None)
    if kind not in ("uniform", "loguniform", "reciprocal", "randint"):
        what = f"scipy's {kind}" if kind else f"a {type(frozen).__name__}"
        raise _Unfit(f"is {what}, which Optuna cannot sample. {_EXPECTED}")
    low, high = frozen.support()
    # scipy checks no argument until it is used, and then gives NaN.
    if getattr(low, "ndim", 0) or not (math.isfinite(low) and math.isfinite(high)):
        raise _Unfit(f"is {kind}{frozen.args or frozen.kwds}, whose bounds are not valid. {_BOUNDS[kind]}")
    if kind == "randint":
        return Interval(int(low), int(high))
    if kind != "uniform" and not (
        low > 0 and math.isclose(frozen.median(), math.sqrt(low) * math.sqrt(high))
    ):
        raise _Unfit("is a loguniform that loc= has shifted, which Optuna cannot sample. Leave out loc=.")
    return Interval(float(low), float(high), log=kind != "uniform")


def _from_optuna(distribution: Any) -> Axis:
    if hasattr(distribution, "choices"):
        return _choices(distribution.choices)
    return Interval(distribution.low, distribution.high, distribution.log, distribution.step)
