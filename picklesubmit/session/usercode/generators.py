"""Warning of a random generator of which several tasks would each get the same copy."""

from __future__ import annotations

import ast
import dis
import itertools
import sys
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence

from ...errors import warn
from ...picklerunner import owned, parts
from ...picklerunner.cloudpickle_internals import travels_by_value
from ...picklerunner.modules import user_modules
from ...picklerunner.owned import is_random_generator
from . import sources

_MOST_STEPS = 20_000
_RESEEDS = {"seed", "manual_seed", "setstate", "set_state"}


def warn_of_copies(generators: Collection[int], roots: Mapping[str, object], modules: Sequence[str]) -> None:
    """``generators`` has the ids of those that are pickled for several tasks, somewhere under ``roots``."""
    found = [*(_paths(generators, roots) if generators else ()), *_seeded_on_import(modules)]
    if found:
        warn(
            f"Each task starts from the same state of the random generator {found[0]}, so the tasks draw the "
            "same numbers. Make it inside the function from a seed that is an argument, or give each task "
            "a generator of its own."
        )


def _paths(generators: Collection[int], roots: Mapping[str, object]) -> Iterator[str]:
    """The nearest comes first."""
    left = deque(roots.items())
    seen: dict[int, object] = {}
    reseeded: set[int] = set()
    while left and len(seen) < _MOST_STEPS:
        path, value = left.popleft()
        if id(value) in seen or id(value) in reseeded:
            continue
        seen[id(value)] = value
        # A source of seeds gives the same ones each time, which is its purpose, unless it is told to spawn.
        if id(value) in generators and _is_drawn_from(value):
            yield path
            return
        if isinstance(value, types.FunctionType):
            reseeded.update(id(value.__globals__.get(name)) for name in _reseeded_by(value.__code__))
        # A fitted model keeps the generator that it was trained with, and does not draw from it to predict.
        if not hasattr(type(value), "predict") or travels_by_value(type(value)):
            left += ((path + step, part) for step, part in itertools.islice(parts.parts(value), _MOST_STEPS))


def _is_drawn_from(generator: object) -> bool:
    return not hasattr(generator, "generate_state") or "spawn" in owned.current.get().names


def _reseeded_by(code: types.CodeType) -> Iterator[str]:
    """The globals on which the code calls a method such as ``seed``, or that it assigns."""
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "STORE_GLOBAL" or (step.opname == "LOAD_GLOBAL" and following.argval in _RESEEDS):
            yield step.argval


def _seeded_on_import(modules: Sequence[str]) -> Iterator[str]:
    """The node makes these anew, from the same seed each time. One without a seed differs in each process."""
    objects = owned.current.get()
    reached = {
        name: sources.of_module(name, user_modules()[name]) for name in modules if name in objects.reached
    }
    for module, source in reached.items():
        for path, name in _held_by(module):
            # One that only made a module's data on import is not drawn from again.
            is_used = name in objects.names or any(
                name in _read_by_functions(each) for each in reached.values()
            )
            is_reseeded = any(
                _is_reseeded(name, each) for each in (*reached.values(), *sources.of_script(()))
            )
            if is_used and _is_seeded(name, source) and not is_reseeded:
                yield path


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


def _read_by_functions(source: sources.Source) -> set[str]:
    nodes = (node for function in source.functions for node in ast.walk(function))
    return {name for node in nodes for name in sources.chain_of(node)[-1:]}
