"""Making Optuna work when each task has a copy of a study. Nothing here imports Optuna.

The copies of a stored study would all draw the same numbers, and the copy of an in-memory one would keep its
new trials to itself.
"""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..usercode.random_streams import is_random_generator

# The methods of Optuna's storage interface that write.
_WRITES = ("create_", "delete_", "set_")
_DEEPEST = 4

# The in-memory storages that came with a submission, each with the class of error to raise at a write.
_submitted_copies: weakref.WeakKeyDictionary[Any, type[Exception]] = weakref.WeakKeyDictionary()
_sampler_by_study: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def read_only_storage(cls: type, error_class: type[Exception]) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    storage: object = object.__new__(cls)
    _submitted_copies[storage] = error_class
    return storage


def adapt(optuna: Any) -> None:
    in_memory, suggest = optuna.storages.InMemoryStorage, optuna.Trial._suggest

    def suggest_from_own_stream(trial: Any, *args: Any, **kwargs: Any) -> Any:
        study = trial.study
        if _sampler_by_study.get(study) is not study.sampler:
            _sampler_by_study[study] = study.sampler
            # The first trial keeps the user's seed, so a study that one task has to itself is unchanged.
            if trial.number and not isinstance(trial.storage, in_memory):
                _reseed(study.sampler, trial.number)
        return suggest(trial, *args, **kwargs)

    optuna.Trial._suggest = suggest_from_own_stream
    for name, method in list(vars(in_memory).items()):
        if name.startswith(_WRITES):
            setattr(in_memory, name, _refusing_copies(method))


def _refusing_copies(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def write_unless_copy(storage: Any, *args: Any, **kwargs: Any) -> Any:
        if error_class := _submitted_copies.get(storage):
            raise error_class(
                "This task has only a copy of an in-memory Optuna study, so what it adds would be lost. "
                "Give the study a storage that the nodes can reach, such as a JournalStorage on the shared "
                "folder. For a study of the task's own, use copy.deepcopy(study) and return that."
            )
        return write(storage, *args, **kwargs)

    return write_unless_copy


def _reseed(sampler: Any, trial_number: int) -> None:
    """Reseeds by the trial's number, which is unique, so each task, attempt and rank gets a new stream.

    ``reseed_rng`` is what ``n_jobs`` calls, but it forgets the user's seed, and a sampler need not have it.
    """
    numpy = sys.modules["numpy"]
    seeds = [(rng, [int(rng.random() * 2**53), trial_number]) for rng in generators_of(sampler)]
    sampler.reseed_rng()
    for rng, entropy in seeds:
        seed_generator(rng, int(numpy.random.SeedSequence(entropy).generate_state(1)[0]))


def generators_of(sampler: Any) -> list[Any]:
    """A generator without a ``random`` method, such as torch's, is left to the sampler's ``reseed_rng``."""
    return [part for part in held_by(sampler) if is_random_generator(part) and hasattr(part, "random")]


def seed_generator(rng: Any, seed: int) -> None:
    if hasattr(rng, "bit_generator"):
        rng.bit_generator.state = type(rng.bit_generator)(seed).state
    else:
        rng.seed(seed)


def held_by(root: object) -> Iterator[object]:
    """The object, and what lies a few steps inside it in attributes and built-in containers."""
    level, seen = [root], {id(root)}
    for _ in range(_DEEPEST):
        yield from level
        inside = {id(part): part for value in level for part in _parts(value) if id(part) not in seen}
        seen.update(inside)
        level = list(inside.values())
    yield from level


def _parts(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, list | tuple | set):
        return list(value)
    if issubclass(kind, type | types.ModuleType | types.FunctionType) or not kind.__dictoffset__:
        return []
    return list(getattr(value, "__dict__", {}).values())
