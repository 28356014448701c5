"""A change that the script has made to a module, and making it again on the node."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from ..pickling import displaced, module_objects
from ..system.user_modules import Step, follow, library
from . import library_settings

How = Literal["assign", "put", "fill", "delete", "register", "bind", "set", "update"]


class Change(NamedTuple):
    """A change is stored as a plain tuple, so that no pickle names this class."""

    module: str
    # The steps from the module to the place. For "set" it is the name of a library's setting.
    path: tuple[Step, ...]
    value: Any
    # assign: as ``=`` does.
    # put, delete: without the holder's own setter, whose effects are changes of their own.
    # fill: give the value's state to the object that is there, which others may hold too.
    # register: add functions to a ``singledispatch`` function.
    # bind: set a ``ContextVar``.
    # set: one of a library's settings.
    # update: add entries to a dict. Only earlier releases store it.
    how: How

    def make(self) -> None:
        if self.how == "set":
            return library_settings.apply(self.module, {self.path[0]: self.value})
        holder, step = follow(sys.modules[self.module], self.path[:-1]), self.path[-1]
        try:
            old = follow(holder, [step])
        except (AttributeError, LookupError):
            return None if self.how == "delete" else _put(holder, step, self.value, self.how)
        if self.how == "register":
            for cls, implementation in self.value.items():
                old.register(cls, implementation)
        elif self.how == "bind":
            old.set(self.value)
        elif self.how == "update" and isinstance(old, dict):
            old.update(self.value)
        elif self.how != "fill" or not _fill(old, self.value):
            if library(self.module):
                displaced.originals.setdefault((self.module, ".".join(map(str, self.path))), old)
            _put(holder, step, self.value, self.how)
        return None


def value_at(module: str, path: Sequence[Step]) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    return follow(importlib.import_module(module), path)


def _put(holder: Any, step: Step, value: object, how: How) -> None:
    if isinstance(step, tuple):
        holder.pop(step[0]) if how == "delete" else holder.__setitem__(step[0], value)
    elif how == "assign":
        setattr(holder, step, value)
    else:
        base: Any = type if isinstance(holder, type) else object
        base.__delattr__(holder, step) if how == "delete" else base.__setattr__(holder, step, value)


def _fill(old: Any, value: Any) -> bool:
    """Returns whether ``old`` has been given the state of ``value``."""
    if type(old) is not type(value) or old is value:
        return old is value
    if is_tensor(old) and old.is_leaf:
        # The tensor is changed in place, since an optimiser may hold it. It stays on the node's device.
        old.data = value.data.to(old.device) if value.is_cpu else value.data
        old.requires_grad_(value.requires_grad)
        return True
    if can_refill := module_objects.can_refill(old):
        module_objects.refill(old, value)
    return can_refill


def is_tensor(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("torch"), "Tensor", ()))


class LeftBehind:
    """Stands in for a changed value that cannot be pickled and that no task seemed to need. Any use raises.

    Stored pickles name this class: it must stay importable from here.
    """

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Pickle and the like probe for these.
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __enter__ = __exit__ = __iter__ = __len__ = __next__ = _refuse
    __contains__ = __getitem__ = __setitem__ = _refuse
