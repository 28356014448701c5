"""What the runners have measured of each task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...picklerunner.format.records import Record
from ..tracking.snapshots import SubmissionSnapshot


class Measure(NamedTuple):
    """Of one start of a task, over all of its ranks. A sweep of the first releases has no CPU time."""

    cpu_seconds: float | None
    # Of the largest process; and of the largest rank with the children that it had at its end.
    peak_mb: float
    rank_mb: float
    # Some children had ended by then. Nobody knows how many of them ran at once.
    has_unmeasured_children: bool
    gpu_load: float | None
    gpu_memory_mb: float | None

    @classmethod
    def of(cls, outcomes: Sequence[Record]) -> Measure:
        ranks = [record.facts for record in outcomes]
        loads = [facts["gpu_load"] for facts in ranks if "gpu_load" in facts]
        cpu_times = [facts["cpu_seconds"] for facts in ranks if "cpu_seconds" in facts]
        return cls(
            sum(cpu_times) if cpu_times else None,
            max(facts.get("peak_memory", 0) for facts in ranks) / 2**20,
            max(facts.get("peak_memory", 0) + facts.get("children_memory", 0) for facts in ranks) / 2**20,
            not cpu_times or any(facts.get("unmeasured_children") for facts in ranks),
            sum(loads) / len(loads) if loads else None,
            max(facts.get("gpu_memory", 0) for facts in ranks) / 2**20 if loads else None,
        )


def last_outcomes(owner: SubmissionSnapshot, task: int) -> Sequence[Record]:
    """The task's values, or else the errors that it has stored last."""
    if (own := owner.tasks[task]).values or owner.submission.packed:
        return own.values or ([own.error] if own.error else [])
    attempts = owner.element(task).attempts
    return list(attempts[-1].errors.values()) if attempts else []
