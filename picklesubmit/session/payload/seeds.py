"""What the tasks' random streams are derived from.

picklerunner/usercode/random_streams.py makes those streams.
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

# NumPy's generators cannot be referred to weakly, so only the latest are remembered.
_MOST_REMEMBERED = 10_000

_sweeps = itertools.count()
# By id, each generator and how often it has been submitted.
_submitted: dict[int, tuple[object, int]] = {}
# By id, each generator among arguments, and the sweep in which a task has got it.
_of_one_task: dict[int, tuple[object, Path]] = {}


class Seeds:
    """Those of one call that submits, or of all the calls of one executor."""

    def __init__(self, *, draws: bool = True) -> None:
        """Drawing moves the script's generators on, so that its next sweep gets other numbers."""
        rows = random_streams.GLOBAL_GENERATORS.items() if draws else ()
        self.of_modules = {name: row.draw(module) for name, row in rows if (module := library(name))}
        self._earlier_sweeps = next(_sweeps) if draws else 0
        # All the items, also those that a resume keeps; and whether the sweep has, or may get, further tasks.
        self._calls: Mapping[int, Call] = {}
        self._is_part_of_more = True
        # The ids of the generators that several calls have. It is worked out once a call is seen to have one.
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
        """Notes that it is being submitted, and returns how often it has been before."""
        if id(generator) not in self._counts:
            before = _submitted.get(id(generator), (None, 0))[1]
            self._counts[id(generator)] = random_streams.Shared(generator, before)
            _remember(_submitted, (generator, before + 1))
        return self._counts[id(generator)].submitted

    def carry_over(self, loaded: Iterable[random_streams.Shared]) -> None:
        """A retry's arguments are copies, which no longer show that they had a generator in common."""
        shared = {id(entry.generator): entry for entry in loaded}
        self._counts |= shared
        self._common = {*(self._common or ()), *shared}

    def reduce_common(self, obj: Any) -> Recipe | None:
        """For a generator that several tasks have, the recipe that lets the node find it."""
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
    """All of them, and the ids of those that are in more than one call."""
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
    # A pickler does not look again into an object that it has met, so what those hold is not known yet.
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
    """A plan has drawn none, since it leaves the script as it was."""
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
