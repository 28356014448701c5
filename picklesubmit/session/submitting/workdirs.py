"""Which workdir a retried task gets. What other code or inputs have left there may be the very bug."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...errors import SerializationError
from ..changes.change import Change, Changes, distinct, merged, not_accepted
from ..changes.code import CodeComparison
from ..changes.environment import changed_options
from ..changes.inputs import changed_inputs
from ..changes.stored_calls import StoredCalls
from ..changes.used import Used
from ..compare.fingerprint import Fingerprints
from ..hosts.connection import host_for
from ..items import Call, name_of
from ..tracking.snapshots import SweepSnapshot
from .earlier_tasks import Rerun
from .staging import PlannedJob


def for_retry(
    sweep: SweepSnapshot, jobs: Sequence[PlannedJob], fn: Callable[..., Any] | None, keep_checkpoint: bool
) -> Rerun:
    """By giving a function, the user also accepts today's code for the results that they leave alone."""
    retried = {task for job in jobs for task in job.tasks}
    used = Used(sweep)
    code = _changed_code(sweep, used, jobs, fn) if fn else {}
    unaccepted = not_accepted(sweep, {task: code[task] for task in code.keys() - retried})
    rerun = Rerun(accepted_changes=distinct(unaccepted, unaccepted), accepted_for=sorted(unaccepted))
    if keep_checkpoint:
        return rerun._replace(back_to={task: _last_with_files(sweep, task) for task in retried})
    changed = merged(code, _changed_options(sweep, jobs)).keys() & retried
    for job in jobs:
        with contextlib.suppress(OSError):  # The task itself will say what it cannot read.
            changed |= changed_inputs(
                sweep, used, set(job.tasks), job.specs[0].request.working_directory
            ).keys()
    return rerun._replace(afresh=set(filter(sweep.attempts, changed)))


def tell_of_fresh_starts(sweep: SweepSnapshot, rerun: Rerun) -> None:
    """``sweep`` is as it was before the retry. Most tasks have no checkpoint, and then nothing is said."""
    if sys.stderr and any(_have_files(sweep, [(task, sweep.afresh_since(task)) for task in rerun.afresh])):
        print(
            "picklesubmit: the program or an input has changed, so the tasks start with an empty workdir "
            "and no checkpoint. To go on from the old ones, cancel and retry with keep_checkpoint=True.",
            file=sys.stderr,
        )


def _changed_code(
    sweep: SweepSnapshot, used: Used, jobs: Sequence[PlannedJob], fn: Callable[..., Any]
) -> Changes:
    inputs = (task for job in jobs for batch in job.batches for task in batch.inputs)
    calls = {task.task: task.call for task in inputs if isinstance(task.call, Call)}
    try:
        today = Fingerprints()
        today.of([(call.args, call.kwargs) for call in calls.values()])
        comparison = CodeComparison(sweep, StoredCalls(sweep, sweep.rows), fn, today)
        return comparison.changes(sweep.rows, calls.get, used)
    except (SerializationError, RecursionError):  # What cannot be compared is not known to be the same.
        return {task: [Change.to(f"function {name_of(fn)}", None)] for task in calls}


def _changed_options(sweep: SweepSnapshot, jobs: Sequence[PlannedJob]) -> Changes:
    changes: Changes = {}
    for job in jobs:
        for spec, batch in zip(job.specs, job.batches, strict=True):
            for number, tasks in sweep.by_owner(batch.tasks).items():
                submission = sweep.submissions[number].submission
                changes |= dict.fromkeys(
                    tasks, changed_options(submission, spec.asked, spec.request.working_directory)
                )
    return changes


def _last_with_files(sweep: SweepSnapshot, task: int) -> int:
    """Of the task's workdirs, the newest that is not empty: a retry may just have set the old one aside."""
    owners = (owner for owner in sweep.submissions.values() if task in owner.tasks)
    newest_first = [owner.submission.afresh_since.get(str(task), 0) for owner in owners][::-1]
    if not any(newest_first):
        return 0
    have_files = _have_files(sweep, [(task, since) for since in newest_first])
    return next((since for since, has in zip(newest_first, have_files, strict=True) if has), newest_first[0])


def _have_files(sweep: SweepSnapshot, workdirs: Iterable[tuple[int, int]]) -> list[bool]:
    there = sweep.latest.node_folder.sweep
    questions = [("has_entries", str(there.workdir(task, since).path)) for task, since in workdirs]
    return host_for(sweep.latest.options).look(questions)
