"""A sweep as an in-memory Optuna study, with a trial for each row."""

from __future__ import annotations

import math
from datetime import datetime
from typing import Any

from ...errors import require
from ...options.pruning import Mode
from ...picklerunner.search.choice import point_of
from ...picklerunner.search.space import label_of
from ...picklerunner.search.study import new_study
from ..report import timing
from ..state import State
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from . import best, table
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
        trial = optuna.trial.create_trial(
            state=state,
            value=value if state.name in ("COMPLETE", "PRUNED") and not math.isnan(value) else None,
            params={name: value for name, (value, _) in parameters.items()},
            distributions={name: distribution for name, (_, distribution) in parameters.items()},
            intermediate_values=dict(by_row[index].points(metric.removeprefix("metric.")))
            if index in by_row
            else {},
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
    """A search has stored its distributions. For other tasks they are read off the arguments that vary."""
    found: list[_Parameters] = [{} for _ in sweep.rows]
    listed = []
    for index, task in enumerate(sweep.rows):
        if not sweep.owner(task).submission.search:
            listed.append(index)
        elif choice := sweep.choice(task):
            params, distributions, _ = point_of(choice)
            for name, value in params.items():
                found[index][name] = value, optuna.distributions.json_to_distribution(distributions[name])
    for name, values in table.given(table.arguments_of(sweep) if listed else []).items():
        labels = {index: label_of(value) for index, value in values.items()}
        if len(set(labels.values())) > 1:
            distribution = _distribution_of(optuna.distributions, list(dict.fromkeys(labels.values())))
            for index in labels.keys() & listed:
                found[index][name] = labels[index], distribution
    return found


def _distribution_of(distributions: Any, labels: list[Any]) -> Any:
    kinds = set(map(type, labels))
    if not kinds <= {int, float} or not all(map(math.isfinite, labels)):
        return distributions.CategoricalDistribution(labels)
    kind = distributions.IntDistribution if kinds == {int} else distributions.FloatDistribution
    return kind(min(labels), max(labels), log=spans_widely(labels))
