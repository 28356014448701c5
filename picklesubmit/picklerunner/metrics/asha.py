"""ASHA pruning without a server: tasks compare themselves at set steps, the rungs, through shared files.

A task adds a file with its own entry, reads the rung's files that its process has not read yet, and merges
the small ones. A file never changes, and is deleted only after its entries are in another. So no lock is
needed, no entry is lost, and a cache cannot serve old content.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..format import events, records
from ..format.layout import SubmissionFolder, SweepFolder
from ..format.protocol import RunnerSettings

_MOST_LISTINGS = 20
# A file is merged once it has at most this many times the entries of all smaller ones. So a rung has few
# files, and an entry is rewritten only a few times.
_MERGE_RATIO = 4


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

    def score(self, value: float) -> float:
        """A lower score is better. NaN gets the worst score."""
        return math.inf if value != value else value if self.mode == "min" else -value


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


class RungChecker:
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
        name, own = self._undecided
        # The rung leaves the cache while in use, so that an exception cannot leave it there half changed.
        key = self._folder.path, self.rule, name
        rung = _known_rungs.pop(key, None) or _Rung(self._folder.sweep, self._settings, name)
        try:
            rung.enter(own, _latest_settings(self._folder) or self._settings)
        except OSError:
            return False
        self._undecided = None
        must_stop = rung.stops(own)
        _known_rungs[key] = rung
        return must_stop

    def _note(self, step: int, value: float) -> None:
        self.has_seen_metric, self.fold = True, self.fold.after(step)
        if reached := self.rule.rung_of(step):
            rung = self.fold.name_of(reached)
            # Later steps before the next rung decide nothing, but the same step may be corrected.
            if step <= self._first_step_at.get(rung, step):
                self._first_step_at[rung] = step
                self._undecided = rung, Entry(self._task, self._folder.number, step, time.time(), value)


class _Rung:
    """What this process has read of one rung, which it keeps for the next packed task."""

    def __init__(self, sweep: SweepFolder, settings: RunnerSettings, name: str) -> None:
        self._folder, self._rule = sweep.rungs, Rule(**settings.prune or {})
        self._prefix = f"{zlib.crc32(ascii(self._rule.metric).encode()):08x}-{name}-"
        self._entries_by_file: dict[str, list[Entry]] = {}
        self._entry_by_task: dict[int, Entry] = {}
        # The sorted scores of the entries that count under ``_settings``.
        self._scores: list[float] = []
        self._settings: RunnerSettings | None = None
        self._hidden: set[int] = set()
        self._take_in(map(Entry._make, (settings.earlier_rungs or {}).get(name, ())))

    def enter(self, own: Entry, settings: RunnerSettings) -> None:
        """Adds the entry, and catches up with the others. ``settings`` say which of them count."""
        self._folder.mkdir(exist_ok=True)
        # The entry is published first, so that of two tasks that arrive at once, at least one sees the other.
        self._publish([own])
        self._take_in([own])
        self._read_new_files()
        if settings is not self._settings:
            self._settings, self._hidden = settings, set(settings.hidden or ())
            counted = filter(self._counts, self._entry_by_task.values())
            self._scores = sorted(self._rule.score(entry.value) for entry in counted)
        with contextlib.suppress(OSError):  # The next task merges what is left.
            self._merge_small_files()

    def stops(self, own: Entry) -> bool:
        """Whether the task must stop at this rung. A tie counts in its favour."""
        stored, score = self._entry_by_task[own.task], self._rule.score(own.value)
        if stored.step < own.step:  # The task passed this rung in an attempt before its checkpoint.
            return False
        rivals, better = len(self._scores), bisect.bisect_left(self._scores, score)
        if self._counts(stored):  # A task is not its own rival.
            rivals, better = rivals - 1, better - (self._rule.score(stored.value) < score)
        return math.isnan(own.value) or better >= max(1, (rivals + 1) // self._rule.factor)

    def _counts(self, entry: Entry) -> bool:
        """No entry counts until ``enter`` has set the settings. ``enter`` then sorts all scores in one go."""
        if self._settings is None or entry.task in self._hidden:
            return False
        retried_in = self._settings.retried_in
        return not retried_in or entry.submission >= retried_in.get(str(entry.task), 0)

    def _take_in(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if old := self._entry_by_task.get(entry.task):
                if _precedence(entry) <= _precedence(old):
                    continue
                if self._counts(old):
                    del self._scores[bisect.bisect_left(self._scores, self._rule.score(old.value))]
            self._entry_by_task[entry.task] = entry
            if self._counts(entry):
                bisect.insort(self._scores, self._rule.score(entry.value))

    def _read_new_files(self) -> None:
        """A file that is gone since the listing was merged into a new one, so the folder is listed again."""
        for _ in range(_MOST_LISTINGS):
            listed = {name for name in os.listdir(self._folder) if name.startswith(self._prefix)}
            for name in listed - self._entries_by_file.keys():
                with contextlib.suppress(OSError):
                    # A file appears whole, so one that has no record is damaged for good, and is dropped.
                    stored = records.RecordReader(self._folder / name).read_existing()
                    entries = [Entry._make(fields) for record in stored for fields in record.facts["entries"]]
                    self._entries_by_file[name] = entries
                    self._take_in(entries)
            if listed <= self._entries_by_file.keys():
                self._entries_by_file = {name: self._entries_by_file[name] for name in listed}
                return
        raise OSError(f"cannot read every file in {self._folder}")

    def _merge_small_files(self) -> None:
        sizes = {name: len(entries) for name, entries in self._entries_by_file.items()}
        names = sorted(sizes, key=sizes.__getitem__)
        while len(names) > 1 and sizes[names[-1]] > _MERGE_RATIO * sum(sizes[name] for name in names[:-1]):
            names.pop()
        if len(names) > 1:
            tasks = {entry.task for name in names for entry in self._entries_by_file[name]}
            self._publish([self._entry_by_task[task] for task in tasks])
            for name in names:
                (self._folder / name).unlink(missing_ok=True)

    def _publish(self, entries: list[Entry]) -> None:
        name = f"{self._prefix}{os.urandom(8).hex()}.rec"
        records.publish(self._folder / name, records.encode(events.RUNG, entries=entries))
        self._entries_by_file[name] = entries


# By submission's folder, rule and the rung's name.
_known_rungs: dict[tuple[Path, Rule, str], _Rung] = {}


def _latest_settings(own: SubmissionFolder) -> RunnerSettings | None:
    """The settings of the latest later submission, if any. It may have hidden or retried tasks meanwhile."""
    numbers = (int(name) for name in os.listdir(own.sweep.submissions) if name.isdigit())
    later = (own.sweep.submission(n).runner_settings for n in sorted(numbers, reverse=True) if n > own.number)
    return next((_read_settings(path) for path in later if path.exists()), None)


_read_settings = functools.lru_cache(1)(RunnerSettings.read)


def _precedence(entry: Entry) -> tuple[int, int, float]:
    """Of one task's entries, that of its latest submission counts; then the lowest step; then the newest."""
    return entry.submission, -entry.step, entry.time
