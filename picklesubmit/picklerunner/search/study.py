"""An in-memory Optuna study that follows the sweep's trials. Optuna's sampler makes every choice."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..adapters.optuna import generators_of, seed_generator
from .space import Definition
from .trials import Outcome, Point, Trial

T = TypeVar("T")

DIRECTIONS = {"min": "minimize", "max": "maximize"}


def new_study(optuna: Any, mode: str, sampler: Any = None, name: str = "search") -> Any:
    with _quietly(optuna):
        return optuna.create_study(direction=DIRECTIONS[mode], sampler=sampler, study_name=name)


@contextlib.contextmanager
def _quietly(optuna: Any) -> Iterator[None]:
    """Optuna announces each new study, and older releases call the constant liar experimental."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def replay(optuna: Any, point: Point, suggest: Callable[[Any], T]) -> T | None:
    """What ``suggest`` returns for a point that was chosen earlier. None if it now asks for other things."""
    trial = optuna.trial.FixedTrial(point.params)
    # An error that has another cause comes again when the task chooses anew.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Optuna warns of a number that is out of today's bounds.
        suggested = suggest(trial)
        if _distributions_of(optuna, trial) == point.distributions:
            return suggested
    return None


def _distributions_of(optuna: Any, trial: Any) -> dict[str, str]:
    to_json = optuna.distributions.distribution_to_json
    return {name: to_json(distribution) for name, distribution in trial.distributions.items()}


class Study:
    """Trials go straight into the study's storage, since ``add_trial`` and ``tell`` copy each one deeply."""

    def __init__(self, definition: Definition) -> None:
        self._optuna: Any = importlib.import_module("optuna")
        with _quietly(self._optuna):
            self._sampler = (
                pickle.loads(definition.sampler)
                if definition.sampler
                else self._optuna.samplers.TPESampler(constant_liar=True)
            )
        self._sampler.reseed_rng()  # An unseeded sampler has no generators before this.
        self._generators = generators_of(self._sampler)
        self._seed = definition.seed
        self._study = new_study(self._optuna, definition.mode, self._sampler)
        self._storage = self._study._storage
        self._distribution = functools.cache(self._optuna.distributions.json_to_distribution)
        # By task, Optuna's id of the trial, as long as that has not ended.
        self._running: dict[int, int] = {}

    def choose(self, task: int, suggest: Callable[[Any], T]) -> tuple[Point, T]:
        """``suggest`` gets an Optuna trial, and what it returns is handed on."""
        # Tasks that start together know the same trials. Only their seeds make them choose differently.
        seeds = random.Random(f"{self._seed} {task}")
        for generator in self._generators:
            seed_generator(generator, seeds.getrandbits(32))
        trial = self._study.ask()
        suggested = suggest(trial)
        self._running[task] = trial._trial_id
        stored = self._storage.get_trial(trial._trial_id)
        return Point(stored.params, _distributions_of(self._optuna, stored), stored.system_attrs), suggested

    def learn(self, trial: Trial) -> None:
        """Adds the trial, or ends it. The caller must make a new study if a task's trial is replaced."""
        if trial.task not in self._running:
            self._running[trial.task] = self._add(trial.point)
        if trial.outcome != Outcome.RUNNING:
            self._end(self._running.pop(trial.task), trial)

    def _add(self, point: Point) -> int:
        trial_id: int = self._storage.create_new_trial(self._study._study_id)
        for name, value in point.params.items():
            distribution = self._distribution(point.distributions[name])
            self._storage.set_trial_param(trial_id, name, distribution.to_internal_repr(value), distribution)
        for key, value in point.system_attrs.items():
            self._storage.set_trial_system_attr(trial_id, key, value)
        return trial_id

    def _end(self, trial_id: int, trial: Trial) -> None:
        states, values = self._optuna.trial.TrialState, None
        if trial.outcome == Outcome.PRUNED:
            state = states.PRUNED
            if trial.step is not None:
                self._storage.set_trial_intermediate_value(trial_id, trial.step, trial.value)
        elif trial.outcome == Outcome.COMPLETE and trial.value is not None and not math.isnan(trial.value):
            state, values = states.COMPLETE, [float(trial.value)]
        else:
            state = states.FAIL
        self._sampler.after_trial(self._study, self._storage.get_trial(trial_id), state, values)
        self._storage.set_trial_state_values(trial_id, state, values)
