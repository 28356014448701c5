"""Warnings about mistakes that show only once tasks run, such as pruning by a metric that none reports."""

from __future__ import annotations

import math
from collections import Counter

from ...errors import warn
from ..state import State
from ..text import printable
from . import curves
from .snapshots import SubmissionSnapshot, SweepSnapshot

_MOST_NAMES_SHOWN = 10
_MOST_SILENT_TASKS = 4


class RunWarnings:
    """Gives each warning once. A sweep's tracker has one of these."""

    def __init__(self) -> None:
        # The pruning metrics that need no more checks: a task has reported them, or we have warned.
        self._settled: set[str] = set()
        # By submission: how many of its tasks were done when we last looked for its metric.
        self._checked_at: Counter[int] = Counter()
        # The submissions whose search needs no more checks.
        self._settled_searches: set[int] = set()

    def check(self, sweep: SweepSnapshot) -> None:
        for number, snapshot in sweep.submissions.items():
            rule = snapshot.submission.options.get("prune")
            has_new_values = snapshot.value_count > self._checked_at[number]
            if rule and rule["metric"] not in self._settled and has_new_values:
                self._checked_at[number] = snapshot.value_count
                self._check_metric(sweep, snapshot, rule["metric"])
            if snapshot.submission.search and number not in self._settled_searches:
                self._check_search(sweep, snapshot, snapshot.submission.search["metric"])

    def _check_search(self, sweep: SweepSnapshot, submission: SubmissionSnapshot, metric: str) -> None:
        """Warn if the search has stopped, since ``wait`` would not say so.

        A short search, such as a dry run, ends before it can stop, and gets a warning of its own.
        """
        has_ended = all(verdict.final for verdict in submission.tasks.counts())
        if not (submission.halt or has_ended):
            return
        self._settled_searches.add(number := submission.submission.number)
        if number != max(sweep.submissions):
            return  # The user has retried or resumed since.
        name, halt = sweep.manifest.name, submission.halt
        if halt:
            warn(printable(f"The search {name!r} has stopped, because {halt['why']}. {halt['advice']}"))
        elif submission.value_count and all(map(math.isnan, curves.objectives(sweep).values())):
            warn(
                f"The search {name!r} has learnt nothing, because no task gave its metric {metric!r} as a "
                "number other than NaN. Correct metric=, or have the function report or return that number."
            )

    def _check_metric(self, sweep: SweepSnapshot, submission: SubmissionSnapshot, metric: str) -> None:
        """Warn if no task has reported the metric, though some have run to their end.

        A running task may report it later. A few tasks that end without any report may have returned early.
        """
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
