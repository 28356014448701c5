"""What a further submission must know of the sweep's earlier tasks: their workdirs, runs and reports."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...picklerunner.earlier_runs import MOST_SECONDS_TO_DIE, Run
from ...picklerunner.format.protocol import RunnerSettings
from ...picklerunner.metrics import asha
from ..changes.change import Change
from ..state import Cause
from ..store.attempt_log import starts_until
from ..tracking import curves
from ..tracking.snapshots import SweepSnapshot


class Rerun(NamedTuple):
    """How the tasks of a retry or a resume relate to those that have run."""

    # The tasks that get an empty workdir; and those that go back to an earlier one, with its submission.
    afresh: Collection[int] = ()
    back_to: Mapping[int, int] = {}
    # By new task, the stale task whose row it takes.
    replaced: Mapping[int, int] = {}
    # Followers that get no row, as their inputs were replaced. They would write what their successors write.
    dropped: Collection[int] = ()
    # The changes to the program in spite of which the user keeps these tasks' results.
    accepted_changes: Sequence[Change] = ()
    accepted_for: Sequence[int] = ()


class EarlierTasks:
    def __init__(
        self, sweep: SweepSnapshot, submitted: Iterable[int], rows: Sequence[int], rerun: Rerun
    ) -> None:
        """``submitted`` are the tasks of the whole transaction, and ``rows`` the sweep's rows after it."""
        self._sweep, self._rows, self.rerun = sweep, rows, rerun
        self.hash_seed = sweep.latest.hash_seed
        self.next_number = sweep.next_number
        self.first_environment = sweep.submissions[0].submission.environment_digest
        # For each task that has reported, the submission that has it from now on.
        self._owners = {
            task: sweep.owners[task]
            for submission in sweep.submissions.values()
            for task in submission.reports.tasks()
        }
        self._owners |= dict.fromkeys(filter(self._owners.__contains__, submitted), sweep.next_number)

    def afresh_since(self, tasks: Iterable[int], number: int) -> dict[str, int]:
        """``number`` is that of the submission which gets the tasks."""
        sweep, rerun = self._sweep, self.rerun
        since = {
            str(task): number if task in rerun.afresh else rerun.back_to.get(task, sweep.afresh_since(task))
            for task in tasks
            if task in sweep.owners
        }
        return {task: submission for task, submission in since.items() if submission}

    def added_to(self, settings: RunnerSettings, tasks: Sequence[int]) -> RunnerSettings:
        by_task = curves.of(self._sweep, [task for task in tasks if task not in self.rerun.afresh])
        runs = ((task, self._dying_run(self.rerun.replaced.get(task, task))) for task in tasks)
        settings = settings._replace(
            last_steps={str(task): curve.highest_step() for task, curve in by_task.items()},
            earlier_spans={str(task): span for task in by_task if (span := self._span_of(task))},
            dying_runs={str(task): list(run) for task, run in runs if run},
        )
        if search := curves.search_of(self._sweep):
            settings = settings._replace(objective=settings.objective or search.metric)
        # Tasks of earlier submissions read the next two as well, so they are given even without a rule.
        has_search = any(owner.submission.search for owner in self._sweep.submissions.values())
        if settings.prune or curves.rule_of(self._sweep) or has_search:
            hidden = sorted(self._sweep.owners.keys() - self._rows)
            settings = settings._replace(hidden=hidden, retried_in=self._retried_in())
        return (
            settings._replace(earlier_rungs=self._rung_entries(settings.prune))
            if settings.prune
            else settings
        )

    def _span_of(self, task: int) -> list[float] | None:
        history = self._sweep.history_of(task)
        starts = [start.record for owner in history for start in starts_until(owner.tasks[task].start)]
        if not starts:
            return None
        # A cancelled run may still save something, which the outcomes' time does not show yet.
        last_word = (
            time.time() + MOST_SECONDS_TO_DIE if self._dying_run(task) else starts[-1].path.stat().st_mtime
        )
        return [starts[0].facts["time"], last_word]

    def _dying_run(self, task: int) -> Run | None:
        """The task's last run, if it was cancelled or is about to be, and is not known to have ended."""
        if task not in self._sweep.owners:
            return None
        owner = self._sweep.owner(task)
        own = owner.tasks[task]
        # A local task dies with its supervisor, but a node that seems lost may only be out of reach.
        causes = (Cause.CANCELLED,) if owner.submission.backend == "local" else (Cause.CANCELLED, Cause.LOST)
        if not own.start or (own.verdict.final and own.verdict.cause not in causes):
            return None
        return Run(owner.submission.number, own.start.element, own.start.attempt, own.start.writer, task)

    def _retried_in(self) -> dict[str, int]:
        """What a task reported before its retry may have come from a bug, so it must not prune any other."""
        return {
            str(task): self._owners[task]
            for number, submission in self._sweep.submissions.items()
            for task in submission.reports.tasks()
            if self._owners.get(task, number) > number
        }

    def _rung_entries(self, prune: Mapping[str, Any]) -> dict[str, list[asha.Entry]]:
        """By rung, the entries of tasks that ran without this rule, and so have not added their own."""
        rule = asha.Rule(**prune)
        entries: dict[str, dict[int, asha.Entry]] = {}
        for number, snapshot in self._sweep.submissions.items():
            if snapshot.submission.options.get("prune") == prune:
                continue
            owned = [task for task in snapshot.reports.tasks() if self._owners.get(task) == number]
            for task, starts in snapshot.reports.of(owned).items():
                for reported in starts:  # A later start's entries replace those of an earlier one.
                    first_at: dict[str, asha.Entry] = {}
                    fold = asha.Fold()
                    for step, value in zip(*reported.get(rule.metric, ((), ())), strict=True):
                        if (fold := fold.after(step)) and (rung := rule.rung_of(step)):
                            first_at.setdefault(fold.name_of(rung), asha.Entry(task, number, step, 0, value))
                    for name, entry in first_at.items():
                        if entries.setdefault(name, {}).get(task, entry).step >= entry.step:
                            entries[name][task] = entry
        return {name: list(by_task.values()) for name, by_task in entries.items()}
