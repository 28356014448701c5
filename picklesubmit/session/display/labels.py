"""The arguments that tell a sweep's tasks apart, as short text for a table or a legend."""

from __future__ import annotations

import contextlib
import functools
import numbers
import random
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

from ...picklerunner.format.layout import SweepFolder
from ...picklerunner.format.records import Record
from ...picklerunner.search.choice import labels_in
from ...picklerunner.search.space import Label
from ..compare.fingerprint import Fingerprints
from ..items import named_arguments
from ..payload.partial_loading import MOST_BYTES_LOADED, FrugalLoader, Unloadable
from ..stages.columns import Reader
from ..store.trust import require_trust
from ..task import Task
from ..tracking.snapshots import SweepSnapshot
from . import table

# So many other tasks are compared with those shown, since the best few may agree in an argument that varies.
_ROWS_SAMPLED = 30

# By argument, and then by the index of each task that has it, the value.
Columns = dict[str, dict[int, Any]]


def columns(sweep: SweepSnapshot) -> Columns:
    """Every task's arguments, with a label for each choice of a search that is not a plain value."""
    found = table.given(table.arguments_of(sweep))
    for index, task in enumerate(sweep.rows):
        if choice := sweep.choice(task):
            for name, label in choice.facts["labels"].items():
                found.setdefault(name, {})[index] = label
    return found


def told_apart(values: dict[int, Any], text_of: Callable[[Any], Label]) -> dict[int, Label]:
    """Each value's text. Objects that differ but have one text, such as two lambdas, are numbered."""
    texts = {index: text_of(value) for index, value in values.items()}
    fingerprints, kinds_by_text = Fingerprints(), defaultdict[Label, dict[bytes, int]](dict)
    places = {}
    for index, value in values.items():
        if not isinstance(value, numbers.Number | str | Unloadable | None):
            with contextlib.suppress(Exception):  # Then the text must do.
                kinds = kinds_by_text[texts[index]]
                places[index] = kinds.setdefault(fingerprints.of(value), len(kinds))
    return texts | {
        index: f"{texts[index]} #{place}"
        for index, place in places.items()
        if len(kinds_by_text[texts[index]]) > 1
    }


def varying(arguments: Columns, count: int) -> dict[str, list[str]]:
    """For each argument that differs between the ``count`` rows, its text in every row.

    A part of a nested argument goes by its last name, if no other has that name.
    """
    texts = {name: told_apart(values, short) for name, values in arguments.items()}
    # A task of a search has no arguments until it starts, which does not make a fixed one vary.
    started = set().union(*texts.values())
    names = [name for name, column in texts.items() if len(set(map(column.get, started))) > 1]
    endings = [name.rpartition(".")[2] for name in names]
    return {
        end if endings.count(end) == 1 else name: [str(texts[name].get(row, "")) for row in range(count)]
        for name, end in zip(names, endings, strict=True)
    }


def of_rows(sweep: SweepSnapshot, indices: Sequence[int]) -> dict[str, list[str]]:
    """``varying`` for a few tasks. It stays quick in a large sweep, and with large arguments."""
    count = len(sweep.rows)
    others = random.Random(0).sample(range(count), min(count, _ROWS_SAMPLED))
    reader = Reader()
    rows = [_small_arguments(sweep, sweep.rows[index], reader) for index in (*indices, *others)]
    return {name: texts[: len(indices)] for name, texts in varying(table.given(rows), len(rows)).items()}


def described(texts_by_name: Mapping[str, list[str]], row: int) -> str:
    return ", ".join(f"{name}={texts[row]}" for name, texts in texts_by_name.items() if texts[row])


def short(value: Any) -> str:
    """An object without a text of its own goes by its type, since its address would seem to vary."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str):
        return value
    if isinstance(value, Unloadable):
        return "…"
    if isinstance(value, Task):
        return f"{value._sweep_tracker.manifest.name}[{value.index}]"
    if name := getattr(value, "__name__", None):
        return str(name)
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return short(value.item())
    text = reprlib.repr(value)
    return type(value).__name__ if text.startswith("<") and not isinstance(value, Enum) else text


def cut(text: str, most: int) -> str:
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _small_arguments(sweep: SweepSnapshot, task: int, reader: Reader) -> table.Row:
    owner = sweep.owner(task)
    if owner.submission.search:
        return labels_in(choice) if (choice := sweep.choice(task)) else {}
    with contextlib.suppress(Exception):  # The numbers are still worth showing.
        if not sweep.is_trusted:
            require_trust(sweep.folder.path)
        if (record := owner.input(task)).payload_size <= MOST_BYTES_LOADED:
            texts = _texts_in(record, sweep.folder, tuple(owner.submission.parameters))
            return table.with_inherited(texts, reader.for_table(sweep, task, {}))
    return {}


@functools.lru_cache(256)
def _texts_in(record: Record, sweep: SweepFolder, parameters: Sequence[str]) -> dict[str, str]:
    """A display asks for the same few tasks several times a second."""
    args, kwargs = FrugalLoader(sweep).load_or_salvage(record)
    arguments = named_arguments(args, kwargs, parameters)
    return {name: short(value) for name, (value,) in table.leaves_of([arguments]).items()}
