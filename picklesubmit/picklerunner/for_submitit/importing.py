"""Adapting submitit at the moment that a task imports it, so that other tasks pay nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "submitit"


class _Finder:
    """It finds nothing itself, but adds a step to the loading of what the other finders find."""

    def __init__(self, adapt: Callable[[ModuleType], None]) -> None:
        self._adapt = adapt

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != PACKAGE:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == PACKAGE:  # The loader of an archive serves other modules too.
                    self._adapt(module)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def on_import(adapt: Callable[[ModuleType], None]) -> None:
    if module := sys.modules.get(PACKAGE):
        adapt(module)
    else:
        sys.meta_path.insert(0, _Finder(adapt))
