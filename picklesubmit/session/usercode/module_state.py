"""Finding what has been changed in the user's modules since their import, for the node to change it too.

Only what is shown to have changed is carried. The rest must be the node's own, as a module may well work out
its device or its host on import. Python keeps no record of changes, so the evidence is in the source: the
script spells the change out, or the module spells out a value that it no longer has.
"""

from __future__ import annotations

import ast
import builtins
import collections
import contextlib
import dataclasses
import sys
import types
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from ...picklerunner import recipes
from ...picklerunner.modules import user_modules
from ...picklerunner.surroundings import Change
from . import sources
from .places import UNKNOWN, Place, follow, place_of, value_at
from .script_edits import ScriptEdit
from .sources import Source

_CONTAINERS = (dict, list, set)
# Calling one of these has no effect but to make its value.
_PLAIN_MAKERS = {
    *("builtins." + name for name in ("dict", "list", "set", "tuple", "frozenset", "int", "str", "range")),
    *("collections." + name for name in ("defaultdict", "OrderedDict", "Counter", "deque")),
    *("types.SimpleNamespace", "argparse.Namespace"),
}
_PLAIN_NODES = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.BinOp, ast.UnaryOp),
    *(ast.Name, ast.Attribute, ast.Call, ast.keyword, ast.operator, ast.unaryop, ast.Load),
)


def changes(
    modules: Sequence[str],
    edited: Mapping[Place, ScriptEdit],
    stale: Container[str],
    mentioned: Container[str],
) -> list[Change]:
    """``stale`` has the files that differ from their modules, and ``mentioned`` the script's names."""
    parsed = {name: sources.of_module(name, user_modules()[name]) for name in modules}
    done_on_import = {
        place_of(edit, {each.bound: each.target for each in source.imports}) or Place(name, edit.chain[:1])
        for name, source in parsed.items()
        for edit in sources.edits_in(sources.nodes_outside_definitions(source.tree))
    }
    found = {place: edit.is_in_place for place, edit in edited.items()}
    for name, source in parsed.items():
        if user_modules()[name] not in stale:
            for place, is_in_place in _Module(name, source, mentioned).changed():
                if place not in done_on_import or _holds_definitions(value_at(place)):
                    found.setdefault(place, is_in_place)
    return [change_at(place, is_in_place) for place, is_in_place in sorted(found.items())]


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

    def changed(self) -> Iterator[tuple[Place, bool]]:
        """Each place, and whether its object was changed in place."""
        initial = self._initial_values(self._source.tree)
        may_bind_unspelt_names = self._may_bind_unspelt_names()
        for name, value in list(self._namespace.items()):
            place, setters = Place(self._name, (name,)), self._setters.get(name, [])
            if name.startswith("__") or not name.isidentifier() or isinstance(value, types.ModuleType):
                continue
            if _holds_definitions(value):
                yield place, not _is_of_script(value)
            elif any((each.name,) in self._called_on_import for each in setters):
                continue
            elif initial.get(name) == [None] and any(_tests_the_name(each, name) for each in setters):
                continue  # It is made on first use, which the node should do for itself.
            elif name not in initial:
                yield from [(place, False)] if setters or not may_bind_unspelt_names else []
            elif any(each.name in self._mentioned for each in setters) and not _are_known(initial[name]):
                yield place, False
            else:
                yield from self._differences(place, value, initial[name])
        for node in self._source.tree.body:
            if isinstance(node, ast.ClassDef) and _is_plain_class(cls := self._namespace.get(node.name)):
                for name, values in self._initial_values(node).items():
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

    def _differences(self, place: Place, value: Any, initial: list[Any]) -> Iterator[tuple[Place, bool]]:
        if _is_of_script(value):
            yield place, False
        elif _are_known(initial) and not any(_are_equal(value, each) for each in initial):
            if len(initial) == 1 and type(value) is type(initial[0]) and _has_fields(value):
                for name, part in vars(value).items():
                    old = vars(initial[0]).get(name, [])
                    yield from self._differences(Place(place.module, (*place.path, name)), part, [old])
            else:
                yield place, isinstance(value, _CONTAINERS) and place.path[-1] not in self._setters

    def _initial_values(self, body: ast.AST) -> dict[str, list[Any]]:
        """For each name that the body binds, every value that it may get."""
        values: dict[str, list[Any]] = collections.defaultdict(list)
        assigned = set()
        for node in sources.nodes_outside_definitions(body):
            if isinstance(node, ast.Assign | ast.AnnAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        assigned.add(target)
                        if node.value:
                            values[target.id].append(self._evaluate(node.value, values))
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in assigned:
                values[node.id].append(UNKNOWN)
            elif isinstance(node, ast.alias):
                values[node.asname or node.name.partition(".")[0]].append(UNKNOWN)
            elif isinstance(name := getattr(node, "name", None), str):  # It is a definition or a pattern.
                values[name].append(UNKNOWN)
        return dict(values)

    def _evaluate(self, expression: ast.expr, earlier: Mapping[str, list[Any]]) -> Any:
        """Its value, if that follows from the text alone."""
        known = {name: each[0] for name, each in earlier.items() if len(each) == 1 and _are_known(each)}
        names: dict[str, Any] = {}
        makers: set[ast.AST] = set()
        for node in ast.walk(expression):
            if not isinstance(node, _PLAIN_NODES):
                return UNKNOWN
            if isinstance(node, ast.Name | ast.Attribute) and node not in makers:
                first, *rest = sources.chain_of(node) or ("",)
                names[first] = known.get(first, self._namespace.get(first, getattr(builtins, first, None)))
                if _is_plain_maker(follow(names[first], rest)):
                    makers.update(ast.walk(node))
                elif rest or first not in known:
                    return UNKNOWN
        try:
            return eval(compile(ast.Expression(expression), "<initial value>", "eval"), names)
        except Exception:
            return UNKNOWN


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


def _is_plain_maker(value: Any) -> bool:
    if not isinstance(value, type):
        return False
    is_plain_dataclass = dataclasses.is_dataclass(value) and not hasattr(value, "__post_init__")
    return is_plain_dataclass or f"{value.__module__}.{value.__qualname__}" in _PLAIN_MAKERS


def _has_fields(value: object) -> bool:
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return hasattr(value, "__dict__") and not (is_frozen or isinstance(value, (type, *_CONTAINERS)))


def _are_known(values: list[Any]) -> bool:
    return all(value is not UNKNOWN for value in values)


def _are_equal(value: object, other: object) -> bool:
    with contextlib.suppress(Exception):
        return type(value) is type(other) and (value == other) is True
    return False
