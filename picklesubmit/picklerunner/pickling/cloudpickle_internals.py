"""All that picklesubmit assumes of cloudpickle beyond its public interface.

cloudpickle reduces a function or class that travels by value to a recipe, ``(maker, arguments, state, ...)``.
On loading, the maker creates an empty definition and a state setter fills it. Stored pickles name both, so
cloudpickle keeps their names and arguments. test_cloudpickle_internals.py checks each assumption.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle

FUNCTION_MAKER = "_make_function"
CLASS_MAKER = "_make_skeleton_class"
# Each maker has an argument that cloudpickle does not use. We store the name in the script there.
_PLACE_OF_NAME = {FUNCTION_MAKER: 2, CLASS_MAKER: -1, "_make_skeleton_enum": -1}
MAKERS = frozenset(_PLACE_OF_NAME)
STATE_SETTERS = frozenset({"_class_setstate", "_function_setstate"})

Recipe = tuple[Any, ...]


def is_own_module(name: str) -> bool:
    """Whether makers and state setters come from the module of that name."""
    return name.startswith("cloudpickle")


def travels_by_value(definition: Any) -> bool:
    """Whether a function or class is pickled whole, and not as a name to import."""
    module = definition.__module__
    if module == "__main__" or module not in sys.modules:
        return True
    # ``functools.wraps`` may have given a function of the script another module's name.
    if getattr(definition, "__globals__", {}).get("__name__") == "__main__":
        return True
    return "<" in definition.__qualname__ and module.partition(".")[0] not in sys.stdlib_module_names


def reduce_function(pickler: Any, function: types.FunctionType) -> Recipe:
    """The recipe by value, also for a function that cloudpickle would look up by its name."""
    recipe: Recipe = pickler._dynamic_function_reduce(function)
    return recipe


def with_names(recipe: Recipe, name_in_script: str | None, qualified_name: str) -> Recipe:
    """Adds what a later process needs in order to tell which definition this one was."""
    make, _, *rest = recipe
    maker, arguments = make.__name__, list(recipe[1])
    arguments[_PLACE_OF_NAME[maker]] = name_in_script
    if maker == CLASS_MAKER:
        arguments[3] = {**arguments[3], "__qualname__": qualified_name}
    return make, tuple(arguments), *rest


def has_maker(recipe: Recipe) -> bool:
    """False for the few built-in types that cloudpickle handles in another way."""
    return getattr(recipe[0], "__name__", "") in MAKERS


def stored_name(maker: str, arguments: Sequence[Any]) -> str | None:
    """The name in the script that ``with_names`` put among a maker's arguments."""
    name: str | None = arguments[_PLACE_OF_NAME[maker]]
    return name


def class_attributes(recipe: Recipe) -> dict[str, Any]:
    """The attributes that loading will set on the class. Changing the result changes the recipe."""
    attributes: dict[str, Any] = recipe[2][0]
    return attributes


def function_slots(recipe: Recipe) -> dict[str, Any]:
    """A function's ``__globals__``, ``__annotations__`` and the like. Changing them changes the recipe."""
    slots: dict[str, Any] = recipe[2][1]
    return slots


def attributes_in(state: Any) -> dict[str, Any]:
    """The same as ``class_attributes``, out of what a state setter is given."""
    attributes: dict[str, Any] = state[0]
    return attributes


def metaclass_and_bases(arguments: Sequence[Any]) -> tuple[type, tuple[Any, ...]]:
    return arguments[0], arguments[2]


def live_class(arguments: Sequence[Any]) -> type | None:
    """The live class with this id, if any. The maker would return it too, but only after building another."""
    found: type | None = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(arguments[-2] or "")
    return found


def split_class_id(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The id by which a class's maker finds the live class, and arguments with which it makes a new one."""
    *before, class_id, last = arguments
    return class_id, (*before, None, last)


def forget_class_ids() -> None:
    """Makes later loads create new classes instead of finding the live ones."""
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()


def reduce_code(code: types.CodeType) -> Recipe:
    """Keeps the file's name, which cloudpickle may hide, because a traceback needs it to show the source."""
    make, arguments = cloudpickle.Pickler.dispatch_table[types.CodeType](code)
    return make, tuple(code.co_filename if part == "<dynamic-code>" else part for part in arguments)


def share_namespaces(pickler: Any, namespaces: dict[int, dict[str, Any]]) -> None:
    """Picklers that are given the same ``namespaces`` use one stand-in for the globals of each script."""
    pickler.globals_ref = namespaces
