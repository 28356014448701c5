"""Reading the source of a script, a cell or a module to find what it imports and assigns."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...picklerunner.system.user_modules import Step, is_installed, user_modules
from . import pinning
from .parsing import parse

# The names in an expression such as ``knobs.CONFIG.rate``.
Chain = tuple[str, ...]

NOT_CONSTANT = object()
_DEFERRED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Import(NamedTuple):
    # The name that the statement binds, and the full dotted name of the object that it binds it to.
    bound: str
    target: str
    # The imported module. After ``from`` this includes the imported name, which may be a submodule.
    module: str
    is_renamed: bool
    # The statement has a noqa comment, as most imports do that are there only for their side effect.
    is_marked: bool
    line: int


class Assignment(NamedTuple):
    """``knobs.OPTIONS["device"] = "cpu"`` has the root "knobs", and a path of an attribute and a key."""

    root: str
    path: tuple[Step, ...]
    # False if a key is computed. The path then ends before that key.
    is_exact: bool
    constant: object
    line: int
    # The statement is at the top level, so we take it to have run.
    is_certain: bool
    is_in_function: bool


class Source:
    def __init__(self, text: str | bytes, package: str = "") -> None:
        self.tree = ast.Module([], [])
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            self.tree = parse(text)
        nodes = list(ast.walk(self.tree))
        lines = (text if isinstance(text, str) else text.decode(errors="replace")).split("\n")
        self.imports = [imported for node in nodes for imported in _imports(node, package, lines)]
        self.names = {node.id for node in nodes if isinstance(node, ast.Name)}
        self.attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        self.words = {node.value for node in nodes if isinstance(node, ast.Constant)}

    @functools.cached_property
    def assignments(self) -> list[Assignment]:
        functions = [node for node in ast.walk(self.tree) if isinstance(node, _DEFERRED)]
        deferred = {node for function in functions for node in ast.walk(function)}
        certain, found = set(self.tree.body), []
        for statement in ast.walk(self.tree):
            node = _without_setattr(statement)
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
                is_constant = isinstance(node.value, ast.Constant) and not isinstance(node, ast.AugAssign)
                constant = getattr(node.value, "value", None) if is_constant else NOT_CONSTANT
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                        if (place := _path_of(part)) and not isinstance(part, ast.Name):
                            found.append(
                                Assignment(
                                    *place, constant, node.lineno, statement in certain, statement in deferred
                                )
                            )
        return found

    @functools.cached_property
    def _targets(self) -> dict[str, str]:
        return {imported.bound: imported.target for imported in self.imports}

    def in_full(self, chain: Chain) -> str:
        """``np.random.seed`` gives "numpy.random.seed". A chain whose first name is not imported gives ""."""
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
    """The user's modules on the call stack. A test or a driver module sets things up as a script does."""
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return [of_module(name, user_modules()[name]) for name in dict.fromkeys(names) if name in user_modules()]


def nodes_outside_definitions(node: ast.AST) -> list[ast.AST]:
    """The nodes below ``node``, except those inside functions, classes and a module's main block."""
    found: list[ast.AST] = []
    left = list(ast.iter_child_nodes(node))[::-1]
    while left:
        found.append(child := left.pop())
        if isinstance(child, ast.If) and _is_main_guard(child.test):
            left += child.orelse[::-1]
        elif not isinstance(child, (*_DEFERRED, ast.ClassDef)):
            left += list(ast.iter_child_nodes(child))[::-1]
    return found


def _is_main_guard(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and ast.unparse(test) == "__name__ == '__main__'"


def _without_setattr(node: ast.AST) -> ast.AST:
    """``setattr(knobs, "RATE", 1)`` gives the assignment that it stands for."""
    match node:
        case ast.Expr(ast.Call(ast.Name("setattr"), [holder, ast.Constant(str(name)), value])):
            return ast.Assign([ast.Attribute(holder, name)], value, lineno=node.lineno)
    return node


def _path_of(node: ast.expr) -> tuple[str, tuple[Step, ...], bool] | None:
    """The first three fields of an ``Assignment``."""
    if isinstance(node, ast.Name):
        return node.id, (), True
    if not isinstance(node, ast.Attribute | ast.Subscript) or not (before := _path_of(node.value)):
        return None
    root, path, is_exact = before
    if is_exact and isinstance(node, ast.Attribute):
        return root, (*path, node.attr), True
    if is_exact and isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return root, (*path, (node.slice.value,)), True
    return root, path, False


def chain_of(node: ast.AST) -> Chain:
    """The names in the expression up to its first subscript. Empty unless it begins with a name."""
    root, path, _ = (isinstance(node, ast.expr) and _path_of(node)) or ("", (), False)
    return (root, *map(str, itertools.takewhile(lambda step: isinstance(step, str), path))) if root else ()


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
