"""A sweep's state in a few words and colours, for every kind of display."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from ...options import units
from ..state import State
from ..tracking.curves import Goal
from ..tracking.snapshots import SweepSnapshot

# In the order shown. They stay apart for the common kinds of colour blindness.
COLOURS = {
    State.DONE: "#009e73",
    State.FAILED: "#d55e00",
    State.CANCELLED: "#cc79a7",
    State.RUNNING: "#56b4e9",
    State.PENDING: "#b0b0b0",
}


class Overview(NamedTuple):
    name: str
    sweep: SweepSnapshot
    counts: Counter[State]
    # The commonest, among the pending tasks.
    reason: str | None
    # What is best, if the user has said so for this display.
    goal: Goal | None

    @classmethod
    def of(cls, sweep: SweepSnapshot, goal: Goal | None = None) -> Overview:
        distinct = sweep.verdict_counts()
        counts: Counter[State] = Counter()
        for verdict, count in distinct.items():
            counts[verdict.state] += count
        reason = next((verdict.reason for verdict, _ in distinct.most_common() if verdict.reason), None)
        name = "".join(c if c.isprintable() else "?" for c in sweep.manifest.name)
        return cls(f"{name} (dry run)" if sweep.manifest.dry_run else name, sweep, counts, reason, goal)

    @property
    def states(self) -> list[State]:
        """One for each row."""
        return [verdict.state for verdict in self.sweep.verdicts()]

    @property
    def left(self) -> int:
        return self.counts[State.PENDING] + self.counts[State.RUNNING]

    def phrases(self) -> list[tuple[State, str]]:
        why = {State.PENDING: f" ({self.reason})"} if self.reason else {}
        return [(s, f"{self.counts[s]:,} {s}{why.get(s, '')}") for s in COLOURS if self.counts[s]]

    def line(self) -> str:
        return f"{self.name}: {', '.join(text for _, text in self.phrases()) or 'no tasks'}"


def rough_duration(seconds: float) -> str:
    step = 1 if seconds < 120 else 60
    return units.human_duration(math.ceil(seconds / step) * step)
