"""Drawing the seeds for the tasks, and finding the random generators that several tasks share.

On the node, picklerunner/usercode/random_streams.py derives each task's own stream from these.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ...picklerunner.pickling import pickles
from ...picklerunner.pickling.cloudpickle_internals import Recipe
from ...picklerunner.pickling.module_objects import StandIn
from ...picklerunner.system.user_modules import library
from ...picklerunner.usercode import random_streams
from ..items import Call, arguments_of

# NumPy's generators allow no weak references, so the two tables below keep only the latest entries.
_MOST_REMEMBERED = 10_000

_sweeps = itertools.count()
# By id, each generator and how often it has been submitted.
_submitted: dict[int, tuple[object, int]] = {}
# By id, each generator that was found among arguments, and the latest sweep in which a task got it.
_of_one_task: dict[int, tuple[object, Path]] = {}


class Seeds:
    """The seeds of one call that submits, or of all the calls of one executor."""

    def __init__(self, *, draws: bool = True) -> None:
        """Drawing advances the script's global generators, so that its next sweep gets other numbers."""
        rows = random_streams.GLOBAL_GENERATORS.items() if draws else ()
        self.of_modules = {name: row.draw(module) for name, row in rows if (module := library(name))}
        self._earlier_sweeps = next(_sweeps) if draws else 0
        # All the items, also those that a resume keeps; and whether the sweep has, or may get, further tasks.
        self._calls: Mapping[int, Call] = {}
        self._is_part_of_more = True
        # The ids of the generators that several calls share. None until a generator turns up in a call.
        self._common: set[int] | None = None
        self._counts: dict[int, random_streams.Shared] = {}

    def begin(self, calls: Mapping[int, Call], *, is_part_of_more: bool) -> None:
        self._calls, self._is_part_of_more, self._common = calls, is_part_of_more, None

    @property
    def earlier_sweeps(self) -> int | None:
        return None if self._is_alone and not self._earlier_sweeps else self._earlier_sweeps

    @property
    def _is_alone(self) -> bool:
        return len(self._calls) == 1 and not self._is_part_of_more

    def count(self, generator: object) -> int:
        """Note that the generator is being submitted, and return how often it was submitted before."""
        if id(generator) not in self._counts:
            before = _submitted.get(id(generator), (None, 0))[1]
            self._counts[id(generator)] = random_streams.Shared(generator, before)
            _remember(_submitted, (generator, before + 1))
        return self._counts[id(generator)].submitted

    def carry_over(self, loaded: Iterable[random_streams.Shared]) -> None:
        """Mark these generators as shared. A retry loads copies of the arguments, which hide the sharing."""
        shared = {id(entry.generator): entry for entry in loaded}
        self._counts |= shared
        self._common = {*(self._common or ()), *shared}

    def reduce_common(self, obj: Any) -> Recipe | None:
        """Pickle a generator that several tasks share so that the node finds it, and seeds it for each."""
        if not random_streams.is_random_generator(obj):
            return None
        submitted = self.count(obj)
        if self._is_alone and not submitted:
            return None
        return random_streams.shared, (StandIn(obj.__reduce_ex__(5)), submitted)

    def is_in_several_calls(self, generator: object, sweep: Path) -> bool:
        if self._common is None:
            generators, self._common = _generators_in(self._calls)
            for other in generators:
                if self._is_part_of_more and _of_one_task.get(id(other)) == (other, sweep):
                    self._common.add(id(other))
                _remember(_of_one_task, (other, sweep))
        return id(generator) in self._common


def _generators_in(calls: Mapping[int, Call]) -> tuple[list[object], set[int]]:
    """Every generator in the calls, and the ids of those that are in more than one call."""
    first_call: dict[int, tuple[int, object]] = {}
    met_again: dict[int, object] = {}
    number = 0

    def note(obj: object) -> None:
        if not pickles.are_scalars([obj]) and first_call.setdefault(id(obj), (number, obj))[0] != number:
            met_again[id(obj)] = obj

    pickler = pickles.ReferringPickler(note)
    for arguments in arguments_of(calls):
        pickler.dump(arguments)
        number += 1
    # A pickler looks into each object only once, so a second pass finds what the repeated objects hold.
    common: dict[int, object] = {}
    pickles.ReferringPickler(lambda obj: common.update({id(obj): obj})).dump_chunks(list(met_again.values()))
    generators = [obj for _, obj in first_call.values() if random_streams.is_random_generator(obj)]
    return generators, {id(generator) for generator in generators} & common.keys()


def _remember(table: dict[int, Any], entry: tuple[object, object]) -> None:
    table.pop(id(entry[0]), None)
    table[id(entry[0])] = entry
    if len(table) > _MOST_REMEMBERED:
        table.pop(next(iter(table)), None)


_current: ContextVar[Seeds | None] = ContextVar("seeds", default=None)


def current() -> Seeds:
    """The seeds in use. ``plan`` has none and draws none, as it must not advance the script's generators."""
    return _current.get() or Seeds(draws=False)


@contextlib.contextmanager
def in_use(seeds: Seeds) -> Iterator[None]:
    token = _current.set(seeds)
    try:
        yield
    finally:
        _current.reset(token)


def for_calls(calls: Mapping[int, Call], *, is_whole_sweep: bool) -> contextlib.AbstractContextManager[None]:
    """What is submitted in this block gets new seeds, unless an executor has drawn some already."""
    of_executor = _current.get()
    seeds = of_executor or Seeds()
    seeds.begin(calls, is_part_of_more=bool(of_executor) or not is_whole_sweep)
    return in_use(seeds)
