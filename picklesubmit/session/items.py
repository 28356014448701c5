"""From the items of ``args_list`` to calls."""

from __future__ import annotations

import abc
import inspect
import itertools
import math
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized, ValuesView
from dataclasses import dataclass
from typing import Any

from ..errors import OptionError
from ..picklerunner.pickling import lazy_annotations
from ..picklerunner.system import gc_control
from . import frames, memory_watch
from .arguments.item_states import ItemStates

MOST_TASKS = 2_000_000
# A grid may be larger than a sweep, since it can be sampled or submitted in parts.
MOST_POINTS = 5_000_000
# Each point is a dict with a value for every axis. So many take about 1 GB.
MOST_GRID_VALUES = 25_000_000

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Unchanging:
    """A base for an ``args_list`` of ours whose items never change, and so need no copies."""


_HOLD_THEIR_ITEMS = (list, tuple, range, Set, ValuesView, Unchanging)


@dataclass(frozen=True, slots=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Calls(Mapping[int, Call]):
    """The calls by their place in the list. Each is made when asked for, as it is larger than most items."""

    def __init__(self, items: list[Any], search: dict[str, Any] | None = None) -> None:
        """``search`` is as for ``Submission``."""
        self._items, self.search = items, search

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self._items)))

    def __getitem__(self, place: int) -> Call:
        if not 0 <= place < len(self._items):
            raise KeyError(place)
        return Call(*_arguments(self._items[place]))

    def arguments(self, places: Iterable[int]) -> Iterator[Arguments]:
        """The ``args`` and ``kwargs`` of those calls, which is quicker than making the calls."""
        return map(_arguments, map(self._items.__getitem__, places))


class Deferred(abc.ABC):
    """An ``args_list`` that has no items to go through, since its tasks choose their own arguments."""

    @abc.abstractmethod
    def checked_calls(self, fn: Callable[..., Any]) -> Calls: ...


def call(*args: Any, **kwargs: Any) -> Call:
    """An item of ``args_list`` that has both positional and keyword arguments."""
    return Call(args, kwargs)


def grid(**axes: Any) -> list[dict[str, Any]]:
    """Every combination of the axes' values, as keyword items. The last axis varies fastest.

    A string, a mapping or anything that is not iterable is one fixed value.

    Raises:
        OptionError: There are too many combinations: docs/reference/limits.md has the figures.
    """
    values = [_axis(name, axis) for name, axis in axes.items()]
    most = min(MOST_POINTS, MOST_GRID_VALUES // max(1, len(axes)))
    if (points := math.prod(map(len, values))) > most:
        count = f"{points:,}" if points < 10**30 else "over 10**30"
        raise OptionError(
            f"The grid has {count} points, and the limit is {most:,} for {len(axes):,} axes. "
            "Use fewer values, or draw a sample from each axis."
        )
    return [dict(zip(axes, combination, strict=True)) for combination in itertools.product(*values)]


def copied_calls(args_list: Iterable[Any], states: ItemStates) -> list[Call]:
    """The calls as they are now, whatever becomes of their objects."""
    return list(Calls(_items(args_list, states)).values())


def selectors(only: Any) -> list[Any]:
    """What was given as ``only=``, which is one task or the like, or several."""
    # Iterating over a data frame would give the names of its columns.
    if not isinstance(only, Iterable) or isinstance(only, str) or frames.is_frame(only):
        return [only]
    too_many = f"only= has more than {MOST_TASKS:,} entries, or never ends. Give a list of the tasks."
    return _drawn(only, "only=", MOST_TASKS, too_many)


def _items(args_list: Iterable[Any], states: ItemStates | None = None) -> list[Any]:
    too_many = f"args_list has more than {MOST_TASKS:,} items, or never ends. Submit it in parts."
    if frames.is_frame(args_list):
        args_list = _rows(args_list, MOST_TASKS, too_many)
    if not is_collection(args_list):
        advice = "Use ps.grid(**axes) for combinations, or" if isinstance(args_list, Mapping) else "Use"
        raise OptionError(
            f"args_list={reprlib.repr(args_list)} is not a list of items. {advice} [item] for a single task."
        )
    if states is None and (isinstance(args_list, _HOLD_THEIR_ITEMS) or hasattr(args_list, "__array__")):
        return _drawn(args_list, "args_list", MOST_TASKS, too_many)
    # A generator may change an object and yield it again.
    taker = states or ItemStates(may_skip_checks=True)
    taken = _drawn(args_list, "args_list", MOST_TASKS, too_many, taker)
    taker.finish()
    return list(map(taker.copy if states else taker.restore, taken))


def checked_calls(fn: Callable[..., Any], args_list: Iterable[Any]) -> Calls:
    check_function(fn)
    if isinstance(args_list, Deferred):
        return args_list.checked_calls(fn)
    calls = Calls(_items(args_list))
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
    if (signature := _own_signature(fn)) is None:
        return
    checked = set()
    for index, (args, kwargs) in zip(calls, arguments_of(calls), strict=True):
        if (form := (len(args), *kwargs)) in checked:
            continue
        if problem := _misfit(signature, item := calls[index]):
            raise OptionError(
                f"Item {index}, {_spelling(item)}, does not fit {name_of(fn)}{signature}: {problem}. "
                + _advice(signature, item)
            )
        checked.add(form)


def misfit_of_keywords(fn: Callable[..., Any], keywords: Mapping[str, Any]) -> str | None:
    """The function's signature, and why it cannot take these keywords; or None if it can."""
    if (signature := _own_signature(fn)) is None:
        return None
    # A misspelt key leaves a parameter without a value too, but the key is the thing to name.
    item = Call((), dict(keywords))
    problem = _misfit(signature, item, may_lack=True) or _misfit(signature, item)
    return problem and f"{name_of(fn)}{signature}: {problem}"


def arguments_of(calls: Mapping[int, Call]) -> Iterator[Arguments]:
    if isinstance(calls, Calls):
        return calls.arguments(calls)
    return ((task_call.args, task_call.kwargs) for task_call in calls.values())


def positional_parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = _signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


def named_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[str]
) -> dict[str, Any]:
    """``parameters`` are the function's positional ones."""
    named = {
        parameters[place] if place < len(parameters) else f"args[{place}]": value
        for place, value in enumerate(args)
    }
    return named | {f"kwargs.{name}" if name in named else name: value for name, value in kwargs.items()}


def name_of(fn: object) -> str:
    fn = getattr(fn, "func", fn)  # functools.partial
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def _axis(name: str, axis: Any) -> Any:
    too_many = f"The axis {name} has more than {MOST_POINTS:,} values, or never ends. Use fewer."
    if frames.is_frame(axis):
        return _rows(axis, MOST_POINTS, too_many)
    if type(axis) is range and not axis[MOST_POINTS:]:
        return axis
    return _drawn(axis, f"The axis {name}", MOST_POINTS, too_many) if is_collection(axis) else [axis]


def _rows(frame: object, most: int, too_many: str) -> list[dict[str, Any]]:
    if (rows := frames.rows(frame, most)) is None:
        raise OptionError(too_many)
    return rows


def _drawn(
    items: Iterable[Any], what: str, most: int, too_many: str, states: ItemStates | None = None
) -> list[Any]:
    """The items as a list, unless there are too many or they fill the memory with no end in sight."""
    length = _length(items)
    if length is not None and length > most:
        raise OptionError(too_many)

    def spared() -> int:
        return states.doubled_bytes if states else 0

    source = itertools.islice(memory_watch.watched(items, spared) if length is None else items, most + 1)
    try:
        drawn = list(map(states.take, source) if states else source)
    except MemoryError:
        if length is not None:
            raise
        drawn = None
    if drawn is None:
        raise OptionError(
            f"{what} has made more than {memory_watch.MOST_BYTES >> 20} MiB of items, or all that fit, and "
            "may never end. If it does end, pass it as a list; or let each task make or load its own data."
        )
    if len(drawn) > most:
        del drawn  # A notebook keeps the traceback, and with it this frame.
        raise OptionError(too_many)
    return drawn


def _length(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except OverflowError:
        return sys.maxsize
    except (TypeError, NotImplementedError):  # A progress bar or a data loader may not know its length.
        return None


def is_collection(value: object) -> bool:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def _arguments(item: Any) -> Arguments:
    if type(item) is tuple:
        return item, {}
    if type(item) is dict:
        return (), item
    return (item.args, item.kwargs) if isinstance(item, Call) else ((item,), {})


def _signature(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    with gc_control.paused():  # A built-in's signature is parsed from text: see usercode/parsing.py.
        return inspect.signature(fn, follow_wrapped=follow_wrapped, **lazy_annotations.unevaluated())


def _own_signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    try:
        # A decorator may supply arguments, so the wrapped function's signature proves nothing.
        return _signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return None


def _misfit(signature: inspect.Signature, item: Call, *, may_lack: bool = False) -> str | None:
    if not all(isinstance(keyword, str) for keyword in item.kwargs):
        return "keywords must be strings"
    try:
        (signature.bind_partial if may_lack else signature.bind)(*item.args, **item.kwargs)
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
