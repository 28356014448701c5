"""What a further submission must know of the sweep's earlier tasks: their reports, and their indices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...picklerunner import rungs
from ...picklerunner.records import DamagedRecord
from ...picklerunner.report_format import STEP
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot


def last_steps(sweep: SweepSnapshot, tasks: Sequence[int]) -> dict[str, int]:
    """From these, the tasks go on counting their steps."""
    return {str(task): own.by_step()[STEP][-1] for task, own in curves.of(sweep, tasks).items()}


def rung_entries(sweep: SweepSnapshot, settings: Mapping[str, Any]) -> dict[str, list[rungs.Entry]]:
    """By rung, the entries of tasks that ran without this rule, and so have not added their own."""
    rule = rungs.Rule(**settings)
    others = [each for each in sweep.submissions.values() if each.submission.options.get("prune") != settings]
    entries: dict[int, dict[int, rungs.Entry]] = {}
    for task, own in curves.of(sweep, {task for each in others for task in each.reports.tasks()}).items():
        for step, value in own.points(rule.metric):
            if rung := rule.rung_of(step):
                entries.setdefault(rung, {}).setdefault(task, rungs.Entry(task, step, 0, value))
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
