"""Pickling by name the objects that belong to a module, so that the receiver uses its own and not a copy.

A copy of a sentinel fails ``is``, a copy of a global generator repeats its numbers, and a copy of a
singleton is cut off from its library. Data always travels by value.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import dis
import importlib
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle

from ..system.user_modules import OWN_NOTHING, forget_user_modules, namespace_of, stored_under, user_modules
from ..usercode.random_streams import is_random_generator
from . import reducers
from .cloudpickle_internals import Recipe, travels_by_value

# A module's name, and the object's name in it, which has dots for an attribute of a class.
FullName = tuple[str, str]

_CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, collections.defaultdict, dict, list, set)
_REFILLABLE = (object, types.SimpleNamespace, *_CONTAINERS)


class StandIn:
    """A placeholder that is pickled by the given recipe."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Recipe:
        return self._recipe


class ModuleObjects:
    """Decides which objects travel by name, either in one submission or in outcomes."""

    def __init__(self, *, is_submission: bool) -> None:
        # Names whose values come from the pickle that is being made, so that pickle cannot refer to them.
        self.left_out: set[FullName] = set()
        # By the id of an argument's copy, the object that it was made from.
        self.originals: Mapping[int, object] = {}
        # A stored outcome must keep its state, so it never becomes an object that differs from it.
        self._is_submission = is_submission
        self._indices: dict[str | None, dict[int, FullName]] = {}
        self._in_classes: dict[int, FullName] = {}
        self._stand_ins: dict[int, StandIn] = {}
        self._module_count = 0
        self._being_tested: set[int] = set()

    def reduce(self, obj: object, dump: Callable[[object], object]) -> Recipe | None:
        """``None`` for an object that travels as usual. ``dump`` pickles an object, to see whether it can."""
        if (place := self._name_of(self.originals.get(id(obj), obj))) is None:
            script = list(vars(sys.modules["__main__"]).items()) if type(obj) is object else []
            return next(((_sentinel_of_script, (name,)) for name, value in script if value is obj), None)
        if not place[1]:  # The object has taken a module's place in sys.modules.
            return importlib.import_module, (place[0],)
        if travels_by_value(type(obj)) or _travels_by_name(obj):
            return None
        if self._is_submission and self._must_be_the_nodes(obj, place, dump):
            return _own, (*place, type(obj).__name__)
        if (
            self._is_submission
            and place[0] in user_modules()
            and (recipe := self._with_its_state(obj, place))
        ):
            return recipe
        return _with_a_copy_to_compare(obj, place)

    def library_name_of(self, obj: object) -> FullName | None:
        """The name under which an installed module holds the object, if one does."""
        place = self._name_of(obj)
        return place if place and place[0] not in user_modules() else None

    def _name_of(self, obj: object) -> FullName | None:
        """The name under which a module holds the object, if that name may stand for it."""
        cls = type(obj)
        if cls.__module__ == "builtins" and cls is not object:
            return None
        is_widely_held = cls is object or (self._is_submission and is_random_generator(obj))
        place = self._index(None if is_widely_held else str(cls.__module__)).get(id(obj))
        if place is None or id(obj) in self._being_tested or stored_under(*place) is not obj:
            return None
        return None if self._is_left_out(place) else place

    def _is_left_out(self, place: FullName) -> bool:
        return (place[0], place[1].partition(".")[0]) in self.left_out

    def _must_be_the_nodes(self, obj: object, place: FullName, dump: Callable[[object], object]) -> bool:
        """True for a module's generator, a library's singleton, and an object that cannot be pickled."""
        is_of_user = place[0] in user_modules()
        return (
            (is_random_generator(obj) and (is_of_user or not _is_assigned_later(*place)))
            or (not is_of_user and _is_singleton(obj, place) and not _with_a_copy_to_compare(obj, place))
            or not self._can_pickle(obj, dump)
        )

    def for_global(self, value: object) -> object:
        """What to pickle in place of a function's global."""
        if not self._is_submission or isinstance(value, type | types.FunctionType | types.ModuleType):
            return value
        if id(value) not in self._stand_ins:
            if not (recipe := self._of_global(value)):
                return value
            self._stand_ins[id(value)] = StandIn(recipe)
        return self._stand_ins[id(value)]

    def _of_global(self, value: object) -> Recipe | None:
        if type(value) in (dict, list, set):  # Pickle does not ask how to reduce a built-in container.
            place = self._index("").get(id(value))
            is_users = place and place[0] in user_modules() and not self._is_left_out(place)
            return self._with_its_state(value, place) if place and is_users else None
        # After ``from library import logger``, a task must act on the library's own object.
        place = self.library_name_of(value)
        if place and place[1] and _is_singleton(value, place) and _with_a_copy_to_compare(value, place):
            is_named = travels_by_value(type(value)) or _travels_by_name(value)
            return None if is_named else (_own, (*place, type(value).__name__))
        return None

    def _with_its_state(self, obj: object, place: FullName) -> Recipe | None:
        """A task may change a module's config, and the module's own functions must then see that."""
        with contextlib.suppress(Exception):
            if can_refill(obj) and (duplicate := copy.copy(obj)) is not obj and not _leads_back(obj):
                return _own_refilled, (*place, duplicate)
        return None

    def _can_pickle(self, obj: object, dump: Callable[[object], object]) -> bool:
        self._being_tested.add(id(obj))
        try:
            dump(obj)
        except Exception:
            return False
        finally:
            self._being_tested.discard(id(obj))
        return True

    def _index(self, home: str | None) -> dict[int, FullName]:
        """By id, the names in the user's modules, ``home`` and its parents; or with None, in all modules."""
        if self._module_count != len(sys.modules):
            self._module_count, self._indices, self._in_classes = len(sys.modules), {}, {}
        if home not in self._indices:
            modules, users = dict(sys.modules), user_modules()
            libraries = [name for name in modules if home is None or f"{home}.".startswith(f"{name}.")]
            # Later entries win: a library's name over the user's, a short one over a long one.
            names = [*reversed(users), *sorted(set(libraries) - users.keys(), key=len, reverse=True)]
            self._in_classes = self._in_classes or {
                id(value): (name, path)
                for name in users
                for path, value in _class_attributes(name, namespace_of(modules.get(name)))
            }
            index = self._indices[home] = self._in_classes | {
                id(value): (name, attribute)
                for name in names
                if name not in OWN_NOTHING
                for attribute, value in reversed(list(namespace_of(modules.get(name)).items()))
            }
            # Some libraries put an object of their own in a module's place.
            index.update(
                (id(module), (name, "")) for name, module in modules.items() if name not in OWN_NOTHING
            )
        return self._indices[home]


class Node:
    """State that only a process which runs tasks has. Elsewhere, loading a pickle must not change modules."""

    # The places whose objects get the submitted state for each task.
    refilled: set[FullName] | None = None


_FOR_OUTCOMES = ModuleObjects(is_submission=False)
current: contextvars.ContextVar[ModuleObjects] = contextvars.ContextVar("objects", default=_FOR_OUTCOMES)
_originals: contextvars.ContextVar[Mapping[int, object] | None] = contextvars.ContextVar(
    "originals", default=None
)


@contextlib.contextmanager
def submitting() -> Iterator[ModuleObjects]:
    """What is pickled in this block is a task's input."""
    forget_user_modules()
    token = current.set(objects := ModuleObjects(is_submission=True))
    objects.originals = _originals.get() or {}
    try:
        yield objects
    finally:
        current.reset(token)


@contextlib.contextmanager
def with_originals(originals: Mapping[int, object]) -> Iterator[None]:
    """For a submission whose arguments are copies: see ``ModuleObjects.originals``."""
    token = _originals.set(originals)
    try:
        yield
    finally:
        _originals.reset(token)


def _class_attributes(
    module: str, namespace: Mapping[str, Any], at: str = ""
) -> Iterator[tuple[str, object]]:
    """The values in the classes that the module defines, with their dotted names."""
    for name, value in list(namespace.items()):
        if issubclass(type(value), type):
            if (value.__module__, value.__qualname__) == (module, f"{at}{name}"):
                yield from _class_attributes(module, vars(value), f"{at}{name}.")
        elif at and not name.startswith("__") and not hasattr(type(value), "__get__"):
            yield at + name, value


def _imported(module: str, name: str) -> Any:
    found: Any = importlib.import_module(module)
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    return found


def _with_a_copy_to_compare(obj: object, place: FullName) -> Recipe | None:
    """The receiver takes its own object if that equals the copy, so that a sentinel passes ``is``."""
    cls = type(obj)
    is_data = hasattr(cls, "__len__") or (
        place[0] in user_modules() and cls.__module__ not in (*user_modules(), "builtins")
    )
    with contextlib.suppress(Exception):
        if not is_data and (duplicate := copy.copy(obj)) is not obj and _state_of(duplicate):
            return _own_if_equal, (*place, duplicate)
    return None


def _travels_by_name(obj: object) -> bool:
    """Whether the object pickles itself by name. Its library keeps that name stable, unlike one we find."""
    with contextlib.suppress(Exception):
        return isinstance(obj.__reduce_ex__(5), str) or copy.copy(obj) is obj
    return False


def _is_singleton(obj: object, place: FullName) -> bool:
    is_data = isinstance(obj, dict | list | set | tuple) or hasattr(obj, "__dataclass_fields__")
    # A mapping that checks what is put into it, such as one of settings, is more than its content.
    is_watched = isinstance(getattr(type(obj), "__setitem__", None), types.FunctionType)
    return (is_watched or not is_data) and not _is_assigned_later(*place)


def _is_assigned_later(module: str, name: str) -> bool:
    """Whether a function of the module can assign the name, which may then hold the user's own object."""
    codes = (
        v.__code__ for v in list(namespace_of(sys.modules[module]).values()) if type(v) is types.FunctionType
    )
    steps = (step for code in codes if name in code.co_names for step in dis.get_instructions(code))
    return any((step.opname, step.argval) == ("STORE_GLOBAL", name) for step in steps)


def _state_of(obj: object) -> bytes:
    """A pickle that does not depend on which parts are shared. It raises for an object with a cycle."""
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True
    pickler.dump(obj)
    return file.getvalue()


def has_only_identity(obj: object) -> bool:
    """Whether it is equal to nothing but itself."""
    cls: Any = type(obj)
    return cls.__eq__ is object.__eq__


def can_refill(obj: object) -> bool:
    """Whether all of its state is in its attributes, and in its items if it is a built-in container."""
    native = next(cls for cls in type(obj).__mro__ if cls in _REFILLABLE or _is_native(cls))
    # An array or a frame keeps links to itself, and is too large to look through.
    return native in _REFILLABLE and type(obj) is not object and not hasattr(type(obj), "__array__")


def _is_native(cls: type) -> bool:
    """A class that is written in C may have state that no attribute shows."""
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _leads_back(obj: object) -> bool:
    """Whether a part refers back to the object, which then cannot be rebuilt from a copy of itself."""
    met = []

    class Search(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> int | None:
            met.extend([part] if part is obj else [])
            return 0 if part is obj else None

    with open(os.devnull, "wb") as nowhere:
        Search(nowhere, 5).dump(copy.copy(obj))
    return bool(met)


def _own(module: str, name: str, class_name: str) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    found = _imported(module, name)
    if type(found).__name__ != class_name:
        raise pickle.UnpicklingError(
            f"{module}.{name} was a {class_name} at submission, but importing {module} does not make it one. "
            "Set it up inside the function"
        )
    return found


def _sentinel_of_script(name: str) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    script = vars(sys.modules["__main__"])
    # On a node the sentinel is stored under its name, so that a result can refer to it in turn.
    found = script.get(name) if Node.refilled is None else script.setdefault(name, object())
    return found if type(found) is object else object()


def _own_if_equal(module: str, name: str, duplicate: object) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    with contextlib.suppress(Exception):
        if _state_of(found := _imported(module, name)) == _state_of(duplicate):
            return found
    return duplicate


def _own_refilled(module: str, name: str, duplicate: Any) -> object:
    """Stored pickles name this function: it must stay importable from here."""
    if Node.refilled is None:
        return _own_if_equal(module, name, duplicate)
    # No task assigns to this object, so if the node's own differs, leave it alone. It may hold this node's
    # device.
    if (module, name) not in Node.refilled and _own_if_equal(module, name, duplicate) is duplicate:
        return duplicate
    if type(own := _imported(module, name)) is not type(duplicate):
        return duplicate
    Node.refilled.add((module, name))
    refill(own, duplicate)
    return own


def refill(own: Any, duplicate: Any) -> None:
    """Give an object the state of another of its class."""
    if hasattr(own, "__dict__"):
        attributes = dict(vars(duplicate))
        vars(own).clear()
        vars(own).update(attributes)
    for slot in reducers.slot_names(type(own)):
        with contextlib.suppress(AttributeError):
            object.__setattr__(own, slot, object.__getattribute__(duplicate, slot))
    # The built-in methods are called, because a frozen config would refuse its own.
    if kind := next((cls for cls in _CONTAINERS if isinstance(own, cls)), None):
        kind.clear(own)
        if isinstance(own, dict):
            for key, value in kind.items(duplicate):
                kind.__setitem__(own, key, value)
        else:
            (kind.extend if kind is list else kind.update)(own, duplicate)
