"""Warning that a module's file has been edited since this process imported it.

Python does not record when it imported a module. So a file counts as changed if it is not what it was when we
first saw its module, or if its code differs from the functions in memory or from the bytecode that the import
has cached.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import marshal
import os
import sys
import time
import types
from collections.abc import Container, Iterator, Mapping
from importlib.machinery import ModuleSpec
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from ...errors import warn
from ...picklerunner.usercode.frozen import Entry
from ..usercode import pinning
from ..usercode.parsing import parse
from ..usercode.places import Place
from .fingerprint import code_digest

_BYTECODE_HEADER = 16

# Reloading a module gives it a new spec.
_first_seen: dict[str, tuple[ModuleSpec, int]] = {}


def warn_of_changes(files: Mapping[str, Entry], assigned: Container[Place]) -> list[str]:
    """Warn of the edited files, and return them. ``assigned`` has the places that the script assigns to."""
    changed = []
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if type(module) is types.ModuleType else None
        if spec and spec.origin in files and name != "__main__":
            file = files[spec.origin]
            if _first_seen.get(name, (None,))[0] is not spec:
                _first_seen[name] = spec, file.checksum
            rewritten = _first_seen[name][1] != file.checksum and not _reloads_itself()
            if rewritten or (file.mtime_ns > _PROCESS_STARTED and _differs(module, spec)):
                changed.append(spec.origin)
            elif file.mtime_ns > _PROCESS_STARTED and sys.dont_write_bytecode:
                with contextlib.suppress(SyntaxError):  # The tasks that import the file will report it.
                    _warn_of_constants(module, spec.origin, assigned)
    if changed:
        warn(
            f"{', '.join(changed)} changed after this process imported it. "
            "The tasks will run the file as it is now. Reload the module or restart, so that the two agree."
        )
    return changed


def _warn_of_constants(module: types.ModuleType, path: str, assigned: Container[Place]) -> None:
    """Without cached bytecode, an edited constant cannot be told from one that the program has changed."""
    tree = parse(pinning.read(path).content)
    bound = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(
            node.value, ast.Constant | ast.UnaryOp
        ):
            name = getattr(node.targets[0] if isinstance(node, ast.Assign) else node.target, "id", "")
            is_constant = bound.count(name) == 1 and Place(module.__name__, (name,)) not in assigned
            with contextlib.suppress(ValueError, KeyError):  # Not a literal, or the name was deleted.
                if is_constant and repr(ast.literal_eval(node.value)) != repr(vars(module)[name]):
                    warn(
                        f"Either the program has set {name}, or {path} changed after this process imported "
                        "it. The tasks get this process's value. After an edit, reload the module."
                    )


def _reloads_itself() -> bool:
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    return bool(shell and any("autoreload" in name for name in shell.extension_manager.loaded))


def _differs(module: types.ModuleType, spec: ModuleSpec) -> bool:
    if type(spec.loader).__module__.split(".")[0] not in ("_frozen_importlib_external", "importlib"):
        return False  # Another loader may have rewritten the code.
    path = str(spec.origin)
    try:
        whole = compile(parse(pinning.read(path).content), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return True
    on_disk = set(_digests(whole))
    in_memory = (code for code in _functions(vars(module), module.__name__) if code.co_filename == path)
    if any(code_digest(code) not in on_disk for code in in_memory):
        return True
    with contextlib.suppress(OSError, EOFError, ValueError):
        cached = Path(spec.cached or "").read_bytes()
        if cached.startswith(MAGIC_NUMBER) and not sys.dont_write_bytecode:
            return code_digest(marshal.loads(cached[_BYTECODE_HEADER:])) != code_digest(whole)
    return False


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
    """When this process started, or 0 off Linux. An older file cannot have changed since its import."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return 0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time_ns() - int(age * 1e9)


_PROCESS_STARTED = _process_start()
