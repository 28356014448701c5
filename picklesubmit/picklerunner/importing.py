"""Adapting a library at the moment that a task imports it, so that other tasks pay nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .shared_disk import log

Adapters = Mapping[str, Callable[[ModuleType], None]]


class _Finder:
    """It finds nothing itself, but adds a step to the loading of what the other finders find."""

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        # Another finder may ask all the rest too, and so come back to this one.
        self._under_way: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._adapters or name in self._under_way:
            return None
        others = (each for each in sys.meta_path if each is not self)
        self._under_way.add(name)
        try:
            spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        finally:
            self._under_way.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # The loader of an archive serves other modules too.
                    _adapt(module, self._adapters)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def _adapt(module: ModuleType, adapters: Adapters) -> None:
    """A release that lacks something which we wrap must still import."""
    try:
        adapters[module.__name__](module)
    except AttributeError as error:
        log(
            f"picklesubmit: cannot adapt this release of {module.__name__} ({error}), so it may misread its "
            "job and miss the warning before the time limit. The manual names the release that is tested."
        )


def on_import(adapters: Adapters) -> None:
    """Calls each adapter with the module of that name, as soon as it has been imported."""
    for name in adapters.keys() & sys.modules.keys():
        _adapt(sys.modules[name], adapters)
    sys.meta_path.insert(0, _Finder(adapters))
