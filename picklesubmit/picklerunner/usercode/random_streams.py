"""Seeding the random generators that tasks have in common, so that each task gets numbers of its own."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..system.user_modules import library, namespace_of, user_modules

# By package, the classes of generators.
_CLASSES = {
    "random": {"Random"},
    "numpy": {"Generator", "RandomState", "BitGenerator", "SeedSequence"},
    "torch": {"Generator"},
}
# Some generators take only 32 bits of a seed. Multiples of this spread the tasks evenly over those bits.
_STRIDE = 0x9E3779B1
# The search of modules for generators is cut off here, since every task pays for it.
_MOST_OBJECTS_SEARCHED = 10_000
_MOST_PARTS_SEARCHED = 1000


class GlobalGenerator(NamedTuple):
    """Each function is given the module first."""

    draw: Callable[[Any], int]
    seed: Callable[[Any, int], object]
    get_state: Callable[[Any], object]
    set_state: Callable[[Any, Any], object]


GLOBAL_GENERATORS = {
    "random": GlobalGenerator(
        draw=lambda random: random.getrandbits(64),
        seed=lambda random, seed: random.seed(seed),
        get_state=lambda random: random.getstate(),
        set_state=lambda random, state: random.setstate(state),
    ),
    "numpy.random": GlobalGenerator(
        draw=lambda random: int.from_bytes(random.bytes(8), "little"),
        seed=lambda random, seed: random.seed(divmod(seed, 1 << 32)),
        get_state=lambda random: random.get_state(legacy=False),
        set_state=lambda random, state: random.set_state(state),
    ),
    "torch": GlobalGenerator(
        draw=lambda torch: int(torch.empty((), dtype=torch.int64, device="cpu").random_()),
        seed=lambda torch, seed: torch.manual_seed(seed),
        get_state=lambda torch: torch.get_rng_state(),
        set_state=lambda torch, state: torch.set_rng_state(state),
    ),
}


class Shared(NamedTuple):
    """A generator that several tasks refer to."""

    generator: Any
    # How often the generator had been submitted before.
    submitted: int


def shared(generator: object, submitted: int) -> object:
    """Stored pickles name this function: it must stay importable from here. A ``Loader`` notes its calls."""
    return generator


class Streams:
    """Seeds one process's generators by task, attempt and rank, whatever the process ran before."""

    def __init__(self, seeds: Mapping[str, int], earlier_sweeps: int | None) -> None:
        """The arguments are the fields of the same names in ``script_state.restore.Facts``."""
        self._seeds, self._earlier_sweeps = seeds, earlier_sweeps
        # By id, the generators that outlast a task, each with the number that its streams are derived from.
        self._lasting: dict[int, tuple[object, int]] = {}
        self._searched: set[str] = set()
        self._has_new_modules = True
        # The running task's id, attempt and rank.
        self._task: tuple[int, int, int] | None = None

    def keep(self, generators: Iterable[Shared]) -> None:
        """Note generators that stay in modules, and so must be seeded for every task."""
        for generator, submitted in generators:
            if id(generator) not in self._lasting:
                self._lasting[id(generator)] = generator, _origin(generator, submitted)
                if self._task:
                    _reseed(generator, self._seed(self._lasting[id(generator)][1]))

    def pause(self) -> None:
        """Call it before a task is loaded."""
        self._task = None

    def begin(self, task: int, attempt: int, rank: int, loaded: Iterable[Shared]) -> None:
        """``loaded`` are the generators in the task's function and arguments."""
        if self._has_new_modules:
            self._search_modules()
        origins = [(generator, _origin(generator, submitted)) for generator, submitted in loaded]
        self._task = task, attempt, rank
        for generator, origin in (*origins, *self._lasting.values()):
            _reseed(generator, self._seed(origin))
        self._set_globals({})

    @contextlib.contextmanager
    def during_import(self, name: str) -> Iterator[None]:
        """Undoes what an import draws or seeds, since only the first task of a process runs that import."""
        imported = [home for home in GLOBAL_GENERATORS if self._task and home != name and library(home)]
        states = {home: GLOBAL_GENERATORS[home].get_state(sys.modules[home]) for home in imported}
        try:
            yield
        finally:
            self._has_new_modules = True
            if self._task:
                # The task may have gone on drawing during another thread's import.
                is_main = threading.current_thread() is threading.main_thread()
                self._set_globals(states if is_main else dict.fromkeys(states))
            if self._task and name in user_modules():  # A library may be imported by an unfinished module.
                self._search_modules()

    def _set_globals(self, states: Mapping[str, object]) -> None:
        """Restores each generator that is in ``states``, unless its state is ``None``. Seeds the others."""
        for number, (name, generator) in enumerate(GLOBAL_GENERATORS.items()):
            if name in states:
                if states[name] is not None:
                    generator.set_state(sys.modules[name], states[name])
            elif self._seeds and (module := library(name)):
                generator.seed(module, self._seed(self._seeds.get(name, self._seeds["random"]) + number))

    def _search_modules(self) -> None:
        new = sorted(user_modules().keys() - self._searched)
        self._searched.update(new)
        self._has_new_modules = False
        if self._earlier_sweeps is not None:
            self.keep(Shared(generator, self._earlier_sweeps) for generator in in_modules(new))

    def _seed(self, origin: int) -> int:
        assert self._task
        task, attempt, rank = self._task
        return (hash((origin, attempt, rank)) + task * _STRIDE) % (1 << 64)


def is_random_generator(obj: object) -> bool:
    cls: Any = type(obj)
    return _is_generator_class(cls)


@functools.lru_cache(256)
def _is_generator_class(cls: type) -> bool:
    names = [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]
    return ("random", "SystemRandom") not in names and any(
        name in _CLASSES.get(home, ()) for home, name in names
    )


def is_global(generator: object) -> bool:
    """Whether it is the object behind the functions of ``random``, NumPy or torch."""
    locations = ("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")
    return any(generator is namespace_of(sys.modules.get(module)).get(name) for module, name in locations)


def with_parts(generator: object) -> Iterator[object]:
    """NumPy's generators hold a bit generator, which holds a sequence of seeds."""
    while generator is not None:
        yield generator
        generator = getattr(generator, "_bit_generator", None) or getattr(generator, "_seed_seq", None)


def in_modules(names: Iterable[str]) -> Iterator[object]:
    """The generators that these modules hold, the nearest first."""
    namespaces = (namespace_of(sys.modules[name]) for name in names)
    left = collections.deque(
        v for space in namespaces for k, v in list(space.items()) if not k.startswith("__")
    )
    seen: set[int] = set()
    while left and len(seen) < _MOST_OBJECTS_SEARCHED:
        if id(value := left.popleft()) not in seen:
            seen.add(id(value))
            if is_random_generator(value):
                yield from [] if is_global(value) else [value]
            else:
                left += itertools.islice(_parts(value), _MOST_PARTS_SEARCHED)


def _parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind in (list, tuple):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return dict.values(value)
    if kind is types.FunctionType:
        return value.__defaults__, value.__kwdefaults__, value.__closure__
    if kind in (types.CellType, functools.partial):
        return gc.get_referents(value)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__]
    if issubclass(kind, type):
        return vars(value).values() if value.__module__ in user_modules() else ()
    # adapters/optuna.py seeds a study's generators.
    if issubclass(kind, types.ModuleType) or kind.__module__ == "optuna.study.study":
        return ()
    # The referents are the value's class and its attributes, or before Python 3.11 a dict of the attributes.
    return gc.get_referents(value) if kind.__dictoffset__ or hasattr(kind, "__slots__") else ()


def _origin(generator: Any, submitted: int) -> int:
    generator = getattr(generator, "bit_generator", generator)
    read = getattr(generator, "getstate", None) or getattr(generator, "get_state", None)
    state = read() if read else generator.state
    return hash((zlib.crc32(pickle.dumps(state.tolist() if hasattr(state, "tolist") else state)), submitted))


def _reseed(whole: object, seed: int) -> None:
    generator: Any
    for generator in with_parts(whole):
        if hasattr(generator, "n_children_spawned"):
            # A SeedSequence must still give the same seeds. Only the sequences that it spawns differ by task.
            generator.__init__(**generator.state | {"n_children_spawned": seed % (1 << 31)})
        elif hasattr(generator, "random_raw"):
            generator.state = type(generator)(seed).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(seed)
        elif hasattr(generator, "get_state"):  # A RandomState may have cached a Gaussian number.
            generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})
        elif hasattr(generator, "getstate"):
            generator.seed(seed)
