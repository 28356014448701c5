"""Which variables of the user's modules the tasks could use. It matches names, so it may find too many."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Collection, Iterable, Iterator

from ...picklerunner.system.user_modules import is_users_code, namespace_of


def names_reached(names: Iterable[str], modules: Collection[str]) -> set[str]:
    """The ``names`` in the tasks' pickles, the names in the code that those stand for, and so on."""
    namespaces = [namespace_of(sys.modules[module]) for module in modules]
    seen = {id(namespace_of(module)) for module in list(sys.modules.values())}
    found: set[str] = set()
    left = set(names)
    while left:
        found.add(name := left.pop())
        left |= set(_names_in([space[name] for space in namespaces if name in space], seen)) - found
    return found


def _names_in(left: list[object], seen: set[int]) -> Iterator[str]:
    while left:
        if id(value := left.pop()) in seen or isinstance(value, types.ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, types.CodeType):
            yield from (*value.co_names, *(text for text in value.co_consts if isinstance(text, str)))
            left += (code for code in value.co_consts if isinstance(code, types.CodeType))
        elif isinstance(value, types.FunctionType):
            # A library's decorator holds the user's function in a cell.
            left += value.__closure__, value.__defaults__, vars(value)
            if is_users_code(value):
                left.append(value.__code__)
        elif not isinstance(value, type) or is_users_code(value):
            left += filter(gc.is_tracked, gc.get_referents(value))
