"""The record of what one task has chosen. It is stored before the call, and every later start uses it."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..format import events, records
from ..format.records import Chunks, Record
from ..pickling import pickles
from ..system.shared_disk import is_there, retry_io, retry_write
from .space import Item, Label, keywords_of
from .trials import Point

_SECONDS_FOR_RANK_0 = 600.0
_SECONDS_BETWEEN_LOOKS = 0.1


class Program(NamedTuple):
    """The numbers of two submissions, which tell whether a space function may have been edited."""

    # The submission that stored the task's code.
    code_from: int
    # The submission in which the task last started afresh, because its code or its inputs had changed.
    afresh_since: int


class Chosen(NamedTuple):
    """What a task has made of a trial."""

    keywords: dict[str, Any]
    labels: dict[str, Label]
    # Only for a dict space: see ``Chooser.picks_from``.
    picks: dict[str, float] | None


def encode(task: int, point: Point, chosen: Chosen, program: Program) -> Chunks:
    facts: dict[str, Any] = {"point": point, "labels": chosen.labels}
    if chosen.picks is not None:  # The values stay in the space, so a large one is not stored for each task.
        return records.encode(events.CHOICE, task, picks=chosen.picks, **facts)
    # The keywords are stored, since a space function need not give the same ones if it is called again.
    pickler = pickles.Pickler()
    payload = pickler.dump_chunks(chosen.keywords)
    facts["afresh_since"] = program.afresh_since
    if pickler.by_value:  # The keywords hold functions or classes of the script, which a retry may replace.
        facts["code_from"] = program.code_from
    return records.encode(events.CHOICE, task, payload, **facts)


def point_of(choice: Record) -> Point:
    return Point(*choice.facts["point"])


def labels_in(choice: Record) -> dict[str, Label]:
    """By parameter, a plain value or the text for another. It needs no pickle."""
    return {**point_of(choice).params, **choice.facts["labels"]}


def is_outdated(choice: Record, program: Program) -> bool:
    """Whether today's space function must give the keywords again."""
    return any(choice.facts.get(name, number) != number for name, number in program._asdict().items())


def keywords_in(choice: Record, item: Callable[[], Item], load: Callable[[Record], Any]) -> dict[str, Any]:
    """``item`` gives the task's stored argument, and is called only if that is needed."""
    if choice.payload_size:
        return load(choice)  # type: ignore[no-any-return]
    space = item().definition.space
    assert isinstance(space, dict)
    return keywords_of(space, choice.facts["picks"])


def read(path: Path) -> Record | None:
    """Waits if the folder is unreachable: a second choice would not fit the task's checkpoint."""

    def is_stored() -> bool:
        found = is_there(path)
        path.parents[1].stat()  # This raises if it was only the sweep's folder that was missing.
        return found

    return records.read_first(path, events.CHOICE) if retry_io(is_stored, path.parents[1]) else None


def write(path: Path, choice: Chunks) -> None:
    def write_once() -> None:
        path.parent.mkdir(exist_ok=True)
        records.publish(path, choice)

    retry_write(write_once, path.parents[1])


def await_rank_0(path: Path, program: Program) -> Record:
    deadline = time.monotonic() + _SECONDS_FOR_RANK_0
    while (choice := read(path)) is None or is_outdated(choice, program):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank 0 has not chosen the task's arguments in {_SECONDS_FOR_RANK_0:.0f} s.")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return choice
