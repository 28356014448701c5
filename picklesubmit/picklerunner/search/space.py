"""What a search may choose from. It travels to the nodes as each task's one argument.

Stored pickles name the classes here: they must stay importable from here. Nothing here needs Optuna, so a
client without it can still tell what a task chose.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

# Optuna compares choices and we store them as JSON, so it is given only values of these types.
Label = bool | int | float | str | None

MOST_CHOICES = 1000

_LONGEST_LABEL = 80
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

    def pick(self, trial: Any, name: str) -> int:
        return self.labels.index(trial.suggest_categorical(name, self.labels))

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
    # Tasks learn only from tasks with the same key, since one sweep may have held several searches.
    key: str


class Item(NamedTuple):
    """One of the ``n`` items of a search."""

    definition: Definition
    number: int

    def _identity(self) -> tuple[object, ...]:
        """By this a resume matches it, so a search goes on with another sampler or seed."""
        return self.definition.space, self.definition.metric, self.definition.mode, self.number


class LabellingTrial:
    """The trial that a space function gets: an Optuna trial whose choices may be any objects."""

    def __init__(self, trial: Any, task: int) -> None:
        self._trial = trial
        # Optuna's own number counts the trials that this process has seen, so two tasks could share it.
        self.number = task

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trial, name)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        if len(choices) > MOST_CHOICES:
            raise ValueError(f"{name} has over {MOST_CHOICES:,} choices. Use fewer, or use suggest_int.")
        axis = Choices.of(choices)
        return axis.value_of(axis.pick(self._trial, name))


def picks_from(space: dict[str, Any], trial: Any) -> dict[str, float]:
    """For each axis, the number that the trial chooses, or the place of its choice."""
    return {name: axis.pick(trial, name) for name, axis in space.items() if isinstance(axis, Axis)}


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
    """A plain value is its own label. Any other gets a text that is the same in every process."""
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if type(value) in (bool, int, float, str, type(None)) and value == value:
        return value  # type: ignore[no-any-return]
    name = getattr(value, "__name__", None)
    return (name if isinstance(name, str) else _ADDRESS.sub("", repr(value)))[:_LONGEST_LABEL]
