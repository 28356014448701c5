"""ASHA without a server: tasks compare themselves at set steps, the rungs, through files in the folder.

A task adds a file with its own entry, reads all files of that rung, and replaces them with one that has every
entry. A file never changes and goes only after its entries are in another, so no lock is needed, no entry is
lost, and a cache cannot serve an old content.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import events, records
from .layout import SweepFolder

_MOST_LISTINGS = 20


class Rule(NamedTuple):
    """The settings of ``picklesubmit.ASHA``."""

    metric: str
    mode: str
    first_step: int
    factor: int

    def rung_of(self, step: int) -> int | None:
        """The highest rung that a task at this step has reached."""
        if step < (rung := self.first_step):
            return None
        while rung * self.factor <= step:
            rung *= self.factor
        return rung

    def lets_go_on(self, value: float, values: Sequence[float]) -> bool:
        """``values`` are those of all tasks at the rung, with this one. A tie counts in its favour."""
        better = sum(other < value if self.mode == "min" else other > value for other in values)
        is_nan = value != value
        return not is_nan and better < max(1, len(values) // self.factor)


class Entry(NamedTuple):
    """A task's first report at or after a rung."""

    task: int
    step: int
    time: float
    value: float


def enter(sweep: SweepFolder, rule: Rule, rung: int, own: Entry, given: Iterable[Sequence[Any]]) -> bool:
    """Add the entry, and return whether the task goes on. ``given`` are entries that no file has.

    Raises:
        OSError: The rung cannot be read in full, so nothing can be decided yet.
    """
    prefix = f"{zlib.crc32(ascii(rule.metric).encode()):08x}-{rung}-"
    sweep.rungs.mkdir(exist_ok=True)
    # The own entry is published first, so that of two tasks that come at once, at least one sees the other.
    _publish(sweep, prefix, [own])
    paths, stored = _read(sweep, prefix)
    # A task that comes back from a checkpoint keeps its entry, unless it reports that step again.
    ordered = sorted(map(Entry._make, (*given, *stored, own)), key=lambda each: (-each.step, each.time))
    entries = {each.task: each for each in ordered}
    if len(paths) > 1:
        with contextlib.suppress(OSError):  # The next task merges what is left.
            _publish(sweep, prefix, list(entries.values()))
            for path in paths:
                path.unlink(missing_ok=True)
    was_judged_before = entries[own.task].step < own.step
    return was_judged_before or rule.lets_go_on(own.value, [each.value for each in entries.values()])


def _publish(sweep: SweepFolder, prefix: str, entries: list[Entry]) -> None:
    path = sweep.rungs / f"{prefix}{os.urandom(8).hex()}.rec"
    records.publish(path, records.encode(events.RUNG, entries=entries))


def _read(sweep: SweepFolder, prefix: str) -> tuple[list[Path], list[list[Any]]]:
    """A file that has gone since the listing has been merged into a new one, so it lists again."""
    entries_by_path: dict[Path, list[list[Any]]] = {}
    for _ in range(_MOST_LISTINGS):
        listed = {sweep.rungs / name for name in os.listdir(sweep.rungs) if name.startswith(prefix)}
        for path in listed - entries_by_path.keys():
            with contextlib.suppress(OSError):
                # A file appears whole, so one that has no record is damaged for good, and is dropped.
                stored = records.RecordReader(path).read_existing()
                entries_by_path[path] = [entry for record in stored for entry in record.facts["entries"]]
        if listed <= entries_by_path.keys():
            return list(entries_by_path), [entry for each in entries_by_path.values() for entry in each]
    raise OSError(f"cannot read every file in {sweep.rungs}")
