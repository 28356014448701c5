"""Telling one fit from another, by digests that are the same in each attempt at a task."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import itertools
import re
import sys
import tempfile
import time
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from datetime import date, datetime, timezone
from pathlib import PurePath
from typing import Any, NamedTuple

# Data is only sampled. An object divides this budget of parts among its own parts, level by level.
_ROOM = 1_000_000
_MOST_ITEMS = 256
_MOST_ROWS, _MOST_COLUMNS = 4096, 8
# These attributes are private, depend on the node, or lead away from the fit.
_PASSED_OVER = re.compile(r"_.*|.*workers.*|trainer")
_RECENT_SECONDS = 3600
_MOMENT = re.compile(
    r"(?<!\d)(?:(?P<unix>\d{10})(?:\.\d+|\d{3}|\d{9})?"
    r"|(?P<minute>20\d\d\D?\d\d\D?\d\d\D?\d\d\D?\d\d)(?:\D?\d\d(?:[.,_-]\d{3,6})?)?)(?!\d)"
)


class Identity(NamedTuple):
    """Two fits are the same if either digest is."""

    exact: str
    # This digest leaves out the present time, which a run's name or folder often holds.
    timeless: str

    @classmethod
    def of(cls, facts: Iterable[str]) -> Identity:
        text = re.sub(r" at 0x\w+", "", "\n".join(facts))
        text = re.sub(rf"{re.escape(tempfile.gettempdir())}/tmp\w{{8}}\b", "", text)
        return cls(digest(text), digest(_MOMENT.sub(_unless_recent, text)))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def of_model(trainer: Any, *, is_tuned: bool) -> Iterator[str]:
    """The Tuner changes a model's ``hparams`` and attributes, and each attempt may get other values."""
    model = trainer.lightning_module
    yield repr([type(model).__name__, trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches])
    yield repr(list(model.named_children()))
    for owner in (model, trainer.datamodule):
        yield from _describe(getattr(owner, "hparams_initial", None))
    if not is_tuned:  # A model that saves no hyperparameters mostly keeps its rates as attributes.
        yield from _describe({name: value for name, value in _attributes(model) if isinstance(value, float)})


def of_data(trainer: Any) -> Iterator[str]:
    source = trainer.fit_loop._data_source.instance
    if source is trainer.lightning_module:
        source = {name: value for name, value in _attributes(source) if _is_data(value)}
    return _describe(source)


def of_weights(trainer: Any) -> Iterator[str]:
    """The last layers count too, as the first may be pretrained."""
    parameters = list(trainer.lightning_module.parameters())
    return _describe([*parameters[:4], *parameters[-4:]])


def _is_data(value: object) -> bool:
    data = sys.modules["torch.utils.data"]
    return isinstance(value, data.Dataset | data.DataLoader)


def _attributes(value: object) -> list[tuple[str, Any]]:
    return [pair for pair in getattr(value, "__dict__", {}).items() if not _PASSED_OVER.fullmatch(pair[0])]


def _describe(value: Any, room: int = _ROOM) -> Iterator[str]:
    if value is None or isinstance(value, int | float | str | PurePath | enum.Enum | date | range):
        yield repr(value)
    elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        yield value.__qualname__
    elif isinstance(value, sys.modules["torch"].nn.Module):
        yield repr(value)
    else:
        yield type(value).__name__
        parts: list[Any] = []
        # OmegaConf raises for a value that is missing, and torch for a parameter that has no shape yet.
        with contextlib.suppress(Exception):
            parts += _parts(value)
        for part in parts if room >= len(parts) else ():
            yield from _describe(part, room // max(2, len(parts)))


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch.utils.data"].DataLoader):
        yield from (value.dataset, value.sampler, value.batch_size)
    elif isinstance(value, Mapping):
        for key in _sample(sorted(value, key=str)):
            with contextlib.suppress(Exception):
                yield from () if "workers" in str(key) else (key, value[key])
    elif hasattr(value, "shape"):
        yield _sample_of_array(value)
    elif isinstance(value, set | frozenset):
        yield from _sample(sorted(value, key=repr))
    elif isinstance(value, Sequence):
        yield len(value)
        # Folds may differ in just one index.
        are_indices = isinstance(value, list | tuple) and all(type(item) is int for item in value)
        yield from [repr(value)] if are_indices else _sample(value)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif not isinstance(value, types.ModuleType):
        yield from itertools.chain.from_iterable(sorted(_attributes(value), key=lambda pair: pair[0]))
        yield len(value) if isinstance(value, Sized) else None


def _sample(items: Sequence[Any]) -> Iterator[Any]:
    return (items[place] for place in range(0, len(items), 1 + len(items) // _MOST_ITEMS))


def _sample_of_array(array: Any) -> str:
    """Samples a NumPy array, a torch tensor or a pandas frame."""
    if not array.shape:
        return repr(array.item())
    steps = [1 + array.shape[0] // _MOST_ROWS, 1 + array.shape[-1] // _MOST_COLUMNS]
    middle = [slice(size // 2, size // 2 + 1) for size in array.shape[1:-1]]
    index = (slice(None, None, steps[0]), *middle, slice(None, None, steps[1]))[: len(array.shape)]
    sample = array.iloc[index].to_numpy() if hasattr(array, "iloc") else array[index]
    return repr([tuple(array.shape), sample.tolist()])


def _unless_recent(moment: re.Match[str]) -> str:
    seconds = [float(moment["unix"])] if moment["unix"] else []
    with contextlib.suppress(ValueError):
        minute = datetime.strptime(re.sub(r"\D", "", moment["minute"] or ""), "%Y%m%d%H%M")
        seconds = [minute.timestamp(), minute.replace(tzinfo=timezone.utc).timestamp()]
    return "" if any(0 <= time.time() - second < _RECENT_SECONDS for second in seconds) else moment[0]
