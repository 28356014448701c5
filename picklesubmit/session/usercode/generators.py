"""Warning of a random generator of which several tasks would each get the same copy."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import re
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ...errors import warn
from ...picklerunner import owned, parts
from ...picklerunner.cloudpickle_internals import travels_by_value
from ...picklerunner.modules import user_modules
from ...picklerunner.owned import is_random_generator
from . import sources, studies, task_code

_MOST_STEPS = 20_000
_RESEEDS = {"seed", "manual_seed", "setstate", "set_state"}
_SCALARS = {int, float, complex, bool, str, bytes, type(None)}
# The full names of the calls that seed a library's global generator, and of those that draw from it.
_GLOBAL_GENERATORS = {
    "random": (r"random\.(seed|setstate)", r"random\.(?!seed|[gs]etstate)[a-z_]+"),
    "numpy.random": (
        r"numpy\.random\.(seed|set_state)",
        r"numpy\.random\.(?!seed|[gs]et_|default_rng)[a-z_]+",
    ),
    "torch": (
        r"torch\.(random\.)?(manual_seed|seed|set_rng_state)",
        r"torch\.(rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson|nn\.init\..*"
        r"|nn\.(Linear|Conv|Embedding|LSTM|GRU|RNN|Transformer|Dropout|functional\.dropout)\w*)",
    ),
}
# Several libraries have a function that seeds all of them.
_SEEDS_ALL = r".*\.(seed_everything|set_seed|set_random_seed)"


def warn_of_copies(generators: Collection[int], roots: Mapping[str, object], modules: Sequence[str]) -> None:
    """``generators`` has the ids of those that are pickled for several tasks, somewhere under ``roots``."""
    found = itertools.chain(_paths(generators, roots) if generators else (), _made_on_import(modules, roots))
    if name := next(found, None):
        warn(
            f"Each task starts from the same state of the random generator {name}, so the tasks draw the "
            "same numbers. Make it inside the function from a seed that is an argument, or give each task "
            "a generator of its own."
        )


def _paths(generators: Collection[int], roots: Mapping[str, object]) -> Iterator[str]:
    """The nearest comes first. One that lies too far in is known by its class."""
    left = deque((path, value, True) for path, value in roots.items())
    seen: dict[tuple[int, bool], object] = {}
    reseeded: set[int] = set()
    is_cut_short = False
    while left and len(seen) < _MOST_STEPS:
        path, value, counts = left.popleft()
        if (id(value), counts) in seen or id(value) in reseeded:
            continue
        seen[id(value), counts] = value
        # A source of seeds gives the same ones each time, which is its purpose, unless it is told to spawn.
        if counts and id(value) in generators and _is_drawn_from(value):
            yield path
            return
        if isinstance(value, types.FunctionType):
            reseeded.update(id(value.__globals__.get(name)) for name in _reseeded_by(value.__code__))
        # A fitted model keeps the generator that it was trained with, and does not draw from it to predict.
        counts = counts and (not hasattr(type(value), "predict") or travels_by_value(type(value)))
        # A study's sampler gets a stream of its own on the node.
        counts = counts and not studies.is_study(value)
        inside = list(itertools.islice(parts.parts(value), _MOST_STEPS))
        is_cut_short |= len(inside) == _MOST_STEPS
        left += ((path + step, part, counts) for step, part in inside if type(part) not in _SCALARS)
    if left or is_cut_short:
        for key, generator in owned.current.get().generators.items():
            is_cleared = key in reseeded or (key, False) in seen or not _is_drawn_from(generator)
            if key in generators and not is_cleared:
                yield f"of class {type(generator).__module__}.{type(generator).__qualname__}"


def _is_drawn_from(generator: object) -> bool:
    return not hasattr(generator, "generate_state") or "spawn" in owned.current.get().names


def _reseeded_by(code: types.CodeType) -> Iterator[str]:
    """The globals on which the code calls a method such as ``seed``, or that it assigns."""
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "STORE_GLOBAL" or (step.opname == "LOAD_GLOBAL" and following.argval in _RESEEDS):
            yield step.argval


def _made_on_import(modules: Sequence[str], roots: Mapping[str, object]) -> Iterator[str]:
    """The node makes these anew, from the same seed each time. One without a seed differs in each process."""
    objects = owned.current.get()
    parsed = {name: sources.of_module(name, user_modules()[name]) for name in modules}
    reached = {name: source for name, source in parsed.items() if name in objects.reached}
    held = [
        (path, name) for each in reached for path, name in _held_by(each) if _is_seeded(name, parsed[each])
    ]
    seeded = {
        library: name for name in parsed for library in _seeded_on_import(parsed[name], parsed.values())
    }
    if not held and not seeded:
        return
    script = [*sources.of_script(()), *sources.of_callers()]
    submitted = (each.__name__ for each in roots.values() if isinstance(each, types.FunctionType))
    functions = task_code.functions([*objects.names, *submitted], script, reached.values())
    # One that only made a module's data on import is not drawn from again.
    used = objects.names.union(*(task_code.names_in(function) for _, function in functions))
    for path, name in held:
        if name in used and not any(_is_reseeded(name, each) for each in (*reached.values(), *script)):
            yield path
    calls = {name for source, function in functions for name in _called_in(function, source)}
    calls |= {each.in_full(c.chain) for each in script for c in each.calls if objects.names >= set(c.chain)}
    for library, module in seeded.items():
        draws = any(re.fullmatch(_GLOBAL_GENERATORS[library][1], name) for name in calls)
        if draws and library not in _seeded_by(calls):
            yield f"of {library}, which {module} seeds on import"


def _seeded_on_import(source: sources.Source, modules: Iterable[sources.Source]) -> list[str]:
    """The libraries that it seeds, by itself or through a function of the user's with "seed" in its name."""
    if not (chains := _seeding_calls(source)):
        return []
    calls = set(map(source.in_full, chains))
    helpers = {chain[-1] for chain in chains}
    for each in modules:
        for function in (node for node in each.functions if getattr(node, "name", "") in helpers):
            calls |= _called_in(function, each)
    return _seeded_by(calls)


@functools.lru_cache(4096)
def _seeding_calls(source: sources.Source) -> list[sources.Chain]:
    """A seed that is missing or comes from a call, as from the clock, may differ in each process."""
    return [
        chain
        for node in sources.nodes_outside_definitions(source.tree)
        if isinstance(node, ast.Call) and (chain := sources.chain_of(node.func)) and "seed" in chain[-1]
        if node.args or node.keywords or chain[-1] != "seed"
        if not any(isinstance(part, ast.Call) for part in ast.walk(node) if part is not node)
        if not any(isinstance(each, ast.Constant) and each.value is None for each in node.args)
    ]


def _seeded_by(calls: Collection[str]) -> list[str]:
    # What a function of the user's seeds shows in its own calls.
    of_libraries = [name for name in calls if name.partition(".")[0] not in user_modules()]
    return [
        library
        for library, (seeds, _) in _GLOBAL_GENERATORS.items()
        if any(re.fullmatch(f"{seeds}|{_SEEDS_ALL}", name) for name in of_libraries)
    ]


def _called_in(function: ast.AST, source: sources.Source) -> set[str]:
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    return {source.in_full(sources.chain_of(call.func)) for call in calls}


def _held_by(module: str) -> Iterator[tuple[str, str]]:
    """The path and the last name of each generator in the module, and in its own classes and objects."""
    for name, value in list(vars(sys.modules[module]).items()):
        cls = value if issubclass(type(value), type) else type(value)
        if is_random_generator(value):
            yield from [(f"{module}.{name}", name)] if _is_drawn_from(value) else []
        elif cls.__module__ == module and cls.__dictoffset__:
            held = (attribute for attribute, part in list(vars(value).items()) if is_random_generator(part))
            yield from ((f"{module}.{name}.{attribute}", attribute) for attribute in held)


def _is_seeded(name: str, source: sources.Source) -> bool:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(call := node.value, ast.Call):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if sources.chain_of(target)[-1:] == (name,) and (call.args or call.keywords):
                return True
    return False


def _is_reseeded(name: str, source: sources.Source) -> bool:
    """Whether a function seeds it or replaces it. A constructor does so only for a new object."""
    functions = (each for each in source.functions if getattr(each, "name", "") != "__init__")
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.Global) and name in node.names:
            return True
        if isinstance(node, ast.Attribute):
            is_seeding = node.attr in _RESEEDS and sources.chain_of(node.value)[-1:] == (name,)
            if is_seeding or (node.attr == name and isinstance(node.ctx, ast.Store)):
                return True
    return False
