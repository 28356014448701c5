"""The places in the user's modules that the script's own text changes."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from ...picklerunner import owned
from ...picklerunner.modules import user_modules
from .places import UNKNOWN, Place, place_of, value_at
from .sources import Edit, Literal, Source


class ScriptEdit(NamedTuple):
    is_in_place: bool
    # Which of the script's sources has it, and on which line.
    position: tuple[int, int]
    # It is false where the place lacks the literal that the script assigns, as after a branch not taken.
    may_have_run: bool


def edited_by(script: Sequence[Source], namespace: Mapping[str, Any]) -> dict[Place, ScriptEdit]:
    """The places in the user's modules that the script assigns to or changes."""
    targets = _targets(script, namespace)
    words = sorted(word for source in script for word in source.words if isinstance(word, str))
    found: dict[Place, ScriptEdit] = {}
    for number, source in enumerate(script):
        edits = list(source.edits)
        for edit in source.given_attributes:
            if place_of(edit._replace(chain=(*edit.chain, "")), targets):
                edits += (edit._replace(chain=(*edit.chain, word)) for word in words if word.isidentifier())
        places = [(edit, place_of(edit, targets)) for edit in edits]
        places += ((edit, place_of(edit, {edit.chain[0]: edit.chain[0]})) for edit in source.patched)
        for edit, place in places:
            value = value_at(place) if place else UNKNOWN
            is_call_on_class = edit.is_in_place and isinstance(value, type | types.ModuleType)
            is_settled = place in found and found[place].may_have_run
            if place and value is not UNKNOWN and not is_call_on_class and not is_settled:
                may_have_run = edit.literal is None or _may_hold(place, edit.literal)
                found[place] = ScriptEdit(edit.is_in_place, (number, edit.line), may_have_run)
    return found


def _may_hold(place: Place, literal: Literal) -> bool:
    value = value_at(place)
    if not literal.keys and _may_convert(value_at(Place(place.module, place.path[:-1])), place.path[-1]):
        return True
    for key in literal.keys:
        if type(value) is not dict:
            return True
        value = value.get(key, UNKNOWN)
    return type(value) is type(literal.value) and value == literal.value


def _may_convert(holder: object, name: str) -> bool:
    """A setter may store something other than what it is given."""
    cls = type(holder)
    has_setter = hasattr(getattr(cls, name, None), "__set__")
    return has_setter or not isinstance(cls.__setattr__, types.WrapperDescriptorType)


def commanded_by(
    script: Sequence[Source], namespace: Mapping[str, Any], in_tasks: Container[str]
) -> set[Place]:
    """The objects that the script may have changed by a method. ``in_tasks`` has the names that tasks use."""
    targets = _targets(script, namespace)
    found = set()
    for call in (each for source in script for each in source.calls if len(each.chain) > 1):
        if not (place := place_of(Edit(call.chain[:-1], True, 0), targets)):
            continue
        value, method = value_at(place), call.chain[-1]
        # The tasks may call a method of the same name, so it is the function around the call that counts.
        is_left_to_tasks = call.beside is not None and all(name in in_tasks for name in call.beside)
        cls: Any = type(value)
        if owned.is_random_generator(value):
            is_changed = call.is_command and "seed" in method and method not in in_tasks
        else:
            is_changed = not is_left_to_tasks and owned.can_refill(value) and not _is_immutable(cls)
            is_changed = is_changed and (call.is_command or _sets_attributes(cls, method))
        if is_changed and value is not UNKNOWN:
            found.add(place)
    return found


def _is_immutable(cls: Any) -> bool:
    """A library's class that hashes by value is, so ``ROOT.mkdir()`` does not change a path."""
    return cls.__hash__ not in (None, object.__hash__) and cls.__module__ not in ("__main__", *user_modules())


@functools.lru_cache(256)
def _sets_attributes(cls: type, method: str) -> bool:
    """Whether the method, or another that it calls, sets one. One that it reads first is mostly a cache."""
    left, seen = [method], {method}
    while left:
        function = inspect.getattr_static(cls, left.pop(), None)
        if isinstance(function, types.FunctionType):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            read = set()
            for before, step in itertools.pairwise(dis.get_instructions(code)):
                # From Python 3.13, one instruction may load two variables.
                loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
                if step.opname == "STORE_ATTR" and loaded == code.co_varnames[:1] and step.argval not in read:
                    return True
                if step.opname in ("LOAD_ATTR", "LOAD_CONST") and isinstance(step.argval, str):
                    read.add(step.argval)
            left += set(code.co_names) - seen
            seen.update(code.co_names)
    return False


def _targets(script: Sequence[Source], namespace: Mapping[str, Any]) -> dict[str, str]:
    targets = {each.bound: each.target for source in script for each in source.imports}
    # A module that was loaded from a path has no import statement.
    return targets | {name: v.__name__ for name, v in list(namespace.items()) if type(v) is types.ModuleType}
