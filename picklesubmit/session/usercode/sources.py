"""What the text of a script, a cell or a module says that it imports and changes."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...picklerunner.modules import is_installed, user_modules
from . import pinning
from .parsing import parse

# The names in an expression such as ``knobs.CONFIG.rate``.
Chain = tuple[str, ...]

_CHANGES_ITS_OBJECT = re.compile(
    r"update|append|extend|add|insert|pop|remove|discard|clear|sort|reverse|set|merge|register|load"
)
_ONLY_REPORTS = re.compile(
    r"print|show|display|summar|describe|plot|log|info|debug|warn|error|save|dump|write"
)
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Import(NamedTuple):
    # The name that it binds, and the dotted name of what that stands for.
    bound: str
    target: str
    # The module that it imports; after ``from``, the name may be one too.
    module: str
    is_renamed: bool
    # It has a noqa comment, as an import that is there only for its effect mostly does.
    is_marked: bool
    line: int


class Literal(NamedTuple):
    """What ``x[key] = "cpu"`` or ``x.name = "cpu"`` assigns. The latter has no keys."""

    keys: tuple[object, ...]
    value: object


class Call(NamedTuple):
    chain: Chain
    # Its value is thrown away, as in ``model.eval()``, so it is called for what it does.
    is_command: bool
    # The attributes that the function around it mentions, or ``None`` outside functions.
    beside: frozenset[str] | None


class Edit(NamedTuple):
    chain: Chain
    # The object is changed where it is, as by ``x[key] = ...``, and not replaced.
    is_in_place: bool
    line: int
    # It is set for an assignment that may not have run, and whose value would show that it has.
    literal: Literal | None = None


class Source:
    def __init__(self, text: str | bytes, package: str = "") -> None:
        self.tree = ast.Module([], [])
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            self.tree = parse(text)
        nodes = list(ast.walk(self.tree))
        lines = (text if isinstance(text, str) else text.decode(errors="replace")).split("\n")
        self.imports = [each for node in nodes for each in _imports(node, package, lines)]
        self.names = {node.id for node in nodes if isinstance(node, ast.Name)}
        self.attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        self.functions = [node for node in nodes if isinstance(node, _DEFERRED)]
        self.has_global_statement = any(isinstance(node, ast.Global) for node in nodes)
        certain = set(self.tree.body)
        literals = {
            target: _literal(target, node.value)
            for node in nodes
            if isinstance(node, ast.Assign) and node not in certain
            for target in node.targets
            if isinstance(target, ast.Attribute | ast.Subscript)
        }
        self.edits = list(edits_in(nodes, literals))
        # The objects that get attributes by setattr, and all words that could name those.
        calls = [node for node in nodes if isinstance(node, ast.Call) and node.args]
        self.given_attributes = [
            Edit(chain_of(call.args[0]), False, call.lineno)
            for call in calls
            if chain_of(call.func)[-1:] in (("setattr",), ("vars",))
            or chain_of(call.func)[-2:] in (("patch", "object"), ("patch", "multiple"))
        ]
        # The places that a test's patches name in text, as in ``patch("knobs.SCALE", 2)``.
        self.patched = [
            Edit(tuple(spelt.split(".")), chain_of(call.func)[-1] == "dict", call.lineno)
            for call in calls
            if {"patch", "setattr"} & set(chain_of(call.func)[-2:])
            and isinstance(spelt := getattr(call.args[0], "value", None), str)
        ]
        self.words = {node.value for node in nodes if isinstance(node, ast.Constant)}
        self.words |= {node.arg for node in nodes if isinstance(node, ast.keyword)}

    @functools.cached_property
    def calls(self) -> list[Call]:
        nodes = list(ast.walk(self.tree))
        commands = {node.value for node in nodes if isinstance(node, ast.Expr)}
        beside: dict[ast.AST, frozenset[str]] = {}
        for function in self.functions:  # An inner one comes after the one around it.
            inside = list(ast.walk(function))
            attributes = frozenset(node.attr for node in inside if isinstance(node, ast.Attribute))
            beside.update((node, attributes) for node in inside if isinstance(node, ast.Call))
        return [
            Call(chain, node in commands and not _ONLY_REPORTS.match(chain[-1]), beside.get(node))
            for node in nodes
            if isinstance(node, ast.Call) and (chain := chain_of(node.func))
        ]

    @functools.cached_property
    def _targets(self) -> dict[str, str]:
        return {each.bound: each.target for each in self.imports}

    def in_full(self, chain: Chain) -> str:
        """``np.random.seed`` gives "numpy.random.seed". It is empty unless an import binds the first name."""
        is_imported = chain and chain[0] in self._targets
        return ".".join([self._targets[chain[0]], *chain[1:]]) if is_imported else ""


@functools.lru_cache(4096)
def of_text(text: str | bytes, package: str = "") -> Source:
    return Source(text, package)


def of_module(name: str, file: str) -> Source:
    package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
    try:
        return of_text(pinning.read(file).content, package)
    except OSError:
        return of_text("")


def of_script(other_files: Iterable[str]) -> list[Source]:
    """The script or the cells that were run, in order; then the files of functions that travel by value."""
    script = vars(sys.modules["__main__"])
    cells = [cell for cell in script.get("_ih", ()) if isinstance(cell, str)]
    files = dict.fromkeys([str(script.get("__file__", "")), *sorted(other_files)])
    texts = ("".join(linecache.getlines(file)) for file in files if file and not is_installed(file))
    return list(map(of_text, dict.fromkeys([*cells, *texts])))


def of_callers() -> list[Source]:
    """The user's modules that are making this call, as a test or a driver does in the script's place."""
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return [of_module(name, user_modules()[name]) for name in dict.fromkeys(names) if name in user_modules()]


@functools.lru_cache(16384)
def nodes_outside_definitions(node: ast.AST) -> tuple[ast.AST, ...]:
    """The nodes below ``node``, but for the bodies of functions and classes, and a module's main block."""
    found: list[ast.AST] = []
    left = list(ast.iter_child_nodes(node))[::-1]
    while left:
        found.append(child := left.pop())
        if isinstance(child, ast.If) and _is_main_guard(child.test):
            left += child.orelse[::-1]
        elif not isinstance(child, (*_DEFERRED, ast.ClassDef)):
            left += list(ast.iter_child_nodes(child))[::-1]
    return tuple(found)


def _is_main_guard(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and ast.unparse(test) == "__name__ == '__main__'"


def _literal(target: ast.expr, value: ast.expr) -> Literal | None:
    with contextlib.suppress(ValueError, TypeError):
        keys: tuple[object, ...] = ()
        while isinstance(target, ast.Subscript):
            keys, target = (ast.literal_eval(target.slice), *keys), target.value
        literal = Literal(keys, ast.literal_eval(value))
        hash(literal)  # A list or a dict may have been changed since it was assigned.
        return None if _has_subscript(target) else literal
    return None


def edits_in(
    nodes: Iterable[ast.AST], literals: Mapping[Any, Literal | None] | None = None
) -> Iterator[Edit]:
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield Edit(chain_of(node), _has_subscript(node), node.lineno, (literals or {}).get(node))
        elif isinstance(node, ast.Call) and _CHANGES_ITS_OBJECT.match(getattr(node.func, "attr", "")):
            yield Edit(chain_of(getattr(node.func, "value", node)), True, node.lineno)


def chain_of(node: ast.AST) -> Chain:
    """It ends before the first subscript, and is empty unless the expression begins with a name."""
    if isinstance(node, ast.Attribute):
        before = chain_of(node.value)
        return (*before, node.attr) if before and not _has_subscript(node.value) else before
    if isinstance(node, ast.Subscript):
        return chain_of(node.value)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _has_subscript(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and _has_subscript(node.value))


def _imports(node: ast.AST, package: str, lines: list[str]) -> Iterator[Import]:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    is_marked = "noqa" in "".join(lines[node.lineno - 1 : node.end_lineno])
    for alias in node.names:
        if isinstance(node, ast.Import):
            module = alias.name
            target = module if alias.asname else module.partition(".")[0]
        else:
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = target = ".".join(filter(None, [above, node.module, alias.name]))
        bound = alias.asname or (target if isinstance(node, ast.Import) else alias.name)
        yield Import(bound, target, module, alias.asname is not None, is_marked, node.lineno)
