"""The ``prune`` option. ``picklerunner/metrics/asha.py`` carries it out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from ..errors import OptionError
from .values import Expected, as_integer

Mode = Literal["min", "max"]


@dataclasses.dataclass(frozen=True)
class ASHA:
    """Stops the worse tasks early, by asynchronous successive halving. Pass it as ``prune=``.

    At the steps ``first_step * factor**k``, a task goes on only if it is among the best ``1/factor`` of
    those that have reached that step. For any other, ``context.pruned`` turns true. No task waits.

    Attributes:
        metric: A name that tasks give to ``context.report``.
        mode: ``"min"`` if lower is better, or ``"max"``. NaN is worst.
        first_step: The first step at which tasks are compared.
        factor: One task in so many goes on.
    """

    metric: str
    mode: Mode = "min"
    first_step: int = 1
    factor: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or self.metric in ("", "step"):
            raise OptionError(
                f"metric={self.metric!r} is not valid. Expected a reported metric's name, such as 'loss'."
            )
        check_mode(self.mode)
        for name, least in (("first_step", 1), ("factor", 2)):
            number = as_integer(value := getattr(self, name))
            if number is None or number < least:
                raise OptionError(f"{name}={value!r} is not valid. Expected a whole number from {least} up.")
            object.__setattr__(self, name, number)


def check_mode(mode: object) -> None:
    if mode not in ("min", "max"):
        raise OptionError(f"mode={mode!r} is not valid. Expected 'min' if lower is better, or 'max'.")


def rule(value: object) -> dict[str, Any]:
    """The option's check. A profile gives the same fields as a table."""
    names = {field.name for field in dataclasses.fields(ASHA)}
    if isinstance(value, Mapping) and "metric" in value and value.keys() <= names:
        value = ASHA(**value)
    if not isinstance(value, ASHA):
        raise Expected("ps.ASHA('loss', mode='min') or the like, or a mapping of its fields")
    return dataclasses.asdict(value)
