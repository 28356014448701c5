"""The record of what one task has chosen. It is stored before the call, and every later start uses it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..format import events, records
from ..format.records import Chunks, Record
from ..pickling import pickles
from ..system.shared_disk import is_there, retry_io, retry_write
from .space import Item, keywords_of
from .trials import Point

_SECONDS_FOR_RANK_0 = 600.0
_SECONDS_BETWEEN_LOOKS = 0.1


def of_picks(task: int, point: Point, picks: Mapping[str, float]) -> Chunks:
    """For a dict space. The values stay in the space, so a large one is not stored again for each task."""
    return records.encode(events.CHOICE, task, point=point, picks=picks)


def of_keywords(task: int, point: Point, keywords: Mapping[str, Any], code_from: int) -> Chunks:
    """For a space function, which need not give the same keywords if it is called again."""
    pickler = pickles.Pickler()
    payload = pickler.dump_chunks(dict(keywords))
    facts = {"code_from": code_from} if pickler.by_value else {}
    return records.encode(events.CHOICE, task, payload, point=point, **facts)


def point_of(choice: Record) -> Point:
    return Point(*choice.facts["point"])


def has_other_code(choice: Record, code_from: int) -> bool:
    """Whether its keywords hold functions or classes of the script that a retry has since replaced."""
    return bool(choice.facts.get("code_from", code_from) != code_from)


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


def await_rank_0(path: Path, code_from: int) -> Record:
    deadline = time.monotonic() + _SECONDS_FOR_RANK_0
    while (choice := read(path)) is None or has_other_code(choice, code_from):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank 0 has not chosen the task's arguments in {_SECONDS_FOR_RANK_0:.0f} s.")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return choice
