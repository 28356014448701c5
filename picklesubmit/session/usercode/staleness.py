"""Noticing that a module's file is no longer what this process imported.

Python does not record when it imported a module. So a file counts as changed if it is not what it was when we
first saw its module, or if what it defines differs from what is in memory.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import sys
import time
import types
from collections.abc import Container, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from ...errors import warn
from ...picklerunner.frozen import Entry
from . import pinning
from .fingerprint import code_digest
from .parsing import parse

# Reloading a module gives it a new spec.
_first_seen: dict[str, tuple[ModuleSpec, int]] = {}


def warn_of_changes(files: Mapping[str, Entry], edited: Container[tuple[str, tuple[str, ...]]]) -> list[str]:
    """Returns the files that have changed. ``edited`` has the places that the script itself changes."""
    changed = []
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if type(module) is types.ModuleType else None
        if spec and spec.origin in files and name != "__main__":
            file = files[spec.origin]
            if _first_seen.get(name, (None,))[0] is not spec:
                _first_seen[name] = spec, file.checksum
            rewritten = _first_seen[name][1] != file.checksum and not _reloads_itself()
            if rewritten or (file.mtime_ns > _PROCESS_STARTED and _differs(module, spec.origin, edited)):
                changed.append(spec.origin)
    if changed:
        warn(
            f"{', '.join(changed)} changed after this process imported it, on disk or in memory. "
            "The tasks will run the file as it is now. Reload the module or restart, so that the two agree."
        )
    return changed


def _reloads_itself() -> bool:
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    return bool(shell and any("autoreload" in name for name in shell.extension_manager.loaded))


def _differs(module: types.ModuleType, path: str, edited: Container[tuple[str, tuple[str, ...]]]) -> bool:
    if type(module.__loader__).__module__.split(".")[0] not in ("_frozen_importlib_external", "importlib"):
        return False  # Another loader may have rewritten the code.
    try:
        tree = parse(pinning.read(path).content)
        on_disk = set(_digests(compile(tree, path, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return True
    in_memory = (code for code in _functions(vars(module), module.__name__) if code.co_filename == path)
    if any(code_digest(code) not in on_disk for code in in_memory):
        return True
    literals = _literals(
        tree, {k: v for k, v in vars(module).items() if (module.__name__, (k,)) not in edited}
    )
    return any(repr(in_memory) != repr(in_file) for in_memory, in_file in literals)


def _literals(tree: ast.Module, namespace: Mapping[str, Any]) -> Iterator[tuple[object, object]]:
    """Pairs of the value in memory and the one that the file spells out, for variables and defaults."""
    # A literal is sure to be a name's value only if the name is bound once.
    bindings = [
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    for node in tree.body:
        with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError):  # It is not a literal.
            if isinstance(node, ast.FunctionDef) and not node.decorator_list and node.name not in bindings:
                yield (
                    namespace[node.name].__defaults__ or (),
                    tuple(map(ast.literal_eval, node.args.defaults)),
                )
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                value = ast.literal_eval(node.value)
                # An empty container is skipped, since the program probably fills it.
                if (
                    isinstance(target, ast.Name)
                    and bindings.count(target.id) == 1
                    and value not in ({}, [], set())
                ):
                    yield namespace[target.id], value


def _digests(code: types.CodeType) -> Iterator[bytes]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield code_digest(constant)
            yield from _digests(constant)


def _functions(
    namespace: Mapping[str, object], module: str, nested: bool = False
) -> Iterator[types.CodeType]:
    for value in list(namespace.values()):
        if isinstance(value, types.FunctionType):
            yield getattr(inspect.unwrap(value), "__code__", value.__code__)
        elif isinstance(value, type) and value.__module__ == module and not nested:
            yield from _functions(vars(value), module, nested=True)


def _process_start() -> int:
    """Files older than this cannot have changed since their import. It is known only on Linux."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return 0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time_ns() - int(age * 1e9)


_PROCESS_STARTED = _process_start()
