"""What a further submission must know of the sweep's earlier tasks: their reports, and their indices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...picklerunner import rungs
from ...picklerunner.protocol import RunnerSettings
from ...picklerunner.records import DamagedRecord
from ...picklerunner.report_format import STEP
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot


class EarlierReports:
    def __init__(self, sweep: SweepSnapshot, submitted: Iterable[int]) -> None:
        """``submitted`` are the tasks of the whole transaction, some of which may have run before."""
        self._sweep = sweep
        # For each task that has reported, the submission that has it from now on.
        self._owners = {
            task: sweep.owners[task] for each in sweep.submissions.values() for task in each.reports.tasks()
        }
        self._owners |= dict.fromkeys(filter(self._owners.__contains__, submitted), sweep.next_number)

    def added_to(self, settings: RunnerSettings, tasks: Sequence[int]) -> RunnerSettings:
        by_task = curves.of(self._sweep, tasks)
        settings = settings._replace(
            last_steps={str(task): curve.by_step()[STEP][-1] for task, curve in by_task.items()}
        )
        if not settings.prune:
            return settings
        # What a task reported before its retry may have come from a bug, so it must not prune any other.
        retried_in = {
            str(task): self._owners[task]
            for number, each in self._sweep.submissions.items()
            for task in each.reports.tasks()
            if self._owners.get(task, number) > number
        }
        return settings._replace(retried_in=retried_in, earlier_rungs=self._rung_entries(settings.prune))

    def _rung_entries(self, prune: Mapping[str, Any]) -> dict[str, list[rungs.Entry]]:
        """By rung, the entries of tasks that ran without this rule, and so have not added their own."""
        rule = rungs.Rule(**prune)
        entries: dict[int, dict[int, rungs.Entry]] = {}
        for number, each in self._sweep.submissions.items():
            if each.submission.options.get("prune") == prune:
                continue
            owned = [task for task in each.reports.tasks() if self._owners.get(task) == number]
            for task, starts in each.reports.of(owned).items():
                for step, value in curves.Curves(starts).points(rule.metric):
                    if rung := rule.rung_of(step):
                        entries.setdefault(rung, {}).setdefault(
                            task, rungs.Entry(task, number, step, 0, value)
                        )
        return {str(rung): list(by_task.values()) for rung, by_task in entries.items()}


def shared_index(sweep: SweepSnapshot, indices_and_tasks: Iterable[tuple[int, int]]) -> int | None:
    """One of these indices that another task was given when it was submitted, if there is any."""
    new = dict(indices_and_tasks)
    # Until a resume moves the rows, each task's index is its id, and no input need be read.
    if all(index == task for pairs in (new.items(), enumerate(sweep.rows)) for index, task in pairs):
        return None
    for task in sweep.owners.keys() - new.values():
        try:
            index: int = sweep.owner(task).input(task).facts.get("index", task)
        except DamagedRecord:
            continue
        if index in new:
            return index
    return None
