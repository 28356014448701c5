"""Which modules the node has to import for the tasks, and where it finds them."""

from __future__ import annotations

import ast
import functools
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from typing import Any

from ...picklerunner.system.user_modules import namespace_of, user_modules
from . import sources
from .sources import Source


def for_their_effect(script: Sequence[Source], needed: Collection[str]) -> Iterator[str]:
    """Modules that the script imports without using them by name, such as a submodule or a plug-in."""
    packages = {name.partition(".")[0] for name in needed}
    used = {name for source in script for name in source.names}
    for imported in itertools.chain.from_iterable(source.imports for source in script):
        package = imported.module.partition(".")[0]
        # After ``from``, the name is mostly not a module but something in one.
        is_member = imported.module not in sys.modules and imported.module == imported.target
        module = imported.module.rpartition(".")[0] if is_member else imported.module
        if (
            module not in sys.modules
            or package in ("__future__", "picklesubmit")
            or _is_being_imported(module)
        ):
            continue
        is_unused = imported.bound not in used and (imported.is_marked or not imported.is_renamed)
        # An installed library can be slow to import, so a mere unused import of one is not enough.
        is_wanted = imported.is_marked or module in user_modules() or package in packages
        if (is_unused and is_wanted) or (imported.module != imported.target and package in packages):
            yield module
    yield from _imported_by_text(script)
    yield from _registering(script, needed)


def _registering(script: Sequence[Source], needed: Collection[str]) -> list[str]:
    """The user's modules that no task names, but whose import registers something with a needed module."""
    imported = reached_from(statement.module for source in script for statement in source.imports)
    left = {
        name: _touched_on_import(sources.of_module(name, file))
        for name, file in user_modules().items()
        if name in imported and name not in needed and not _is_being_imported(name)
    }
    packages = {name.partition(".")[0] for name in needed}
    found: list[str] = []

    def is_in_needed_module(name: str) -> bool:
        if (module := _module_of(name)) in user_modules():
            return module in needed or module in found
        # Nearly every module calls a library or derives from its classes, so only "register" counts there.
        return name.partition(".")[0] in packages and "register" in name.lower()

    while more := [name for name in left if name not in found and any(map(is_in_needed_module, left[name]))]:
        found += more
    return [name for name in left if name in found]


@functools.lru_cache(4096)
def _touched_on_import(source: Source) -> set[str]:
    """The full names of the imported objects that the module subclasses, decorates with, calls or changes."""
    nodes = sources.nodes_outside_definitions(source.tree)
    used: list[ast.AST] = [node.value for node in nodes if isinstance(node, ast.Expr)]
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            used += (*node.bases, *(keyword.value for keyword in node.keywords))
        used += getattr(node, "decorator_list", ())
    used += (
        node
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
    )
    chains = []
    for node in used:
        while isinstance(node, ast.Call):
            node = node.func
        chains.append(sources.chain_of(node))
    starred = [imported.module[:-1] for imported in source.imports if imported.bound == "*"]
    names = {source.in_full(chain) for chain in chains}
    return names | {package + ".".join(chain) for package in starred for chain in chains if chain}


def registered_by(script: Sequence[Source]) -> dict[str, list[str]]:
    """By library, the names that the script seems to register with it. They help to explain a failure."""
    found: dict[str, set[str]] = {}
    for source in script:
        for name, words in _registrations(source):
            if (package := name.partition(".")[0]) not in user_modules():
                found.setdefault(package, set()).update(words)
    return {package: sorted(words) for package, words in found.items()}


@functools.lru_cache(4096)
def _registrations(source: Source) -> list[tuple[str, list[str]]]:
    """Each call or decorator with "regist" in its full name, and the first word of each name it registers."""
    uses: list[tuple[ast.expr, list[object]]] = []
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Call):
            given = [
                *node.args[:1],
                *(keyword.value for keyword in node.keywords if keyword.arg in ("id", "name")),
            ]
            uses.append((node.func, [getattr(part, "value", getattr(part, "id", None)) for part in given]))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            uses += (
                (getattr(decorator, "func", decorator), [node.name]) for decorator in node.decorator_list
            )
    named = ((source.in_full(sources.chain_of(callee)), texts) for callee, texts in uses)
    return [
        (
            name,
            [
                word
                for text in texts
                if isinstance(text, str)
                for word in re.findall(r"\w+", text.rpartition("/")[2])[:1]
            ],
        )
        for name, texts in named
        if "regist" in name.lower()
    ]


def _module_of(name: str) -> str:
    while name and name not in sys.modules:
        name = name.rpartition(".")[0]
    return name


def _is_being_imported(name: str) -> bool:
    """A module that is still being imported is submitting on import, and would do so again on the node."""
    return bool(getattr(namespace_of(sys.modules[name]).get("__spec__"), "_initializing", False))


def _imported_by_text(script: Sequence[Source]) -> Iterator[str]:
    """The user's modules that the script may have imported by ``import_module``, as it does plug-ins."""
    for source in script:
        if {"import_module", "__import__"} & (source.names | source.attributes):
            texts = [word for word in source.words if isinstance(word, str)]
            texts += (imported.module for imported in source.imports if "__path__" in source.attributes)
            packages = {text.partition(".")[0] for text in texts}
            found = (name for name in user_modules() if name.partition(".")[0] in packages)
            yield from (name for name in found if os.path.exists(user_modules()[name]))


def reached_from(names: Iterable[str]) -> set[str]:
    """The loaded modules among ``names``, their packages, and what the user's modules import in turn."""
    found: set[str] = set()
    left = list(names)
    while left:
        if (name := left.pop()) and name not in found:
            found.add(name)
            left.append(name.rpartition(".")[0])
            if file := user_modules().get(name):
                left += (imported.module for imported in sources.of_module(name, file).imports)
    return found & sys.modules.keys()


def not_on_the_path(modules: Sequence[str]) -> dict[str, str]:
    """The files of modules that were loaded from a path, as a test runner does. See ``Facts.files``."""
    files: dict[str, str] = {}
    for name in sorted(modules):
        file, package = os.path.abspath(user_modules()[name]), name.rpartition(".")[0]
        if package in files or _origin(name) != os.path.realpath(file):
            files[name] = file
            while package and package not in modules and _origin(package) is None:
                files[package], package = "", package.rpartition(".")[0]
    return files


def _origin(name: str) -> str | None:
    """Where an import would find the module, or ``None``. A package without a file gives ``""``."""
    package = name.rpartition(".")[0]
    if package and (_origin(package) is None or not hasattr(sys.modules.get(package), "__path__")):
        return None
    path = list(sys.modules[package].__path__) if package else None
    # The node has the finders of editable installs too, but not the finder of a test runner.
    finders: list[Any] = [
        PathFinder,
        *(finder for finder in sys.meta_path if "editable" in repr(finder).lower()),
    ]
    spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
    return spec and (os.path.realpath(spec.origin) if spec.origin else "")
