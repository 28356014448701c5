"""ASHA pruning without a server: tasks compare themselves at set steps, the rungs, through shared files."""

from __future__ import annotations

import bisect
import math
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..assignment import latest_settings
from ..format import events
from ..format.layout import SubmissionFolder, SweepFolder
from ..format.protocol import RunnerSettings
from ..format.shared_entries import SharedEntries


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

    @property
    def precedence(self) -> tuple[float, ...]:
        """The entry of the task's latest submission counts; then the lowest step; then the newest."""
        return self.submission, -self.step, self.time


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
            rung.enter(own, latest_settings(self._folder) or self._settings)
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
        self._rule = Rule(**settings.prune or {})
        # The sorted scores of the entries that count under ``_settings``.
        self._scores: list[float] = []
        self._settings: RunnerSettings | None = None
        self._hidden: set[int] = set()
        prefix = f"{zlib.crc32(ascii(self._rule.metric).encode()):08x}-{name}-"
        self._entries = SharedEntries(sweep.rungs, prefix, events.RUNG, Entry._make, self._replace_score)
        self._entries.take_in(map(Entry._make, (settings.earlier_rungs or {}).get(name, ())))

    def enter(self, own: Entry, settings: RunnerSettings) -> None:
        """Adds the entry, and catches up with the others. ``settings`` say which of them count."""
        # The entry is published first, so that of two tasks that arrive at once, at least one sees the other.
        self._entries.publish(own)
        self._entries.catch_up()
        if settings is not self._settings:
            self._settings, self._hidden = settings, set(settings.hidden or ())
            counted = filter(self._counts, self._entries.by_task.values())
            self._scores = sorted(self._rule.score(entry.value) for entry in counted)

    def stops(self, own: Entry) -> bool:
        """Whether the task must stop at this rung. A tie counts in its favour."""
        stored, score = self._entries.by_task[own.task], self._rule.score(own.value)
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

    def _replace_score(self, old: Entry | None, new: Entry) -> None:
        if old and self._counts(old):
            del self._scores[bisect.bisect_left(self._scores, self._rule.score(old.value))]
        if self._counts(new):
            bisect.insort(self._scores, self._rule.score(new.value))


# By submission's folder, rule and the rung's name.
_known_rungs: dict[tuple[Path, Rule, str], _Rung] = {}
