"""Trying a search's space and sampler on the client, to refuse what cannot work before it is queued."""

from __future__ import annotations

import pickle
import random
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...errors import OptionError, require
from ...picklerunner.search.space import Chooser, Definition
from ...picklerunner.search.study import new_study
from .. import items
from ..compare.fingerprint import Fingerprints

# A space function is tried this often, so that the check is likely to meet each of its branches.
_TRIES_OF_A_FUNCTION = 20
# Optuna's samplers draw at random for ten trials, and only then import what their models need.
_TRIES_OF_A_SAMPLER = 12


class _Try(NamedTuple):
    keywords: Mapping[str, Any]
    # For each parameter, what Optuna lets no later trial change: its kind, its scale and its choices.
    shapes: dict[str, tuple[object, ...]]


def checked(fn: Callable[..., Any], definition: Definition) -> Definition:
    """Returns the definition with its key. Edited bounds keep the key, so earlier trials still teach."""
    optuna, space = require("optuna", "search", "search()"), definition.space
    tries = [_Try(space, {})] if isinstance(space, dict) else _try_function(optuna, space)
    for keywords, _ in tries:
        if misfit := items.misfit_of_keywords(fn, keywords):
            raise OptionError(f"The search's space does not fit {misfit}. Its keys are passed as keywords.")
    if definition.sampler:
        _try_sampler(optuna, pickle.loads(definition.sampler), definition)
    shapes = {name: shape for _, own in tries for name, shape in own.items()}
    key = Fingerprints().of((space, shapes, definition.metric, definition.mode))
    return definition._replace(key=key.hex()[:12])


def _try_function(optuna: Any, space: Callable[[Any], Any]) -> list[_Try]:
    study, tries = new_study(optuna, "min", optuna.samplers.RandomSampler(seed=0)), []
    for number in range(_TRIES_OF_A_FUNCTION):
        chooser = Chooser(trial := study.ask(), number)
        try:
            keywords = space(chooser)
        except Exception as error:
            raise OptionError(
                f"The space function {items.name_of(space)} raised {error!r} when it was tried with "
                f"{trial.params | chooser.labels}. It must take an Optuna trial and return the keywords. "
                "Nothing was queued."
            ) from error
        if not isinstance(keywords, Mapping):
            raise OptionError(
                f"The space function {items.name_of(space)} returned {reprlib.repr(keywords)}. "
                "Expected a dict of keywords."
            )
        shapes = {
            name: (type(distribution).__name__, getattr(distribution, "log", None), chooser.offered.get(name))
            for name, distribution in trial.distributions.items()
        }
        tries.append(_Try(keywords, dict(shapes)))
    return tries


def _try_sampler(optuna: Any, sampler: Any, definition: Definition) -> None:
    study, space, values = new_study(optuna, definition.mode, sampler), definition.space, random.Random(0)
    try:
        for number in range(_TRIES_OF_A_SAMPLER):
            chooser = Chooser(trial := study.ask(), number)
            if isinstance(space, dict):
                chooser.picks_from(space)
            else:
                space(chooser)
            study.tell(trial, values.random())
    except Exception as error:
        raise OptionError(
            f"The {type(sampler).__name__} raised {error!r} when it was tried on this space. Install what it "
            "needs, here and on the nodes, or pass another sampler. Nothing was queued."
        ) from error
