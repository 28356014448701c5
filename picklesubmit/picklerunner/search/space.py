"""What a search may choose from. It travels to the nodes as each task's one argument.

Stored pickles name the classes here: they must stay importable from here. Nothing here needs Optuna, so a
client without it can still tell what a task chose.
"""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

# A plain value, or the text that stands for any other value in a table or a plot.
Label = bool | int | float | str | None

MOST_CHOICES = 1000

_LONGEST_LABEL = 80
_PLAIN = (bool, int, float, str, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Interval(NamedTuple):
    """The numbers from ``low`` to ``high``, both included. They are whole if ``low`` is an ``int``."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    def pick(self, trial: Any, name: str) -> float:
        if isinstance(self.low, int):
            return int(trial.suggest_int(name, self.low, self.high, step=self.step or 1, log=self.log))
        return float(trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log))

    def value_of(self, pick: float) -> Any:
        return pick


class Choices(NamedTuple):
    values: list[Any]
    labels: list[Label]

    @classmethod
    def of(cls, values: Sequence[Any]) -> Choices:
        return cls(list(values), labels_of(values))

    def is_plain(self) -> bool:
        """Whether each value is its own label."""
        return all(
            _is_plain(_unwrapped(value)) and _unwrapped(value) == label
            for value, label in zip(self.values, self.labels, strict=True)
        )

    def pick(self, trial: Any, name: str) -> int:
        """Optuna chooses among plain values, or else among places: a text may differ in the next process."""
        offered = self.labels if self.is_plain() else list(range(len(self.values)))
        return offered.index(trial.suggest_categorical(name, offered))

    def value_of(self, pick: float) -> Any:
        return self.values[int(pick)]

    def _identity(self) -> tuple[object, ...]:
        """A resume compares only the values, since a library's upgrade may change their labels."""
        return (self.values,)


Axis = Interval | Choices
# In a dict, any value that is not an axis is fixed. A function takes an Optuna trial.
Space = dict[str, Any] | Callable[[Any], Mapping[str, Any]]


class Definition(NamedTuple):
    """All that the tasks of one search have in common."""

    space: Space
    metric: str
    mode: str
    # The sampler's pickle, or None for the default. It stays a pickle, since loading it needs Optuna.
    sampler: bytes | None
    seed: int
    # One sweep may have held several searches, so tasks learn only from tasks with the same key.
    # It is set at submission.
    key: str = ""


class Item(NamedTuple):
    """One of the ``n`` items of a search."""

    definition: Definition
    number: int

    def _identity(self) -> tuple[object, ...]:
        """What a resume compares. The sampler and the seed are left out, so they may change."""
        return self.definition.space, self.definition.metric, self.definition.mode, self.number


class Chooser:
    """Stands between a space and an Optuna trial, so that a choice may be any object.

    A space function gets it as its trial.
    """

    def __init__(self, trial: Any, task: int) -> None:
        self._trial = trial
        # Optuna's own number counts the trials that this process has seen, so two tasks could share it.
        self.number = task
        # By parameter, the choices that were offered.
        self.offered: dict[str, Choices] = {}
        # For each parameter of which Optuna knows only a place, the label of the choice in that place.
        self.labels: dict[str, Label] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        if len(choices) > MOST_CHOICES:
            raise ValueError(f"{name} has over {MOST_CHOICES:,} choices. Use fewer, or use suggest_int.")
        axis = Choices.of(choices)
        return axis.value_of(self._pick(name, axis))

    def picks_from(self, space: dict[str, Any]) -> dict[str, float]:
        """For each axis, the number that the trial chooses, or the place of its choice."""
        return {name: self._pick(name, axis) for name, axis in space.items() if isinstance(axis, Axis)}

    def _pick(self, name: str, axis: Axis) -> float:
        pick = axis.pick(self._trial, name)
        if isinstance(axis, Choices):
            self.offered[name] = axis
            if not axis.is_plain():
                self.labels[name] = axis.labels[int(pick)]
        return pick


def keywords_of(space: dict[str, Any], picks: Mapping[str, float]) -> dict[str, Any]:
    return {
        name: value.value_of(picks[name]) if isinstance(value, Axis) else value
        for name, value in space.items()
    }


def labels_of(values: Sequence[Any]) -> list[Label]:
    """Labels that all differ. Equal values, such as ``1`` and ``True``, get text with their place in it."""
    labels = list(map(label_of, values))
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label} #{place}" for place, label in enumerate(labels)]


def label_of(value: Any) -> Label:
    """A plain value is its own label. Any other gets a short text without addresses."""
    if _is_plain(value := _unwrapped(value)):
        return value  # type: ignore[no-any-return]
    if isinstance(name := getattr(value, "__name__", None), str):
        return name[:_LONGEST_LABEL]
    text = reprlib.Repr()  # It sorts a set, and stays quick for a large container.
    text.maxother = text.maxstring = 10 * _LONGEST_LABEL
    return _ADDRESS.sub("", text.repr(value))[:_LONGEST_LABEL]


def _unwrapped(value: Any) -> Any:
    is_numpy_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return value.item() if is_numpy_scalar else value


def _is_plain(value: Any) -> bool:
    """Whether Optuna can compare it, and JSON can store it. NaN equals nothing."""
    return type(value) in _PLAIN and value == value
