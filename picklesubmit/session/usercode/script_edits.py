"""The places in the user's modules that the script's own text changes."""

from __future__ import annotations

import types
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from ...picklerunner import owned
from .places import UNKNOWN, Place, place_of, value_at
from .sources import Edit, Source


class ScriptEdit(NamedTuple):
    is_in_place: bool
    # Which of the script's sources has it, and on which line.
    position: tuple[int, int]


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
            if place and value is not UNKNOWN and not is_call_on_class:
                found.setdefault(place, ScriptEdit(edit.is_in_place, (number, edit.line)))
    return found


def commanded_by(
    script: Sequence[Source], namespace: Mapping[str, Any], in_tasks: Container[str]
) -> set[Place]:
    """The objects that the script may have changed by a method. ``in_tasks`` has the names that tasks use."""
    targets = _targets(script, namespace)
    found = set()
    for *chain, method in (each for source in script for each in source.commands):
        if method not in in_tasks and (place := place_of(Edit(tuple(chain), True, 0), targets)):
            value = value_at(place)
            if "seed" in method if owned.is_random_generator(value) else owned.can_refill(value):
                found.add(place)
    return found


def _targets(script: Sequence[Source], namespace: Mapping[str, Any]) -> dict[str, str]:
    targets = {each.bound: each.target for source in script for each in source.imports}
    # A module that was loaded from a path has no import statement.
    return targets | {name: v.__name__ for name, v in list(namespace.items()) if type(v) is types.ModuleType}
