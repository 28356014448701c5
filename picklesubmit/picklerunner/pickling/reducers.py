"""Recipes for ordinary objects that pickle and cloudpickle refuse, or carry badly."""

from __future__ import annotations

import contextlib
import contextvars
import copyreg
import functools
import importlib
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from .cloudpickle_internals import Recipe, travels_by_value

SCALARS = frozenset({str, bytes, int, float, complex, bool, type(None)})
_WEAK_MAPPINGS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_KEPT_OF_DISPATCHER = ("__module__", "__name__", "__qualname__", "__doc__")
# While a submission is pickled, this gives the recipe of a memory-mapped array. An outcome stores a copy.
for_maps: contextvars.ContextVar[Callable[[object], Recipe | None] | None] = contextvars.ContextVar(
    "for_maps", default=None
)


def slot_names(cls: type) -> list[str]:
    """The ``__slots__`` of a class and its bases, as pickle finds them."""
    return list(copyreg._slotnames(cls))  # type: ignore[attr-defined]


def of_instance(obj: Any) -> Recipe | None:
    """The recipe for an object that holds a lock, a weak reference or no state, or that the script named."""
    cls = type(obj)
    if issubclass(cls, functools.cached_property):
        return cls, (obj.func,), {name: value for name, value in vars(obj).items() if name != "lock"}
    if cls is functools.singledispatchmethod:
        return cls, (obj.func,), {"dispatcher": obj.dispatcher}
    if cls.__module__ == "random" and cls.__name__ == "SystemRandom":
        return cls, ()
    if cls.__name__ == "NewType" and hasattr(obj, "__supertype__") and travels_by_value(obj):
        return cls, (obj.__name__, obj.__supertype__), dict(vars(obj))
    if cls in _WEAK_MAPPINGS:
        return cls, (), None, None, iter(list(obj.items()))
    return None


def is_dispatcher(obj: object) -> bool:
    """Whether ``functools.singledispatch`` made it. A decorator around one only copies its attributes."""
    return (
        type(obj) is types.FunctionType
        and obj.__globals__ is vars(functools)
        and {"registry", "dispatch"} <= vars(obj).keys()
    )


def of_dispatcher(function: Any) -> Recipe:
    state = dict(function.registry), {name: getattr(function, name) for name in _KEPT_OF_DISPATCHER}
    return functools.singledispatch, (function.__wrapped__,), state, None, None, _register


def is_orphan(module: str) -> bool:
    """A module that was loaded from a path may name a package that does not exist, and pickle imports it."""
    return module in sys.modules and module.partition(".")[0] not in sys.modules


def of_orphan(definition: Any) -> Recipe | None:
    module = str(definition.__module__)
    return (_import, (module, definition.__qualname__)) if is_orphan(module) else None


def of_view(obj: Any) -> Recipe | None:
    """A tensor is pickled with the whole storage that it is a view of, so a small view is copied first."""
    with contextlib.suppress(Exception):  # A sparse tensor has no single storage.
        is_view = hasattr(type(obj), "untyped_storage") and not vars(obj)
        if is_view and obj.untyped_storage().nbytes() > obj.numel() * obj.element_size() and obj.is_leaf:
            alone = obj.detach().clone().requires_grad_(obj.requires_grad)
            return alone.__reduce_ex__(5) if type(alone) is type(obj) else None
    return None


def named_in(
    annotations: Mapping[str, Any], namespace: Mapping[str, Any], can_pickle: Callable[[object], bool]
) -> dict[str, object]:
    """What ``typing.get_type_hints`` will look up for annotations that are, or contain, text."""
    texts = (hint if isinstance(hint, str) else repr(hint) for hint in annotations.values())
    spelt = (
        text for text, hint in zip(texts, annotations.values(), strict=True) if text is hint or "'" in text
    )
    found: dict[str, object] = {}
    for name in sorted(set(re.findall(r"(?<![\w.])[^\W\d]\w*", " ".join(spelt))) & namespace.keys()):
        value = namespace[name]
        if isinstance(value, types.ModuleType):
            found[name] = _IfInstalled(value.__name__, "")
        elif isinstance(value, type) and not hasattr(value, "__origin__") and not travels_by_value(value):
            found[name] = _IfInstalled(value.__module__, value.__qualname__)
        elif (isinstance(value, type) or _is_from_typing(value)) and can_pickle(value):
            found[name] = value
    return found


def _is_from_typing(value: object) -> bool:
    return type(value).__module__ in ("typing", "typing_extensions", "types") and not isinstance(
        value, types.SimpleNamespace
    )


class _IfInstalled(typing.NamedTuple):
    """A name that only an annotation uses, so a node that lacks its module can still run the task."""

    module: str
    name: str

    def __reduce__(self) -> Recipe:
        return _import_or_any, tuple(self)


def _import(module: str, name: str) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    return functools.reduce(getattr, filter(None, name.split(".")), importlib.import_module(module))


def _import_or_any(module: str, name: str) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    try:
        return _import(module, name)
    except (ImportError, AttributeError):
        return Any


def _register(dispatcher: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    """Stored pickles name this function: it must stay importable from here."""
    for cls, implementation in state[0].items():
        dispatcher.register(cls, implementation)
    for name, value in state[1].items():
        setattr(dispatcher, name, value)
