"""Warnings of mistakes that show only in what the tasks do. Each is given once for a handle."""

from __future__ import annotations

from collections import Counter

from ...errors import warn
from ..state import State
from . import curves
from .snapshots import SubmissionSnapshot, SweepSnapshot

_MOST_NAMES_SHOWN = 10
_MOST_SILENT_TASKS = 4


class RunWarnings:
    def __init__(self) -> None:
        # The metrics that have been found, or warned of.
        self._settled: set[str] = set()
        # By submission: how many values it had when its metric was last looked for.
        self._checked_at: Counter[int] = Counter()

    def check(self, sweep: SweepSnapshot) -> None:
        for number, each in sweep.submissions.items():
            rule = each.submission.options.get("prune")
            if rule and rule["metric"] not in self._settled and each.value_count > self._checked_at[number]:
                self._checked_at[number] = each.value_count
                self._check_metric(sweep, each, rule["metric"])

    def _check_metric(self, sweep: SweepSnapshot, submission: SubmissionSnapshot, metric: str) -> None:
        """Until a task has ended, the metric may only be a rare one. And a few may return at once."""
        names: dict[str, float] = {}
        has_run_to_end = submission.value_count >= min(_MOST_SILENT_TASKS + 1, len(submission.tasks))
        for task in submission.tasks:
            for curve in curves.of(sweep, [task]).values():
                names |= curve.latest().values
                has_run_to_end |= submission.tasks.verdict(task).state is State.DONE
            if metric in names:
                self._settled.add(metric)
                return
        if has_run_to_end:
            self._settled.add(metric)
            seen = f"only {', '.join(map(repr, list(names)[:_MOST_NAMES_SHOWN]))}" if names else "nothing"
            warn(
                f"Sweep {sweep.manifest.name!r} prunes by {metric!r}, but its tasks have reported {seen}. "
                f"Nothing is pruned unless they call context().report({metric}=...)."
            )
