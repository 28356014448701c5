"""``ps.search``: an ``args_list`` whose tasks choose their own keywords."""

from __future__ import annotations

import pickle
import random
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...errors import OptionError, SerializationError, require
from ...options.pruning import Mode, check_mode
from ...options.values import as_integer
from ...picklerunner.adapters.optuna import generators_of, held_by
from ...picklerunner.pickling import pickles
from ...picklerunner.search.space import Definition, Item, Space
from .. import items
from . import axes, trying

# A sampler looks at every earlier trial, so the cost of a whole search grows with the square of this.
MOST_TRIALS = 10_000
# These number their points by a count in the study, so tasks that start together would get the same point.
_COUNTING_SAMPLERS = {
    "GridSampler": "ps.grid",
    "BruteForceSampler": "ps.grid",
    "QMCSampler": "a list of points from scipy.stats.qmc",
}


def search(
    space: Mapping[str, Any] | Callable[[Any], Mapping[str, Any]],
    n: int,
    metric: str = "result",
    mode: Mode = "min",
    sampler: Any = None,
    seed: int | None = None,
) -> Search:
    """An ``args_list`` of ``n`` tasks. Each chooses its keywords when it starts, from the results so far.

    Args:
        space: A dict of lists, ranges, scipy's ``uniform``, ``loguniform`` and ``randint``, and fixed values.
            Or a function that takes an Optuna trial and returns the keywords.
        n: How many tasks to run. To go on later, submit with ``resume=True`` and a larger ``n``.
        metric: A reported metric or a field of the result, as for ``sweep.best``.
        mode: ``"min"`` if lower is better, or ``"max"``.
        sampler: An Optuna sampler. The default is TPE, which is told of the tasks that are running.
        seed: With it, a search that runs one task at a time makes the same choices again.

    Raises:
        OptionError: An argument is not valid. For a space, the message names the key.
    """
    optuna = require("optuna", "search", "search()")
    count = as_integer(n)
    if count is None or not 1 <= count <= MOST_TRIALS:
        raise OptionError(
            f"n={reprlib.repr(n)} is not valid. Expected a whole number from 1 to {MOST_TRIALS:,}."
        )
    if not isinstance(metric, str) or metric in ("", "step"):
        raise OptionError(f"metric={reprlib.repr(metric)} is not valid. Expected one name, such as 'loss'.")
    check_mode(mode)
    if seed is not None and as_integer(seed) is None:
        raise OptionError(f"seed={reprlib.repr(seed)} is not valid. Expected a whole number, or None.")
    checked = _checked_space(space)
    pickled = None if sampler is None else _pickled_sampler(optuna, sampler)
    seed = _seed_of(pickled) if seed is None else int(seed)
    return Search(Definition(checked, metric, mode, pickled, seed), count)


class Search(items.Deferred):
    """What ``search`` returns. Pass it to ``submit_array`` or ``extend`` as the whole ``args_list``."""

    def __init__(self, definition: Definition, n: int) -> None:
        self._definition, self._n = definition, n

    def __len__(self) -> int:
        return self._n

    def __iter__(self) -> Iterator[Any]:
        raise OptionError(
            "A search has no items before its tasks have started. "
            "Pass it to submit_array as the whole args_list."
        )

    def __repr__(self) -> str:
        aim = "lowest" if self._definition.mode == "min" else "highest"
        return f"<Search of {self._n:,} tasks for the {aim} {self._definition.metric!r}>"

    def checked_calls(self, fn: Callable[..., Any]) -> items.Calls:
        definition = trying.checked(fn, self._definition)
        goal = {"metric": definition.metric, "mode": definition.mode, "n": self._n}
        return items.Calls([Item(definition, number) for number in range(self._n)], search=goal)


def _checked_space(space: Any) -> Space:
    if isinstance(space, Mapping):
        return axes.converted(space)
    if not callable(space):
        raise OptionError(
            f"space={reprlib.repr(space)} is not valid. Expected one dict, such as {{'width': [64, 128]}}; "
            "or, for a space with conditions, a function that takes an Optuna trial and returns the keywords."
        )
    return space  # type: ignore[no-any-return]


def _pickled_sampler(optuna: Any, sampler: object) -> bytes:
    if not isinstance(sampler, optuna.samplers.BaseSampler):
        raise OptionError(
            f"sampler={reprlib.repr(sampler)} is not valid. "
            "Expected an Optuna sampler, such as optuna.samplers.TPESampler()."
        )
    for name, instead in _COUNTING_SAMPLERS.items():
        if any(isinstance(part, getattr(optuna.samplers, name)) for part in held_by(sampler)):
            raise OptionError(
                f"A {name} would give the same point to tasks that start together. It learns nothing from "
                f"results, so pass {instead} as the args_list instead of a search."
            )
    try:
        return b"".join(pickles.dump(sampler))
    except Exception as error:
        raise SerializationError(
            f"The sampler cannot be pickled, so it cannot reach the tasks: {error}"
        ) from error


def _seed_of(pickled_sampler: bytes | None) -> int:
    """A sampler's own seed decides, if it has one. The number is drawn from a copy."""
    generators = generators_of(pickle.loads(pickled_sampler)) if pickled_sampler else []
    return int((generators or [random.SystemRandom()])[0].random() * 2**53)
