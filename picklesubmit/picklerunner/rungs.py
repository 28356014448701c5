"""ASHA without a server: tasks compare themselves at set steps, the rungs, through files in the folder.

A task adds a file with its own entry, reads all files of that rung, and replaces them with one that has every
entry. A file never changes and goes only after its entries are in another, so no lock is needed, no entry is
lost, and a cache cannot serve an old content.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import events, records
from .layout import SubmissionFolder, SweepFolder
from .protocol import RunnerSettings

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
    """A task's first report of the metric at or after a rung."""

    task: int
    submission: int
    step: int
    time: float
    value: float


class Fold(NamedTuple):
    """One pass over the steps. A task that cross-validates makes several, and each has rungs of its own."""

    number: int = 0
    first_step: int | None = None
    last_step: int = -1

    def after(self, step: int) -> Fold:
        """The fold that a report of the metric at this step belongs to."""
        if self.first_step is not None and step <= self.first_step < self.last_step:
            return Fold(self.number + 1, step, step)
        return Fold(self.number, step if self.first_step is None else min(step, self.first_step), step)

    def name_of(self, rung: int) -> str:
        return f"{rung}.{self.number}" if self.number else str(rung)


class Climber:
    """Follows the reports of one start of a task, and compares the task with the others at each rung."""

    def __init__(self, folder: SubmissionFolder, settings: RunnerSettings, task: int) -> None:
        self.rule = Rule(**settings.prune or {})
        self.has_seen_metric = False
        self._folder, self._settings, self._task = folder, settings, task
        self.fold = Fold()
        self._first_step_at: dict[str, int] = {}
        # A rung and the task's entry, until the task has been compared with the others there.
        self._undecided: tuple[str, Entry] | None = None

    def must_stop(self, step: int, values: Mapping[str, float]) -> bool:
        """Call it for each report. If a rung cannot be read, the next call tries again."""
        if self.rule.metric in values:
            self._note(step, values[self.rule.metric])
        if self._undecided is None:
            return False
        rung, own = self._undecided
        try:
            entries = self._enter(rung, own)
            latest = _latest_settings(self._folder) or self._settings
        except OSError:
            return False
        self._undecided = None
        if entries[own.task].step < own.step:  # It was judged in an attempt before its checkpoint.
            return False
        hidden, retried_in = set(latest.hidden or ()), latest.retried_in or {}
        rivals = [
            entry.value
            for task, entry in entries.items()
            if task != own.task and task not in hidden and entry.submission >= retried_in.get(str(task), 0)
        ]
        return not self.rule.lets_go_on(own.value, [own.value, *rivals])

    def _note(self, step: int, value: float) -> None:
        self.has_seen_metric, self.fold = True, self.fold.after(step)
        if reached := self.rule.rung_of(step):
            rung = self.fold.name_of(reached)
            # Later steps before the next rung decide nothing, but the same step may be corrected.
            if step <= self._first_step_at.get(rung, step):
                self._first_step_at[rung] = step
                self._undecided = rung, Entry(self._task, self._folder.number, step, time.time(), value)

    def _enter(self, rung: str, own: Entry) -> dict[int, Entry]:
        """Adds the entry, and returns the latest for each task at the rung."""
        sweep = self._folder.sweep
        prefix = f"{zlib.crc32(ascii(self.rule.metric).encode()):08x}-{rung}-"
        sweep.rungs.mkdir(exist_ok=True)
        # It is published first, so that of two tasks that come at once, at least one sees the other.
        _publish(sweep, prefix, [own])
        paths, stored = _read(sweep, prefix)
        without_file = (self._settings.earlier_rungs or {}).get(rung, ())
        entries: dict[int, Entry] = {}
        for entry in map(Entry._make, (*without_file, *stored, own)):
            entries[entry.task] = max(entry, entries.get(entry.task, entry), key=_precedence)
        if len(paths) > 1:
            with contextlib.suppress(OSError):  # The next task merges what is left.
                _publish(sweep, prefix, list(entries.values()))
                for path in paths:
                    path.unlink(missing_ok=True)
        return entries


def _latest_settings(own: SubmissionFolder) -> RunnerSettings | None:
    """Those of a later submission, if there is one. It may have hidden or retried tasks since this began."""
    numbers = (int(name) for name in os.listdir(own.sweep.submissions) if name.isdigit())
    later = (own.sweep.submission(n).runner_settings for n in sorted(numbers, reverse=True) if n > own.number)
    return next((_read_settings(path) for path in later if path.exists()), None)


_read_settings = functools.lru_cache(1)(RunnerSettings.read)


def _precedence(entry: Entry) -> tuple[int, int, float]:
    """Of one task's entries, that of its latest submission counts; then the lowest step; then the newest."""
    return entry.submission, -entry.step, entry.time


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
