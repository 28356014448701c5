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
from ...picklerunner import parts
from ...picklerunner.cloudpickle_internals import travels_by_value
from ...picklerunner.owned import is_generator, user_modules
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
        if id(value) in generators:
            yield path
            return
        if isinstance(value, types.FunctionType):
            reseeded.update(id(value.__globals__.get(name)) for name in _reseeded_by(value.__code__))
        # A fitted model keeps the generator that it was trained with, and does not draw from it to predict.
        if not hasattr(type(value), "predict") or travels_by_value(type(value)):
            left += ((path + step, part) for step, part in itertools.islice(parts.parts(value), _MOST_STEPS))


def _reseeded_by(code: types.CodeType) -> Iterator[str]:
    """The globals on which the code calls a method such as ``seed``, or that it assigns."""
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "STORE_GLOBAL" or (step.opname == "LOAD_GLOBAL" and following.argval in _RESEEDS):
            yield step.argval


def _seeded_on_import(modules: Sequence[str]) -> Iterator[str]:
    """The node makes these anew, from the same seed each time. One without a seed differs in each process."""
    for module in modules:
        namespace, source = vars(sys.modules[module]), sources.of_module(module, user_modules()[module])
        functions = [each for each in list(namespace.values()) if isinstance(each, types.FunctionType)]
        for node in sources.run_on_import(source.tree):
            if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(call := node.value, ast.Call):
                name = ".".join(
                    sources.chain_of(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                )
                is_seeded = is_generator(namespace.get(name)) and (call.args or call.keywords)
                if is_seeded and not any(name in _reseeded_by(each.__code__) for each in functions):
                    yield f"{module}.{name}"
