"""Which functions of the user's modules the tasks may run. It goes by names, so it errs towards more."""

from __future__ import annotations

import ast
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

from . import sources
from .sources import Source

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# It stands for the name of what is called without being named, such as ``__getitem__``.
_ALWAYS = ""


def functions(
    names: Iterable[str], script: Sequence[Source], modules: Collection[Source]
) -> list[tuple[Source, Function]]:
    """``names`` has those that the code which travels by value uses."""
    # What the script hands on without calling it may be an item, or lie in a global.
    left = {_ALWAYS, *names, *(name for source in script for name in _handed_on(source.tree))}
    leads: dict[str, list[tuple[Source, ast.AST]]] = {}
    for source in modules:
        for name, node in _definitions(source):
            leads.setdefault(name, []).append((source, node))
    originals: dict[str, set[str]] = {}
    for each in (each for source in (*script, *modules) for each in source.imports if each.is_renamed):
        originals.setdefault(each.bound, set()).add(each.target.rpartition(".")[2])
    found = []
    while left:
        left |= originals.pop(name := left.pop(), set())
        for source, node in leads.pop(name, ()):
            if isinstance(node, Function):
                found.append((source, node))
                left |= names_in(node)
            else:
                left |= _handed_on(node)
    return found


def names_in(function: ast.AST) -> set[str]:
    return _names(ast.walk(function))


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    named = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in named}


@functools.lru_cache(4096)
def _handed_on(tree: ast.AST) -> set[str]:
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return _names(node for node in ast.walk(tree) if node not in called)


@functools.lru_cache(4096)
def _definitions(source: Source) -> list[tuple[str, ast.AST]]:
    return list(_defined_in(source.tree, None))


def _defined_in(body: ast.AST, cls: ast.ClassDef | None) -> Iterator[tuple[str, ast.AST]]:
    """Each function and each assigned value, with a name that leads to it."""
    for node in sources.nodes_outside_definitions(body):
        if isinstance(node, ast.ClassDef):
            yield from _defined_in(node, node)
            yield from ((node.name, base) for base in node.bases)
        elif isinstance(node, ast.Lambda):
            yield _ALWAYS, node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, node
            if cls and node.name in ("__init__", "__new__", "__post_init__"):
                yield cls.name, node
            # Python calls special methods, torch calls ``forward``, and a decorator may fill a registry.
            elif (node.name.startswith("__") or node.name == "forward") if cls else node.decorator_list:
                yield _ALWAYS, node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((name, node.value) for each in targets for name in sources.chain_of(each)[-1:])
