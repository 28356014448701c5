"""Recording that a task has read another sweep, and telling later whether it would read the same again."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Sequence

from ...picklerunner.dependencies import recorder
from ..state import State
from .snapshots import SweepSnapshot
from .sweep_tracker import SweepTracker

# The parts of a sweep that can be read. The last two are followed by a task's id, or by a row.
WHOLE, TASK, ROW = "whole", "task", "row"


def note(tracker: SweepTracker, kind: str = WHOLE, number: int = 0) -> None:
    """It does nothing outside a task."""
    if (current := recorder.current) is None or not current.is_recording:
        return
    sweep = tracker.folder.path
    if current.has_read_sweep(sweep, WHOLE):
        return
    is_one_of_many = current.has_read_many_parts and tracker.follows_all
    part = WHOLE if kind == WHOLE or is_one_of_many else f"{kind} {number}"

    def describe() -> Sequence[int | None]:
        which, done = _state(tracker.snapshot, part)
        return which, done if tracker.has_refreshed else None  # It has then asked for no outcome.

    current.read_sweep(sweep, part, describe)


def note_loading(tracker: SweepTracker) -> None:
    """For a sweep that was found by its name, which a newer sweep may take over."""
    if recorder.current and recorder.current.is_recording:
        recorder.current.load_sweep(tracker.folder.path)


def has_changed(sweep: SweepSnapshot, part: str, state: Sequence[int | None]) -> bool:
    which, done = _state(sweep, part)
    return which != state[0] or state[1] not in (None, done)


def _state(sweep: SweepSnapshot, part: str) -> tuple[int | None, int | None]:
    """A number that tells which tasks these are and in which submissions they ran, and how many are done."""
    kind, _, number = part.partition(" ")
    if kind == ROW:
        return next(iter(sweep.rows[int(number) : int(number) + 1]), None), None
    if kind == TASK:
        task = int(number)
        return sweep.owners.get(task), task in sweep.owners and sweep.verdict(task).state is State.DONE
    which = zlib.crc32(array("q", [*sweep.rows, *map(sweep.owners.__getitem__, sweep.rows)]))
    return which, sum(
        count for verdict, count in sweep.verdict_counts().items() if verdict.state is State.DONE
    )
