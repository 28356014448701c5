"""Saving and restoring the random state that decides in which order a fit's loaders give their data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...usercode.random_streams import is_random_generator

# As in loader.batch_sampler.sampler.generator, or loader.dataset.dataset.rng.
_HOLDERS = ("batch_sampler", "sampler", "dataset")
_DEEPEST = 3
_COUNTERS = ("epoch", "_epoch")


class States(NamedTuple):
    # The states of the global generators of random, NumPy and torch.
    of_libraries: dict[str, Any]
    # By the path from the loader: the state of a generator, or the number of the epoch.
    of_loaders: dict[str, Any]


def get(package: Any, loaders: list[Any]) -> States:
    found = {path: _state_of(getattr(holder, name)) for path, holder, name in _places(loaders)}
    return States(package.utilities.seed._collect_rng_states(include_cuda=False), found)


def put(package: Any, loaders: list[Any], states: States) -> None:
    package.utilities.seed._set_rng_states(states.of_libraries)
    for path, holder, name in _places(loaders):
        if (state := states.of_loaders.get(path)) is None:
            continue
        if isinstance(value := getattr(holder, name), int):
            setattr(holder, name, state)
        elif hasattr(value, "bit_generator"):
            value.bit_generator.state = state
        else:
            (value.setstate if hasattr(value, "setstate") else value.set_state)(state)


def _state_of(value: Any) -> Any:
    if isinstance(value, int):
        return value
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    return value.getstate() if hasattr(value, "getstate") else value.get_state()


def _places(loaders: list[Any]) -> Iterator[tuple[str, Any, str]]:
    level = [(str(number), loader) for number, loader in enumerate(loaders)]
    for _ in range(_DEEPEST + 1):
        holders, level = level, []
        for path, holder in holders:
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                has_state = is_random_generator(value) and not hasattr(value, "generate_state")
                if has_state or (name in _COUNTERS and isinstance(value, int)):
                    yield f"{path}.{name}", holder, name
                elif name in _HOLDERS:
                    level.append((f"{path}.{name}", value))
