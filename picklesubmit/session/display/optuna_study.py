"""A sweep as an in-memory Optuna study, with a trial for each row."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from datetime import datetime
from typing import Any

from ...errors import require
from ...options.pruning import Mode
from ...picklerunner.search.choice import labels_in, point_of
from ...picklerunner.search.space import label_of
from ...picklerunner.search.study import new_study
from ..report import timing
from ..state import State
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from . import best, labels
from .figures import spans_widely

# For each parameter, its value and its distribution.
_Parameters = dict[str, tuple[Any, Any]]


def to_optuna(tracker: SweepTracker, metric: str | None, mode: Mode | None) -> Any:
    optuna = require("optuna", "search", "to_optuna()")
    sweep = tracker.refresh_anew()
    metric = metric or (goal.metric if (goal := curves.goal_of(sweep)) else "result")
    mode = mode or curves.mode_of(sweep, metric) or "min"
    numbers: dict[int, float] = {}
    if any(verdict.state is State.DONE for verdict in sweep.verdicts()):  # Until then, no name is wrong.
        sweep, numbers = best.scores(tracker, sweep, metric, mode)
    tracker.require_trust()
    study, by_row = new_study(optuna, mode, name=sweep.manifest.name), curves.by_row(sweep)
    for index, parameters in enumerate(_parameters(optuna, sweep)):
        task, value = sweep.rows[index], numbers.get(index, math.nan)
        state = optuna.trial.TrialState[_state_of(sweep, task, value)]
        curve = by_row[index].points(metric.removeprefix("metric.")) if index in by_row else []
        trial = optuna.trial.create_trial(
            state=state,
            value=value if state.name in ("COMPLETE", "PRUNED") and not math.isnan(value) else None,
            params={name: chosen for name, (chosen, _) in parameters.items()},
            distributions={name: distribution for name, (_, distribution) in parameters.items()},
            intermediate_values=dict(curve),
        )
        submitted, started, ended, *_ = timing(sweep, task)
        if trial.datetime_start:
            trial.datetime_start = datetime.fromtimestamp(started or submitted)
        if trial.datetime_complete:
            trial.datetime_complete = datetime.fromtimestamp(ended or started or submitted)
        study.add_trial(trial)
    return study


def _state_of(sweep: SweepSnapshot, task: int, value: float) -> str:
    state = sweep.verdict(task).state
    if state is State.DONE:
        return "PRUNED" if sweep.is_pruned(task) else "FAIL" if math.isnan(value) else "COMPLETE"
    return {State.PENDING: "WAITING", State.RUNNING: "RUNNING"}.get(state, "FAIL")


def _parameters(optuna: Any, sweep: SweepSnapshot) -> list[_Parameters]:
    """A search has stored its distributions. The others are read off the values that the tasks got."""
    found: list[_Parameters] = [{} for _ in sweep.rows]
    searched, values = _chosen(optuna, sweep)
    listed = {index for index, task in enumerate(sweep.rows) if not sweep.owner(task).submission.search}
    for name, column in labels.columns(sweep).items() if listed else ():
        own = labels.told_apart(column, label_of)
        if name in values or len(set(own.values())) > 1:
            values[name] |= {index: own[index] for index in own.keys() & listed}
    for name, column in values.items():
        stored = searched[name]
        # Optuna's importances pass over a parameter whose distribution differs between trials.
        latest = next(reversed(stored.values()), None)
        fits = latest and all(_contains(latest, column[index]) for index in column.keys() - stored.keys())
        other = latest if fits else _distribution_of(optuna.distributions, [*dict.fromkeys(column.values())])
        for index, value in column.items():
            found[index][name] = value, stored.get(index, other) if fits else other
    return found


def _chosen(optuna: Any, sweep: SweepSnapshot) -> tuple[labels.Columns, labels.Columns]:
    """The distributions and the values of what the search's tasks chose. A label has no distribution."""
    distributions: labels.Columns = defaultdict(dict)
    values: labels.Columns = defaultdict(dict)
    from_json = functools.cache(optuna.distributions.json_to_distribution)
    for index, task in enumerate(sweep.rows):
        if choice := sweep.choice(task):
            for name, value in labels_in(choice).items():
                values[name][index] = value
                if name not in choice.facts["labels"]:
                    distributions[name][index] = from_json(point_of(choice).distributions[name])
    return distributions, values


def _contains(distribution: Any, value: Any) -> bool:
    if hasattr(distribution, "choices"):
        return value in distribution.choices
    if type(value) not in (int, float):
        return False
    steps = (value - distribution.low) / distribution.step if distribution.step else 0
    return distribution.low <= value <= distribution.high and math.isclose(steps, round(steps), abs_tol=1e-9)


def _distribution_of(distributions: Any, values: list[Any]) -> Any:
    kinds = set(map(type, values))
    if not kinds <= {int, float} or not all(map(math.isfinite, values)):
        return distributions.CategoricalDistribution(values)
    kind = distributions.IntDistribution if kinds == {int} else distributions.FloatDistribution
    return kind(min(values), max(values), log=spans_widely(values))
