"""Pickling a library's function or class that the script has monkey-patched, and the patch may call."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from ..system.user_modules import follow, is_users_code, library
from .cloudpickle_internals import Recipe

# What patches have displaced, by module and qualified name.
originals: dict[tuple[str, str], object] = {}


def reduce(obj: Any) -> Recipe | None:
    """Returns None unless a patch has displaced ``obj``."""
    try:
        module, name = obj.__module__, obj.__qualname__
        present = follow(library(module), name.split("."))
    except Exception:
        return None
    is_patch = is_users_code(present) or type(present) is functools.partial
    if present is obj or is_users_code(obj) or not is_patch or hasattr(obj, "__func__"):
        return None
    originals[module, name] = obj
    return original, (module, name)


def original(module: str, name: str) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    importlib.import_module(module)
    if (module, name) in originals:
        return originals[module, name]
    return functools.reduce(getattr, name.split("."), sys.modules[module])
