"""Carrying a named sweep on with a new list: results that still hold stay, and the rest is submitted."""

from __future__ import annotations

import itertools
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from ...errors import OptionError, PickleSubmitError, SerializationError
from ..changes.change import Change, Changes, distinct, merged, not_accepted
from ..changes.code import CodeComparison
from ..changes.environment import Environment, changed_environment
from ..changes.inputs import changed_inputs, overwritten
from ..changes.packages import changed_packages
from ..changes.stored_calls import StoredCalls
from ..changes.used import Used
from ..compare.fingerprint import Fingerprints
from ..compare.stored_code import listed
from ..items import Calls
from ..payload import seeds
from ..store.descriptions import PYTHON_VERSION
from ..text import count_of_tasks, printable
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from . import pipeline
from .batch import Input, TaskBatch
from .earlier_tasks import Rerun
from .resources import Planner
from .staging import PlannedJob

# What to do with results that a change to the program touches: refuse, run them again, or keep them.
Mode = Literal[True, "changed", "anyway"]

_MOST_REASONS_SHOWN = 3


class _Plan(NamedTuple):
    jobs: list[PlannedJob]
    rows: list[int]
    # How many tasks start afresh for each reason.
    reasons: Counter[str]


def resume(tracker: SweepTracker, planner: Planner, fn: Callable[..., Any], calls: Calls, mode: Mode) -> None:
    planner.check_search(calls.search)
    tracker.require_trust()
    name = tracker.manifest.name
    if tracker.snapshot.roles:
        raise OptionError(f"{name!r} is a group, which cannot be resumed. Use another name.")
    tracker.check_large_values()
    plans: list[_Plan] = []

    def plan(sweep: SweepSnapshot) -> list[PlannedJob]:
        try:
            plans.append(_plan(_Comparison(sweep, planner, fn, calls), mode))
        except RecursionError:
            raise SerializationError(
                "Cannot resume: an argument or global is nested too deeply to compare."
            ) from None
        except OSError as error:
            raise PickleSubmitError(
                f"Cannot tell whether the results of sweep {name!r} still hold: {error}. Nothing was queued. "
                "Resume again once that can be read."
            ) from error
        return plans[-1].jobs

    jobs = pipeline.add(tracker, plan)
    tracker.submitted_rows = plans[-1].rows
    submitted = sum(1 for job in jobs for _ in job.tasks)
    if sys.stderr:
        counts = f"kept {count_of_tasks(len(calls) - submitted)}, submitted {submitted:,}"
        print(
            printable(f"picklesubmit: resuming {name!r}: {counts}{_why(plans[-1].reasons)}"), file=sys.stderr
        )


class _Comparison:
    """The stored tasks that have the arguments of an item, and what has changed for each since it ran."""

    def __init__(self, sweep: SweepSnapshot, planner: Planner, fn: Callable[..., Any], calls: Calls) -> None:
        self.sweep, self.planner, self.fn, self.calls = sweep, planner, fn, calls
        today, stored = Fingerprints(), StoredCalls(sweep, sweep.owners)
        _raise_if_unreadable(sweep, stored)
        self._digests = [today.of((call.args, call.kwargs)) for call in calls.values()]
        row_of = dict(zip(self._digests, itertools.count()))
        rows = {task: row_of[digest] for task, digest in stored.digests.items() if digest in row_of}
        self._candidates = {task: stored.digests[task] for task in rows}
        self.kept = {task for task in rows if not (sweep.verdict(task).cause or sweep.is_left_unqueued(task))}

        used, code = Used(sweep), CodeComparison(sweep, stored, fn, today)
        found = [code.changes(rows, lambda task: calls[rows[task]], used)]
        for generator in today.generators:  # A later sweep's streams must not depend on what this one keeps.
            seeds.current().count(generator)
        by_directory: dict[str, set[int]] = defaultdict(set)
        for spec, tasks in planner.specs_for(rows, calls):
            directory = spec.request.working_directory
            environment = Environment.of(spec.asked, directory, sweep.folder.path.name)
            found.append(changed_environment(sweep, used, tasks, environment, code.texts))
            by_directory[directory].update(tasks)
        self.inputs: dict[int, list[str]] = {}
        for directory, tasks in by_directory.items():
            self.inputs |= changed_inputs(sweep, used, tasks, directory)
        self.inputs = overwritten(sweep, used, self._candidates) | self.inputs
        found += [changed_packages(sweep, used, rows), _pruned_otherwise(sweep, self.kept, planner.options)]
        self.program = merged(*found)
        self.unaccepted = not_accepted(sweep, self.program)

    def matches(self) -> list[int | None]:
        """For each item, its task. Hidden tasks count too. Among equals, a result that holds comes first."""
        shown, spoilt = set(self.sweep.rows), self.inputs.keys() | self.unaccepted.keys()
        holding = self.kept - spoilt
        by_digest: dict[bytes, deque[int]] = defaultdict(deque)
        for tasks in (holding, self._candidates.keys() - holding):
            for task in (*sorted(tasks & shown), *sorted(tasks - shown, reverse=True)):
                by_digest[self._candidates[task]].append(task)
        return [same.popleft() if same else None for same in map(by_digest.get, self._digests)]


def _plan(comparison: _Comparison, mode: Mode) -> _Plan:
    sweep, kept, unaccepted = comparison.sweep, comparison.kept, comparison.unaccepted
    matches = comparison.matches()
    matched = {task for task in matches if task is not None}
    stale = matched & kept & comparison.inputs.keys()
    touched = sorted((matched & kept & unaccepted.keys()) - stale)
    if touched and mode is True:
        raise OptionError(
            f"Cannot resume sweep {sweep.manifest.name!r}, because the program of "
            f"{count_of_tasks(len(touched))} has changed: "
            f"{listed([change.name for change in distinct(unaccepted, touched)])}. Pass "
            "resume='anyway' to keep the old results, or resume='changed' to run those tasks again."
        )
    stale.update(touched if mode == "changed" else ())
    # A task without a result keeps its id, but must not go on from what other code or inputs have left.
    outdated = (matched - kept) & (comparison.inputs.keys() | comparison.program.keys())
    afresh = set(filter(sweep.attempts, outdated))

    new_ids = itertools.count(sweep.next_task)
    rows = [next(new_ids) if task is None or task in stale else task for task in matches]
    inputs = [
        Input(task, row, comparison.calls[row], sweep.attempts(task))
        for row, task in enumerate(rows)
        if task not in kept
    ]
    accepted = touched if mode == "anyway" else []
    rerun = Rerun(
        afresh=afresh,
        replaced={new: old for new, old in zip(rows, matches, strict=True) if old in stale},
        dropped=[task for task in set(sweep.rows).difference(rows) if _is_follower(sweep, task)],
        accepted_changes=distinct(unaccepted, accepted),
        accepted_for=accepted,
    )
    reasons = Counter(
        comparison.inputs[task][0]
        if task in comparison.inputs
        else f"{comparison.program[task][0].name} has changed"
        for task in sorted(stale | afresh)
    )
    options, earlier = comparison.planner.options, sweep.latest.asked_by_call or sweep.latest.options
    if not (inputs or accepted or rows != sweep.rows or options.get("prune") != earlier.get("prune")):
        return _Plan([], rows, reasons)
    jobs = comparison.planner.jobs(TaskBatch(comparison.fn, inputs, rows, comparison.calls.search))
    return _Plan([job._replace(rerun=rerun) for job in jobs], rows, reasons)


def _is_follower(sweep: SweepSnapshot, task: int) -> bool:
    return any(str(task) in earlier.inputs for earlier in sweep.owner(task).submission.upstream)


def _raise_if_unreadable(sweep: SweepSnapshot, stored: StoredCalls) -> None:
    """Passing such a task over would run it again, though it may have a result."""
    for task, error in stored.errors.items():
        submission = sweep.owner(task).submission
        if isinstance(error, RecursionError):
            raise error
        if submission.python_version == PYTHON_VERSION:  # Another Python's code can equal no item.
            raise SerializationError(
                f"Cannot resume sweep {sweep.manifest.name!r}: the arguments of a task in "
                f"{submission.folder.inputs} cannot be read: {type(error).__name__}: {error}\n"
                "Nothing was queued. Try again once they can be, or leave resume out to start a new sweep."
            ) from error


def _pruned_otherwise(sweep: SweepSnapshot, tasks: Collection[int], options: Mapping[str, Any]) -> Changes:
    """The tasks that were stopped for another metric, or for the other mode."""
    changes: Changes = {}
    if rule := options.get("prune"):
        goal = rule["metric"], rule["mode"]
        for number, owner in sweep.submissions.items():
            if (old := owner.submission.options.get("prune")) and (old["metric"], old["mode"]) != goal:
                change = Change.to(f"prune (was {old['metric']!r} with mode={old['mode']!r})", goal)
                pruned = (task for task in list(owner.reports.outranked) if sweep.owners[task] == number)
                changes |= {task: [change] for task in pruned if task in tasks}
    return changes


def _why(reasons: Counter[str]) -> str:
    parts = [f"{count:,} afresh as {reason}" for reason, count in reasons.most_common(_MOST_REASONS_SHOWN)]
    others = reasons.total() - sum(count for _, count in reasons.most_common(_MOST_REASONS_SHOWN))
    return f" ({', '.join(parts)}{f', {others:,} for other changes' if others else ''})" if parts else ""
