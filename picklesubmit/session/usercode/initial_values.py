"""The values that a module's text gives to its names, worked out without running anything that has effects.

What the module computes is ``UNKNOWN``. That may be a whole value, or one entry or field of it.
"""

from __future__ import annotations

import argparse
import ast
import builtins
import collections
import dataclasses
import inspect
import types
from collections.abc import Mapping
from typing import Any

from . import sources
from .places import UNKNOWN, follow

# Calling one of these has no effect but to make its value.
_PLAIN_MAKERS = {
    *("builtins." + name for name in ("dict", "list", "set", "tuple", "frozenset", "int", "str", "range")),
    *("collections." + name for name in ("defaultdict", "OrderedDict", "Counter", "deque")),
    *("types.SimpleNamespace", "argparse.Namespace"),
}
# These keep their keyword arguments as they are, so some of those may be unknown.
_HOLDERS = (dict, collections.OrderedDict, types.SimpleNamespace, argparse.Namespace)


def of(body: ast.AST, namespace: Mapping[str, Any]) -> dict[str, list[Any]]:
    """For each name that the body of a module or a class binds, every value that it may get."""
    values: dict[str, list[Any]] = collections.defaultdict(list)
    evaluator = _Evaluator(namespace, values)
    assigned = set()
    for node in sources.nodes_outside_definitions(body):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    assigned.add(target)
                    if node.value:
                        value = evaluator.value_of(node.value)
                        values[target.id].append(value)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in assigned:
            values[node.id].append(UNKNOWN)
        elif entry := entry_set_by(node, namespace):
            for table in (each for each in values.get(entry[0], ()) if isinstance(each, dict)):
                if entry[1] in namespace[entry[0]]:
                    table[entry[1]] = UNKNOWN
        elif isinstance(node, ast.alias):
            values[node.asname or node.name.partition(".")[0]].append(UNKNOWN)
        elif isinstance(name := getattr(node, "name", None), str):  # It is a definition or a pattern.
            values[name].append(UNKNOWN)
    return dict(values)


def entry_set_by(node: ast.AST, namespace: Mapping[str, Any]) -> tuple[str, object] | None:
    """The name and the key in ``TABLE["key"] = ...``, which leaves the rest of a dict known."""
    match node:
        case ast.Subscript(ast.Name(name), ast.Constant(key), ast.Store()) if (
            type(namespace.get(name)) is dict
        ):
            return name, key
    return None


def is_known(initial: Any) -> bool:
    """Whether no part of it is unknown."""
    if isinstance(initial, list | tuple):
        return all(map(is_known, initial))
    parts = initial if isinstance(initial, dict) else fields_of(initial)
    return initial is not UNKNOWN and all(map(is_known, (parts or {}).values()))


def may_equal(value: Any, initial: Any) -> bool:
    """Whether the value agrees with all that is known of the initial one."""
    if initial is UNKNOWN or value is initial:
        return True
    if type(value) is not type(initial):
        return False
    if isinstance(initial, list | tuple):
        return len(value) == len(initial) and all(map(may_equal, value, initial))
    if isinstance(initial, dict):
        return value.keys() == initial.keys() and all(may_equal(value[key], initial[key]) for key in initial)
    if (fields := fields_of(initial)) is not None:
        return may_equal(fields_of(value), fields)
    try:
        return (value == initial) is True
    except Exception:
        return False


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a namespace or of a dataclass's instance."""
    if dataclasses.is_dataclass(type(value)):
        declared = {field.name: getattr(value, field.name, UNKNOWN) for field in dataclasses.fields(value)}
        return declared | getattr(value, "__dict__", {})
    return dict(vars(value)) if isinstance(value, types.SimpleNamespace | argparse.Namespace) else None


class _Evaluator:
    def __init__(self, namespace: Mapping[str, Any], earlier: Mapping[str, list[Any]]) -> None:
        self._namespace, self._earlier = namespace, earlier

    def value_of(self, node: ast.expr) -> Any:
        try:
            return self._evaluate(node)
        except Exception:
            return UNKNOWN

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if (
                len(values := self._earlier.get(name, [])) == 1 and values[0] is not UNKNOWN
            ):
                return values[0]
            case ast.Name() | ast.Attribute() if chain := sources.chain_of(node):
                found = follow(self._namespace.get(chain[0], getattr(builtins, chain[0], None)), chain[1:])
                # Any other class may be the module's choice for this machine.
                return found if _is_plain_maker(found) else UNKNOWN
            case ast.List(parts):
                return self._each(parts)
            case ast.Tuple(parts):
                return tuple(self._each(parts))
            case ast.Set(parts):
                return set(_known(self._each(parts)))
            case ast.Dict(keys, parts) if None not in keys:
                return dict(zip(_known(self._each(list(filter(None, keys)))), self._each(parts), strict=True))
            case ast.BinOp(left, operator, right):
                return _operate(ast.BinOp(_variable(0), operator, _variable(1)), self._each([left, right]))
            case ast.UnaryOp(sign, operand):
                return _operate(ast.UnaryOp(sign, _variable(0)), self._each([operand]))
            case ast.Call(called, arguments, keywords) if _is_plain_maker(maker := self.value_of(called)):
                named = {each.arg: self.value_of(each.value) for each in keywords if each.arg}
                return _make(maker, self._each(arguments), named) if len(named) == len(keywords) else UNKNOWN
        return UNKNOWN

    def _each(self, nodes: list[ast.expr]) -> list[Any]:
        if any(isinstance(node, ast.Starred) for node in nodes):
            raise ValueError("The number of values is unknown.")
        return list(map(self.value_of, nodes))


def _known(value: Any) -> Any:
    if not is_known(value):
        raise ValueError("A part is unknown.")
    return value


def _variable(number: int) -> ast.Name:
    return ast.Name(f"_{number}", ast.Load())


def _operate(operation: ast.expr, operands: list[Any]) -> Any:
    if any(dataclasses.is_dataclass(type(each)) for each in operands):
        return UNKNOWN  # Its operators are the user's code.
    code = compile(ast.fix_missing_locations(ast.Expression(operation)), "<initial value>", "eval")
    return eval(code, {f"_{number}": each for number, each in enumerate(_known(operands))})


def _make(maker: Any, arguments: list[Any], named: dict[str, Any]) -> Any:
    if not dataclasses.is_dataclass(maker):
        return maker(*_known(arguments), **(named if maker in _HOLDERS else _known(named)))
    # The constructor is not called, as it would run each default factory once more.
    cls: Any = maker
    given, made = inspect.signature(cls).bind(*arguments, **named).arguments, object.__new__(cls)
    for field in dataclasses.fields(cls):
        object.__setattr__(made, field.name, given[field.name] if field.name in given else _default_of(field))
    return made


def _default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default is not dataclasses.MISSING:
        return field.default
    factory: Any = field.default_factory
    if _is_plain_maker(factory):
        return _make(factory, [], {})
    # A function that uses no name, such as ``lambda: [64, 64]``, can only spell out a value.
    is_literal = type(factory) is types.FunctionType and not (
        factory.__code__.co_names or factory.__code__.co_varnames or factory.__closure__
    )
    return factory() if is_literal else UNKNOWN


def _is_plain_maker(value: Any) -> bool:
    if not isinstance(value, type):
        return False
    return _is_plain_dataclass(value) or f"{value.__module__}.{value.__qualname__}" in _PLAIN_MAKERS


def _is_plain_dataclass(cls: Any) -> bool:
    """Whether making one does nothing but store its fields."""
    if not hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__post_init__"):
        return False
    is_generated = getattr(getattr(cls.__init__, "__code__", None), "co_filename", "").startswith("<")
    return is_generated and (cls.__setattr__ is object.__setattr__ or cls.__dataclass_params__.frozen)
