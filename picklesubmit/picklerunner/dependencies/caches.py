"""Noticing that a module caches a file that it reads, so later packed tasks use the file without a read."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..system import callers
from ..system.user_modules import namespace_of


def watch() -> Callable[[], bool] | None:
    """Returns a test to run when the task ends: has a cache on the present stack gained an entry?"""
    containers: list[Any] = []
    for frame in filter(_is_in_users_module, callers.stack(sys._getframe())):
        code, namespace = frame.f_code, frame.f_globals
        owner = type(frame.f_locals.get("self"))
        if any(_is_cached(holder.get(code.co_name)) for holder in (namespace, vars(owner))):
            return lambda: True
        values = map(namespace.get, code.co_names)
        containers += (value for value in values if issubclass(type(value), dict | list | set))
    sizes = list(map(len, containers))
    return (lambda: list(map(len, containers)) != sizes) if containers else None


def _is_in_users_module(frame: FrameType) -> bool:
    """A function that travels by value has new globals in each task."""
    name = frame.f_globals.get("__name__", "__main__")
    is_users = name != "__main__" and callers.owner_of(frame) is callers.Owner.USER
    return is_users and namespace_of(sys.modules.get(name)) is frame.f_globals


def _is_cached(function: object) -> bool:
    return hasattr(type(function), "cache_info")
