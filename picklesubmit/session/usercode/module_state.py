"""Finding what has been changed in the user's modules since their import, for the node to change it too.

Only what is shown to have changed is carried. The rest must be the node's own, as a module may well work out
its device or its host on import. Python keeps no record of changes, so the evidence is in the source: the
script spells the change out, or the module spells out a value that it no longer has.
"""

from __future__ import annotations

import ast
import collections
import sys
import types
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from ...picklerunner import recipes
from ...picklerunner.modules import user_modules
from ...picklerunner.surroundings import Change
from . import initial_values, sources
from .initial_values import is_known, may_equal
from .places import UNKNOWN, Place, place_of, value_at
from .script_edits import ScriptEdit
from .sources import Source

_CONTAINERS = (dict, list, set)


def changes(
    modules: Sequence[str],
    edited: Mapping[Place, ScriptEdit],
    stale: Container[str],
    mentioned: Container[str],
) -> list[Change]:
    """``stale`` has the files that differ from their modules, and ``mentioned`` the script's names."""
    parsed = {name: sources.of_module(name, user_modules()[name]) for name in modules}
    done_on_import = {place for name, source in parsed.items() for place in _edited_on_import(name, source)}
    found = {place: change_at(place, edit.is_in_place) for place, edit in edited.items() if edit.may_have_run}
    for name, source in parsed.items():
        if user_modules()[name] not in stale:
            for change in _Module(name, source, mentioned).changed():
                place = Place.of(change)
                if not any(map(place.overlaps, done_on_import)) or _holds_definitions(value_at(place)):
                    found.setdefault(place, change)
    return [found[place] for place in sorted(found)]


def _edited_on_import(module: str, source: Source) -> Iterator[Place]:
    """The node makes these changes itself. A single entry of the module's own dict is just unknown."""
    targets = {each.bound: each.target for each in source.imports}
    for node in sources.nodes_outside_definitions(source.tree):
        for edit in sources.edits_in([node]):
            if place := place_of(edit, targets):
                yield place
            elif edit.chain and not initial_values.entry_set_by(node, vars(sys.modules[module])):
                yield Place(module, edit.chain)


class _Module:
    def __init__(self, name: str, source: Source, mentioned: Container[str]) -> None:
        self._name, self._source, self._mentioned = name, source, mentioned
        self._namespace = vars(sys.modules[name])
        calls = (
            node for node in sources.nodes_outside_definitions(source.tree) if isinstance(node, ast.Call)
        )
        self._called_on_import = {sources.chain_of(call.func)[-1:] for call in calls}
        # For each name, the functions that declare it global.
        self._setters: dict[str, list[ast.FunctionDef]] = collections.defaultdict(list)
        functions = source.functions if source.has_global_statement else []
        for function in (node for node in functions if isinstance(node, ast.FunctionDef)):
            for node in sources.nodes_outside_definitions(function):
                for each in node.names if isinstance(node, ast.Global) else ():
                    self._setters[each].append(function)

    def changed(self) -> Iterator[Change]:
        initial = initial_values.of(self._source.tree, self._namespace)
        may_bind_unspelt_names = self._may_bind_unspelt_names()
        for name, value in list(self._namespace.items()):
            place, setters = Place(self._name, (name,)), self._setters.get(name, [])
            if name.startswith("__") or not name.isidentifier() or isinstance(value, types.ModuleType):
                continue
            if _holds_definitions(value):
                yield change_at(place, not _is_of_script(value))
            elif any((each.name,) in self._called_on_import for each in setters):
                continue
            elif initial.get(name) == [None] and any(_tests_the_name(each, name) for each in setters):
                continue  # It is made on first use, which the node should do for itself.
            elif name not in initial:
                yield from [change_at(place, False)] if setters or not may_bind_unspelt_names else []
            elif any(each.name in self._mentioned for each in setters) and not is_known(initial[name]):
                yield change_at(place, False)
            else:
                yield from self._differences(place, value, initial[name])
        for node in self._source.tree.body:
            if isinstance(node, ast.ClassDef) and _is_plain_class(cls := self._namespace.get(node.name)):
                for name, values in initial_values.of(node, self._namespace).items():
                    value = vars(cls).get(name, UNKNOWN)
                    if value is not UNKNOWN and not name.startswith("__"):
                        place = Place(self._name, (node.name, name))
                        if _is_of_script(value) or not hasattr(value, "__get__"):
                            yield from self._differences(place, value, values)

    def _may_bind_unspelt_names(self) -> bool:
        """Whether its import may bind names that it does not spell out. What the script calls comes later."""
        binders = {"globals", "locals", "vars", "exec", "setattr"} & self._source.names
        later = {
            node
            for node in self._source.tree.body
            if isinstance(node, ast.FunctionDef) and node.name in self._mentioned
            if node.name not in self._source.names
        }
        nodes = (
            node
            for each in self._source.tree.body
            if binders and each not in later
            for node in ast.walk(each)
        )
        return any(isinstance(node, ast.Name) and node.id in binders for node in nodes) or any(
            each.bound == "*" for each in self._source.imports
        )

    def _differences(self, place: Place, value: Any, initial: list[Any]) -> Iterator[Change]:
        if _is_of_script(value):
            yield change_at(place, False)
        elif not any(may_equal(value, each) for each in initial):
            old = initial[0] if len(initial) == 1 and type(initial[0]) is type(value) else None
            is_in_place = isinstance(value, _CONTAINERS) and place.path[-1] not in self._setters
            if _has_settable_fields(old):
                fields = initial_values.fields_of(old) or {}
                for name, part in (initial_values.fields_of(value) or {}).items():
                    inner = Place(place.module, (*place.path, name))
                    yield from self._differences(inner, part, [fields[name]] if name in fields else [])
            elif is_in_place and isinstance(old, dict) and not is_known(old) and old.keys() <= value.keys():
                # The entries that the module computes stay the node's own.
                entries = {k: v for k, v in value.items() if k not in old or not may_equal(v, old[k])}
                yield Change(*place, entries, "update")
            else:
                yield change_at(place, is_in_place)


def change_at(place: Place, is_in_place: bool) -> Change:
    value = value_at(place)
    if recipes.is_dispatcher(value) and is_in_place:
        return Change(
            *place,
            {cls: each for cls, each in value.registry.items() if _is_of_script(each)},
            "register",
        )
    return Change(*place, value, "fill" if is_in_place else "assign")


def _is_of_script(value: object) -> bool:
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    return (value if isinstance(value, type | types.FunctionType) else type(value)).__module__ == "__main__"


def definitions_in(value: Any) -> dict[str, object]:
    """The script's functions and classes that it is or holds, under names that agree between processes."""
    if isinstance(value, dict):
        parts = {getattr(key, "__qualname__", None) or repr(key): each for key, each in value.items()}
    else:
        held = value if isinstance(value, list | set) else [value]
        parts = {str(getattr(each, "__qualname__", "")): each for each in held}
    return {key: each for key, each in parts.items() if callable(each) and _is_of_script(each)}


def _holds_definitions(value: Any) -> bool:
    """Whether it is defined by the script, or is a registry of such. An import cannot have made it so."""
    inside = value.registry if recipes.is_dispatcher(value) else value
    parts = inside.values() if type(inside) in (dict, types.MappingProxyType) else inside
    is_registry = type(inside) in (*_CONTAINERS, types.MappingProxyType) and len(inside) < 10_000
    return _is_of_script(value) or (is_registry and any(map(_is_of_script, list(parts))))


def _tests_the_name(function: ast.FunctionDef, name: str) -> bool:
    tests = (node.test for node in ast.walk(function) if isinstance(node, ast.If))
    return any(isinstance(node, ast.Name) and node.id == name for test in tests for node in ast.walk(test))


def _is_plain_class(cls: Any) -> bool:
    """Another metaclass may turn the values in a class's body into something else, as an enum's does."""
    return isinstance(cls, type) and type(cls).__name__ in ("type", "ABCMeta")


def _has_settable_fields(value: object) -> bool:
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return initial_values.fields_of(value) is not None and not is_frozen
