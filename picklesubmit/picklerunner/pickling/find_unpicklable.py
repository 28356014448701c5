"""Finding and naming the part of an object that cannot be pickled.

A task imports this module only after a failure, when a user's module could shadow any that is not loaded yet.
So it imports nothing that the runner has not.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import pickles
from .reducers import SCALARS

# A step, such as ``.lock`` or ``['model']``, and the object that it leads to.
Part = tuple[str, Any]

_DEEPEST = 1000
_STEPS_AT_EACH_END = 12
_LONGEST_KEY = 60


class Culprit(NamedTuple):
    path: str
    value: object
    error: Exception

    def __str__(self) -> str:
        kind = type(self.value)
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        return f"{self.path}, which is a {name}{' that is nested too deeply' * is_too_deep(self.error)}"


def find_unpicklable(names: Mapping[str, object]) -> Culprit | None:
    """The innermost part that cannot be pickled. Its path begins with one of the ``names``."""
    found: Culprit | None = None
    steps: list[str] = []
    owners: dict[int, object] = {}
    candidates: Iterable[Part] = names.items()
    while len(steps) < _DEEPEST:
        tried = ((step, part, _error_of(part, owners)) for step, part in candidates)
        step, part, error = next((trial for trial in tried if trial[2] is not None), ("", None, None))
        # For a chain that is nested too deeply, the path ends where the chain begins.
        if error is None or (is_too_deep(error) and _repeats(step, part, steps, owners.values())):
            break
        steps.append(step)
        owners[id(part)] = part
        found, candidates = Culprit(path_of(steps), part, error), parts(part)
    return found


def is_too_deep(error: BaseException) -> bool:
    return isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError)


def path_of(steps: Sequence[str]) -> str:
    if len(steps) > 2 * _STEPS_AT_EACH_END:
        steps = [*steps[:_STEPS_AT_EACH_END], " ... ", *steps[-_STEPS_AT_EACH_END:]]
    return "".join(steps)


def parts(value: Any) -> Iterator[Part]:
    """What is pickled along with ``value``, so not what ``__getstate__`` drops or an import gives."""
    with contextlib.suppress(Exception):  # An object that refuses to be taken apart has no parts.
        if type(value) in (dict, list, tuple, set, frozenset):
            yield from contents(value)
        elif isinstance(value, type | types.FunctionType):
            if pickles.Pickler().reducer_override(value) is not NotImplemented:
                yield from _of_class(value) if isinstance(value, type) else _of_function(value)
        elif isinstance(value, types.MethodType):
            yield from ((".__self__", value.__self__), (".__func__", value.__func__))
        elif type(value) is functools.partial:
            yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
            yield from attributes(vars(value))
        elif type(value) not in SCALARS:
            yield from _of_instance(value)


def contents(container: Any) -> Iterator[Part]:
    """The parts of a built-in container."""
    if isinstance(container, dict):
        yield from entries(container.items())
    elif isinstance(container, set | frozenset):
        yield from ((" -> a member", member) for member in container)
    else:
        yield from ((f"[{index}]", part) for index, part in enumerate(container))


def entries(pairs: Iterable[tuple[Any, Any]]) -> Iterator[Part]:
    for key, part in pairs:
        yield " -> a key", key
        yield f"[{_spell(key)}]", part


def attributes(state: Any) -> Iterator[Part]:
    """The parts of an object's state, which is mostly its ``__dict__``, or that and its slots."""
    halves = state if type(state) is tuple and len(state) == 2 else (state,)
    if all(half is None or type(half) is dict for half in halves):
        yield from ((f".{name}", part) for half in halves for name, part in (half or {}).items())
    else:
        yield ".__getstate__()", state


def globals_read(code: types.CodeType) -> Iterator[str]:
    yield from (
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from globals_read(constant)


def _error_of(value: object, owners: Mapping[int, object]) -> Exception | None:
    """The ``owners`` are not pickled, or a part would fail merely for pointing back to one of them."""
    try:
        if type(value) not in SCALARS:
            pickles.ReferringPickler(lambda obj: (0, 0, 0) if id(obj) in owners else None).dump_chunks(value)
    except Exception as error:
        return error
    return None


def _repeats(step: str, part: object, steps: Sequence[str], owners: Iterable[object]) -> bool:
    if type(part).__module__ == "builtins":
        return step in steps
    return any(type(owner) is type(part) for owner in owners)


def _spell(key: object) -> str:
    try:
        text = repr(key)
    except Exception:
        text = "..."
    return text if len(text) <= _LONGEST_KEY else f"{text[:_LONGEST_KEY]}..."


def _of_function(function: types.FunctionType) -> Iterator[Part]:
    code = function.__code__
    for name in dict.fromkeys(globals_read(code)):
        if name in function.__globals__:
            yield f" -> global {name}", function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield f" -> closure variable {name}", cell.cell_contents
    last_first = zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    for name, default in (*last_first, *(function.__kwdefaults__ or {}).items()):
        yield f" -> default of {name}", default
    yield from attributes(vars(function))
    yield ".__annotations__", function.__annotations__


def _of_class(cls: type) -> Iterator[Part]:
    for name, part in vars(cls).items():
        if isinstance(part, staticmethod | classmethod):
            yield f".{name}", part.__func__
        elif name != "_abc_impl" and not isinstance(
            part, types.GetSetDescriptorType | types.MemberDescriptorType
        ):
            yield f".{name}", part
    yield from ((f" -> base class {base.__name__}", base) for base in cls.__bases__)
    yield f" -> metaclass {type(cls).__name__}", type(cls)


def _of_instance(value: Any) -> Iterator[Part]:
    pickler, kind = pickles.Pickler(), type(value)
    recipe = pickler.reducer_override(value)
    if recipe is NotImplemented:
        reduce = pickler.dispatch_table.get(kind)
        recipe = reduce(value) if reduce else value.__reduce_ex__(5)
    if isinstance(recipe, str):  # The object is pickled as a name.
        return
    padded: list[Any] = [*recipe, None, None, None]
    make, arguments, state, items, pairs = padded[:5]
    if isinstance(value, types.ModuleType):
        for argument in arguments:
            yield from attributes(argument) if type(argument) is dict else ()
        return
    yield from attributes(state)
    yield from contents(items or ())
    yield from entries(pairs or ())
    names = {id(part): step for step, part in _held_by(value)}
    for index, argument in enumerate(arguments):
        if argument is not kind:
            yield names.get(id(argument), f".__reduce__()[1][{index}]"), argument
    yield f" -> class {kind.__name__}", kind
    if make is not kind:
        yield ".__reduce__()[0]", make


def _held_by(value: Any) -> Iterator[Part]:
    """The names by which a user may know what an object hands to its constructor."""
    if isinstance(value, tuple):
        yield from contents(value)
    with contextlib.suppress(Exception):
        yield from attributes(vars(value))
    for name in (
        *getattr(type(value), "_fields", ()),
        *getattr(type(value), "__slots__", ()),
        "fget",
        "fset",
    ):
        with contextlib.suppress(Exception):
            yield f".{name}", object.__getattribute__(value, name)
