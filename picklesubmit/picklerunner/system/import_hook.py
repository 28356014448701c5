"""Running our code when a task imports a module, so that tasks which do not import it pay nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from .shared_disk import log
from .user_modules import is_installed

Adapter = Callable[[ModuleType], None]
# A wrapper is given the module's name. That module is in sys.modules already, but still empty.
ImportWrapper = Callable[[str], AbstractContextManager[object]]


class _Finder(threading.local):
    """It finds nothing itself, but adds steps to the loading of what the other finders find."""

    def __init__(self) -> None:
        # Another finder may ask all the rest too, and so come back to this one.
        self._being_found: set[str] = set()
        # Whether this thread is importing a module of the user's, and whether a library's.
        self._in_users = self._in_library = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name in self._being_found or (name not in _adapters and (self._in_library or not _wrappers)):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        self._being_found.add(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        finally:
            self._being_found.discard(name)
        if spec and spec.loader and (name in _adapters or isinstance(spec.loader, SourceFileLoader)):
            execute, is_library = spec.loader.exec_module, is_installed(spec.origin or "")

            def execute_and_adapt(module: ModuleType) -> None:
                with self._enter_wrappers(name, is_library):
                    execute(module)
                    if module.__name__ == name:  # The loader of an archive serves other modules too.
                        _adapt(module)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec

    def _enter_wrappers(self, name: str, is_library: bool) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if not self._in_library and (is_library or not self._in_users):
            flag = "_in_library" if is_library else "_in_users"
            for wrapper in _wrappers:
                stack.enter_context(wrapper(name))
            setattr(self, flag, True)
            stack.callback(setattr, self, flag, False)
        return stack


_finder = _Finder()
_adapters: dict[str, list[Adapter]] = {}
_wrappers: list[ImportWrapper] = []


def _adapt(module: ModuleType, adapters: Sequence[Adapter] | None = None) -> None:
    """Runs the adapters. A release of the library that lacks something which we wrap must still import."""
    for adapter in adapters or _adapters.get(module.__name__, ()):
        try:
            adapter(module)
        except AttributeError as error:
            log(
                f"picklesubmit: cannot adapt this release of {module.__name__} ({error}), so what the "
                "manual says of that library does not hold. Install a release that it names."
            )


def on_import(adapters: Mapping[str, Adapter]) -> None:
    """Calls each adapter with the module of that name, as soon as it has been imported."""
    for name, adapter in adapters.items():
        _adapters.setdefault(name, []).append(adapter)
        if name in sys.modules:
            _adapt(sys.modules[name], [adapter])
    _install()


def around_imports(wrapper: ImportWrapper) -> None:
    """Runs each import in that context manager, but not the further imports that it leads to.

    A library that a module of the user's imports is wrapped too, since the module may use it at once.
    """
    _wrappers.append(wrapper)
    _install()


def _install() -> None:
    sys.meta_path[:] = [_finder, *(finder for finder in sys.meta_path if finder is not _finder)]
