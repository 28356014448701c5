"""From the items of ``args_list`` to calls."""

from __future__ import annotations

import inspect
import itertools
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import OptionError
from ..picklerunner import hints

MOST_TASKS = 2_000_000


@dataclass(frozen=True, slots=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call(*args: Any, **kwargs: Any) -> Call:
    """An item of ``args_list`` that has both positional and keyword arguments."""
    return Call(args, kwargs)


def grid(**axes: Any) -> list[dict[str, Any]]:
    """Every combination of the axes' values, as keyword items. The last axis varies fastest.

    A string, a mapping or anything that is not iterable is one fixed value.
    """
    values = [axis if _is_collection(axis) else [axis] for axis in axes.values()]
    return [dict(zip(axes, combination, strict=True)) for combination in itertools.product(*values)]


def to_calls(args_list: Iterable[Any]) -> list[Call]:
    if (pandas := sys.modules.get("pandas")) and isinstance(args_list, pandas.DataFrame):
        if not args_list.columns.is_unique:
            raise OptionError("The DataFrame has two columns of one name. Each column must be one keyword.")
        args_list = args_list.to_dict("records")
    if not _is_collection(args_list):
        advice = "Use ps.grid(**axes) for combinations, or" if isinstance(args_list, Mapping) else "Use"
        raise OptionError(
            f"args_list={reprlib.repr(args_list)} is not a list of items. {advice} [item] for a single task."
        )
    calls = [_to_call(item) for item in itertools.islice(args_list, MOST_TASKS + 1)]
    if len(calls) > MOST_TASKS:
        raise OptionError(f"args_list has more than {MOST_TASKS:,} items, or never ends. Submit it in parts.")
    return calls


def checked_calls(fn: Callable[..., Any], args_list: Iterable[Any]) -> dict[int, Call]:
    check_function(fn)
    calls = dict(enumerate(to_calls(args_list)))
    check_calls(fn, calls)
    return calls


def check_function(fn: object) -> None:
    if not callable(fn):
        raise OptionError(f"fn={reprlib.repr(fn)} is not callable. Pass the function, then its arguments.")
    if inspect.iscoroutinefunction(fn):
        raise OptionError(f"{name_of(fn)} is async. Submit a function that calls it with asyncio.run().")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise OptionError(f"{name_of(fn)} is a generator, which cannot be stored. Have it return a list.")


def check_calls(fn: Callable[..., Any], calls: Mapping[int, Call]) -> None:
    """Refuse calls that are sure to raise ``TypeError``."""
    try:
        # A decorator may supply arguments, so the wrapped function's signature proves nothing.
        signature = inspect.signature(fn, follow_wrapped=False, **hints.unevaluated())
    except (TypeError, ValueError):
        return
    checked = set()
    for index, item in calls.items():
        form = (len(item.args), *item.kwargs)
        if form not in checked and (problem := _misfit(signature, item)):
            raise OptionError(
                f"Item {index}, {_spelling(item)}, does not fit {name_of(fn)}{signature}: {problem}. "
                + _advice(signature, item)
            )
        checked.add(form)


def positional_parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn, **hints.unevaluated()).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def name_of(fn: object) -> str:
    fn = getattr(fn, "func", fn)  # functools.partial
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def _is_collection(value: object) -> bool:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def _to_call(item: Any) -> Call:
    if type(item) is tuple:
        return Call(item, {})
    if type(item) is dict:
        return Call((), dict(item))  # A generator may change its dict and yield it again.
    return item if isinstance(item, Call) else Call((item,), {})


def _misfit(signature: inspect.Signature, item: Call) -> str | None:
    if not all(isinstance(keyword, str) for keyword in item.kwargs):
        return "keywords must be strings"
    try:
        signature.bind(*item.args, **item.kwargs)
    except TypeError as error:
        return str(error)
    return None


def _spelling(item: Call) -> str:
    args, kwargs = reprlib.repr(item.args), reprlib.repr(item.kwargs)
    if item.args and item.kwargs:
        return f"call(*{args}, **{kwargs})"
    return kwargs if item.kwargs else args


def _advice(signature: inspect.Signature, item: Call) -> str:
    rule = "A tuple is positional arguments, a dict is keywords, and anything else is one argument."
    if not (item.args and item.kwargs) and not _misfit(signature, Call((None,), {})):
        return f"{rule} To pass the whole item as one argument, write (config,)."
    return rule
