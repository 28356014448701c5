"""Pickling in-memory Optuna studies, which tasks may read but cannot add trials to.

A study without trials to read can only be meant for adding, so submitting it is an error. Any other study
travels as a read-only copy.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ...errors import SerializationError
from ...picklerunner.adapters import optuna
from ...picklerunner.pickling.cloudpickle_internals import Recipe
from ...picklerunner.system.user_modules import Step
from ...picklerunner.usercode import random_streams
from ..usercode.places import Place


class Studies:
    """The studies and trials that pickling has met."""

    def __init__(self) -> None:
        self._met: dict[int, object] = {}
        # The ids of their samplers' generators, which the node seeds by the trial's number.
        self.in_samplers: set[int] = set()

    def reduce(self, obj: Any) -> Recipe | None:
        if not is_in_use():
            return None
        if _is_a(obj, "study.Study") or _is_a(obj, "trial.Trial"):
            self._met[id(obj)] = obj
            for part in filter(
                random_streams.is_random_generator, optuna.held_by(getattr(obj, "study", obj).sampler)
            ):
                self.in_samplers.update(map(id, random_streams.with_parts(part)))
        elif _is_a(obj, "storages.InMemoryStorage"):
            return optuna.read_only_storage, (type(obj), SerializationError), obj.__getstate__()
        return None

    def check(self) -> None:
        check(self._met.values())


def is_in_use() -> bool:
    return "optuna" in sys.modules


def check(objects: Iterable[Any]) -> None:
    """Raise for an in-memory study or trial that tasks could only add to, as their trials would be lost."""
    for obj in objects:
        if _is_a(obj, "trial.Trial") and _is_in_memory(obj.study):
            what = "a Trial of an in-memory Optuna study"
        elif _is_a(obj, "study.Study") and _is_in_memory(obj) and not _has_trials_to_copy(obj):
            what = "an in-memory Optuna study"
        else:
            continue
        raise SerializationError(
            f"Cannot send {what} to tasks: each would get a copy, and all that it adds there would be lost. "
            "Nothing was queued. Give the study a storage that the nodes can reach, such as a JournalStorage "
            "on the shared folder; or suggest the values here, send those, and tell the study the results. "
            "A task that needs a study of its own can create it inside the function."
        )


def in_modules(modules: Collection[str]) -> Iterator[tuple[Place, list[object]]]:
    """Each module or class variable that holds in-memory studies, together with the studies that it holds."""
    for module in modules if is_in_use() else ():
        for name, value in list(vars(sys.modules[module]).items()):
            variables: dict[tuple[Step, ...], object] = {(name,): value}
            if issubclass(type(value), type) and value.__module__ == module:
                variables = {(name, attribute): part for attribute, part in vars(value).items()}
            for path, variable in variables.items():
                held = () if str(path[-1]).startswith("__") else optuna.held_by(variable)
                if found := [part for part in held if _is_a(part, "study.Study") and _is_in_memory(part)]:
                    yield Place(module, path), found


def address_of(obj: Any) -> str | None:
    """Where a storage keeps its studies. The rest of its state is a cache, which fills as trials are read."""
    if _is_a(obj, "storages._CachedStorage"):
        return str(obj._backend.url)
    if _is_a(obj, "storages.JournalStorage"):
        return getattr(obj._backend, "_file_path", None)
    return None


def _is_a(obj: object, name: str) -> bool:
    module, cls = name.split(".")
    return issubclass(type(obj), getattr(sys.modules.get(f"optuna.{module}"), cls, ()))


def _is_in_memory(study: Any) -> bool:
    """SQLite without a file is in memory too."""
    engine = getattr(getattr(study._storage, "_backend", study._storage), "engine", None)
    if engine is None:
        return _is_a(study._storage, "storages.InMemoryStorage")
    return engine.name == "sqlite" and engine.url.database in (None, "", ":memory:")


def _has_trials_to_copy(study: Any) -> bool:
    """An enqueued trial is still to be run, and the copy of an SQLite storage is empty."""
    return _is_a(study._storage, "storages.InMemoryStorage") and any(
        trial.state.name != "WAITING" for trial in study.get_trials(deepcopy=False)
    )
