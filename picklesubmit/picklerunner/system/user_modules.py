"""Telling the user's modules from installed ones, without loading lazy ones, and finding values in them."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

# No object belongs to these modules: they hold whatever was last shown or raised, or are the script itself.
OWN_NOTHING = ("builtins", "sys", "__main__", "__mp_main__")
# An attribute's name, or a key or index inside a tuple of one.
Step = str | tuple[Any]

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# For each class of wrapper, the attribute that has its function.
_WRAPPERS: dict[type, str] = dict.fromkeys((types.MethodType, staticmethod, classmethod), "__func__")
_WRAPPERS |= {functools.partial: "func", functools.partialmethod: "func", property: "fget"}


def is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_STANDARD_LIBRARY) or is_third_party(path)


def is_third_party(path: str) -> bool:
    return not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def user_modules() -> dict[str, str]:
    """The file of each imported module that is the user's own source, in the order of their import."""
    return _user_modules(len(sys.modules), next(reversed(sys.modules)))


@functools.lru_cache(1)
def _user_modules(*_: object) -> dict[str, str]:
    """The arguments only tell the cache when a module has been imported."""
    files = {name: namespace_of(module).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str)
        and name.partition(".")[0] not in ("picklesubmit", "cloudpickle", *OWN_NOTHING)
        if not is_installed(file) and not file.endswith((".so", ".pyd", ".pyc"))
    }


def library(name: str) -> Any:
    """The installed module of that name if it has been imported, or else ``None``."""
    return None if name == "__main__" or name in user_modules() else sys.modules.get(name)


def home_of(obj: Any) -> str:
    """The module that defines ``obj``. Unlike ``__module__``, ``functools.wraps`` does not change it."""
    kind = type(obj)
    if kind is types.FunctionType:
        return str(obj.__globals__.get("__name__"))
    if kind in _WRAPPERS:
        return home_of(getattr(obj, _WRAPPERS[kind]))
    return str(getattr(obj if issubclass(kind, type) else kind, "__module__", ""))


def is_users_code(obj: object) -> bool:
    """Whether it is a function or class of the script or of the user's modules, or an instance of one."""
    return (home := home_of(obj)) == "__main__" or home in user_modules()


def forget_user_modules() -> None:
    """The cache cannot tell that a module has been replaced by another of the same name."""
    _user_modules.cache_clear()


def namespace_of(module: object) -> dict[str, Any]:
    """A module's ``__dict__``. The plain look-up would make a lazy module load itself."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def stored_under(module: str, name: str) -> Any:
    """What a dotted name stands for in a module, or ``None``. It imports nothing, and calls no property."""
    found = sys.modules.get(module)
    for step in filter(None, name.split(".")):
        found = (namespace_of(found) or getattr(found, "__dict__", {})).get(step)
    return found


def follow(holder: Any, path: Sequence[Step]) -> Any:
    for step in path:
        if isinstance(step, tuple):
            if isinstance(holder, dict) and step[0] not in holder:  # A defaultdict would add it.
                raise KeyError(step[0])
            holder = holder[step[0]]
        elif isinstance(holder, type) and step in vars(holder):  # This gives a static method as it was set.
            holder = vars(holder)[step]
        else:
            holder = getattr(holder, step)
    return holder
