"""A script's functions and classes inside stored pickles, set against those that this process has now."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from ..picklerunner.layout import SweepFolder
from ..picklerunner.pickling import Loader
from .fingerprint import Fingerprints

_MAKES_CLASS = ("_make_skeleton_class", "_make_skeleton_enum")


class AsStored(Loader):
    """Makes each class anew from the pickle, even if the class that was pickled still lives here."""

    def __init__(self, sweep: SweepFolder) -> None:
        super().__init__(sweep)
        self._made: dict[str, type] = {}

    def adapt(self, name: str, helper: Callable[..., Any]) -> Callable[..., Any]:
        def make_class(*args: Any) -> type:
            # By this id, cloudpickle would find the live class.
            *recipe, tracking_id, spare = args
            if tracking_id not in self._made:
                self._made[tracking_id] = helper(*recipe, None, spare)
            return self._made[tracking_id]

        return make_class if name in _MAKES_CLASS else super().adapt(name, helper)


class AsOfToday(Loader):
    """Puts today's class or function in the place of each stored one of the same name."""

    def __init__(self, sweep: SweepFolder, fn: Callable[..., Any]) -> None:
        super().__init__(sweep)
        reached = Fingerprints()
        reached.of(fn)
        self._today: dict[str, Any] = {**in_script(), **reached.defined}

    def adapt(self, name: str, helper: Callable[..., Any]) -> Callable[..., Any]:
        usual = super().adapt(name, helper)

        def make_class(*args: Any) -> Any:
            today = self._today.get(args[1])
            return today if isinstance(today, type) else usual(*args)

        def make_function(code: types.CodeType, namespace: dict[str, Any], *rest: Any) -> Any:
            # Before Python 3.11 a method cannot be told from a function here, but it has a "self".
            name = getattr(code, "co_qualname", "" if "self" in code.co_varnames[:1] else code.co_name)
            today = self._today.get(name) if namespace.get("__name__") == "__main__" else None
            return today if isinstance(today, types.FunctionType) else usual(code, namespace, *rest)

        def set_state(obj: Any, state: Any) -> None:
            if not any(obj is today for today in self._today.values()):
                usual(obj, state)

        if name in ("_class_setstate", "_function_setstate"):
            return set_state
        if name == "_make_function":
            return make_function
        return make_class if name in _MAKES_CLASS else usual


def in_script() -> dict[str, Any]:
    """The functions and classes that the script or notebook has defined."""
    return {
        name: value
        for name, value in list(vars(sys.modules["__main__"]).items())
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"
    }


def differences(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
    """A name that only one side has comes with a change to whatever uses it."""
    return [name for name, digest in new.items() if old.get(name, digest) != digest]
