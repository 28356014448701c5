"""The places in modules that the script's text assigns to.

Comparing with a fresh import can miss these: ``config.DEVICE = "cpu"`` changes nothing on a login node, yet
must hold on a node with a GPU.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...picklerunner.pickling.module_objects import has_only_identity
from ...picklerunner.pickling.reducers import SCALARS
from ...picklerunner.system.user_modules import Step, user_modules
from ..usercode.places import ABSENT, Place
from ..usercode.sources import NOT_CONSTANT, Assignment, Source
from . import patches

_CALLABLES = (type, types.FunctionType, types.BuiltinFunctionType, functools.partial)


class Assigned(NamedTuple):
    place: Place
    # The number of the source that has the assignment, and its line there.
    position: tuple[int, int]
    is_in_function: bool
    must_travel: bool


def in_script(script: Sequence[Source]) -> Iterator[Assigned]:
    targets = {entry.bound: entry.target for source in script for entry in source.imports}
    # A module that was loaded from a path has no import statement.
    namespace = list(vars(sys.modules["__main__"]).items())
    targets |= {name: value.__name__ for name, value in namespace if type(value) is types.ModuleType}
    for number, source in enumerate(script):
        for assignment in source.assignments:
            if place := _place_of(assignment, targets):
                position = number, assignment.line
                yield Assigned(place, position, assignment.is_in_function, _must_travel(place, assignment))


def _place_of(assignment: Assignment, targets: Mapping[str, str]) -> Place | None:
    if assignment.root not in targets:
        return None
    name, *below = targets[assignment.root].split(".")
    path: list[Step] = [*below, *assignment.path]
    # ``a.b.x = 1`` assigns to module ``b``, if ``a`` has merely imported ``b``.
    while len(path) > 1 and type(inner := Place(name, (path[0],)).value()) is types.ModuleType:
        name, path = inner.__name__, path[1:]
    return (
        Place(name, tuple(path))
        if path and (name in user_modules() or patches.can_be_patched(name))
        else None
    )


def _must_travel(place: Place, assignment: Assignment) -> bool:
    if (value := place.value()) is ABSENT or not assignment.is_exact:
        return False
    is_constant = assignment.constant is not NOT_CONSTANT
    if is_constant and not (type(value) in SCALARS and value == assignment.constant):
        return False  # The assignment has not run, or a later one has overwritten it.
    if place.module not in user_modules():
        is_attribute = all(isinstance(step, str) for step in place.path)
        is_simple = type(value) in SCALARS or isinstance(value, _CALLABLES)
        return is_attribute and is_simple and (assignment.is_certain or is_constant)
    # An assignment in a branch or a function may not have run. Send only a value that is safe to replace,
    # and not a mutable object that others may hold.
    return (
        assignment.is_certain
        or value is None
        or (isinstance(value, Hashable) and not has_only_identity(value))
    )
