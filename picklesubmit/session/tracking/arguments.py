"""A task's arguments: those that were submitted, or in a search those that the task has chosen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...picklerunner.format.records import Record
from ...picklerunner.search.choice import keywords_in
from ..items import Arguments, named_arguments
from .snapshots import SweepSnapshot


def by_name(sweep: SweepSnapshot, task: int, load_record: Callable[[Record], Any]) -> dict[str, Any]:
    return named_arguments(*load(sweep, task, load_record), sweep.owner(task).submission.parameters)


def load(sweep: SweepSnapshot, task: int, load_record: Callable[[Record], Any]) -> Arguments:
    """A task of a search has none until it has started."""
    owner = sweep.owner(task)
    if not owner.submission.search:
        return load_record(owner.input(task))  # type: ignore[no-any-return]
    if (choice := sweep.choice(task)) is None:
        return (), {}
    return (), keywords_in(choice, lambda: load_record(owner.input(task))[0][0], load_record)
