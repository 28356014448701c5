"""What the tasks of a search tell one another: the point that each has chosen, and how it went there."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

# So many tasks must return without the metric before a search gives up on it.
_TRIALS_WITHOUT_METRIC = 5
# The limit while one of the first tasks still runs. That task may yet give the metric, and those that
# returned at once may only have had bad settings.
_TRIALS_BESIDE_A_SLOW_ONE = 50


class Outcome(IntEnum):
    """The numbers are stored. Of one attempt's entries, that with the highest counts."""

    RUNNING = 0
    COMPLETE = 1
    PRUNED = 2
    # The task returned, but gave no number under the metric's name.
    NO_METRIC = 3
    FAILED = 4


class Point(NamedTuple):
    """What a sampler has chosen, in Optuna's terms."""

    params: dict[str, Any]
    # For each parameter, Optuna's JSON text.
    distributions: dict[str, str]
    # Samplers such as CMA-ES keep their state here.
    system_attrs: dict[str, Any]


class Trial(NamedTuple):
    """One start of a task. A task that is killed cannot say so, and its trial stays ``RUNNING``."""

    task: int
    submission: int
    attempt: int
    began: float
    point: Point
    outcome: int = Outcome.RUNNING
    value: float | None = None
    # The step at which a pruned task last reported the metric.
    step: int | None = None

    @classmethod
    def from_fields(cls, fields: list[Any]) -> Trial:
        task, submission, attempt, began, point, *ending = fields
        return cls(task, submission, attempt, began, Point(*point), *ending)

    @property
    def precedence(self) -> tuple[float, ...]:
        return self.submission, self.attempt, self.outcome


def metric_is_missing(trials: Iterable[Trial], submission: int) -> bool:
    """Whether no task gives the metric, so that all further choices would be random.

    Only this submission's tasks count against the search, so that a retry gets a new chance.
    """
    trials = sorted(trials, key=lambda trial: trial.began)
    if any(trial.value is not None for trial in trials):
        return False
    outcomes = [trial.outcome for trial in trials if trial.submission == submission]
    has_slow_one = Outcome.RUNNING in outcomes[:_TRIALS_WITHOUT_METRIC]
    limit = _TRIALS_BESIDE_A_SLOW_ONE if has_slow_one else _TRIALS_WITHOUT_METRIC
    return outcomes.count(Outcome.NO_METRIC) >= limit
