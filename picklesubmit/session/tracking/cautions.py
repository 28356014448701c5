"""Warnings of mistakes that show only in what the tasks do. Each is given once for a handle."""

from __future__ import annotations

from ...errors import warn
from . import curves
from .snapshots import SubmissionSnapshot, SweepSnapshot

_MOST_NAMES_SHOWN = 10


class Cautions:
    def __init__(self) -> None:
        self._checked_metrics: set[str] = set()
        self._shared_index: int | None = None

    def note_shared_index(self, index: int, sweep: SweepSnapshot) -> None:
        """A new task is to get an index that another has had. That matters only if tasks use theirs."""
        self._shared_index = index
        self.check(sweep)

    def check(self, sweep: SweepSnapshot) -> None:
        submissions = sweep.submissions.values()
        if self._shared_index is not None and any(each.reports.has_used_index for each in submissions):
            index, self._shared_index = self._shared_index, None
            warn(
                f"The tasks of sweep {sweep.manifest.name!r} use context().index, which is {index} for two "
                "of them, since a resume has moved the rows. Files that are named by it overwrite each "
                "other. Name them by context().id, or put them in context().workdir."
            )
        for each in submissions:
            rule = each.submission.options.get("prune")
            if rule and each.has_values and rule["metric"] not in self._checked_metrics:
                self._checked_metrics.add(rule["metric"])
                _check_metric(sweep, each, rule["metric"])


def _check_metric(sweep: SweepSnapshot, submission: SubmissionSnapshot, metric: str) -> None:
    """Call it once a task has run to its end. Before that, the metric may only be a rare one."""
    names: dict[str, float] = {}
    for task in submission.tasks:
        for own in curves.of(sweep, [task]).values():
            names |= own.latest().values
        if metric in names:
            return
    seen = f"only {', '.join(map(repr, list(names)[:_MOST_NAMES_SHOWN]))}" if names else "nothing"
    warn(
        f"Sweep {sweep.manifest.name!r} prunes by {metric!r}, but a task has ended and none has reported "
        f"that: they have reported {seen}. Nothing is pruned until they call context().report({metric}=...)."
    )
