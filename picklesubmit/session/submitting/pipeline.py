"""The one way to submit: plan every job, write them all, then start them all.

If a job is refused, those before it are cancelled and the sweep is as it was. If the client is interrupted
or killed while it starts them, the files stay, and ``retry`` submits the tasks that no job has.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import MaybeQueued, SubmitError
from ...picklerunner.format.layout import SweepFolder
from ...picklerunner.system.shared_disk import surely_exists
from ..backends.base import Backend, StagedSubmission
from ..script_state import fresh_import
from ..state import State, Verdict
from ..store import transactions
from ..store.descriptions import Manifest, Submission, is_copy
from ..store.scheduler_log import SchedulerLog, superseded_note
from ..store.transactions import Overtaken, Transaction
from ..tracking.snapshots import SweepSnapshot
from ..tracking.submission_tracker import backend_for
from ..tracking.sweep_tracker import SweepTracker
from . import stages, staging, throttle
from .earlier_tasks import EarlierTasks
from .spec import SubmissionSpec
from .staging import PlannedJob

# By default Slurm may put off its first look at a new job for three seconds.
_SECONDS_FOR_FIRST_REASON = 4.5

_StagedJob = list[StagedSubmission]


class _Begun(NamedTuple):
    job: _StagedJob
    backend: Backend
    scheduler_log: SchedulerLog


def create(
    root: Path, jobs: Sequence[PlannedJob], has_rival: Callable[[], bool] = lambda: False
) -> SweepTracker:
    """Make a new sweep of the jobs. ``has_rival`` is asked once other clients can see the sweep.

    Raises:
        Overtaken: It has a rival, and has been removed again.
    """
    fresh_import.refuse_in_child()
    jobs = list(map(stages.linked, jobs))
    first = jobs[0].specs[0]
    with staging.new_sweep(root, first.request.name) as sweep, _transaction(sweep, 0, jobs) as transaction:
        with staging.explaining_os_errors(root):
            staged = _write_all(transaction, jobs)
            transaction.mark_as_starting()
            Manifest(first.request.name, time.time(), first.dry_run).write(sweep)
            if has_rival() and _withdraw(transaction):
                raise Overtaken
        _start_all(transaction, staged, dry_run=first.dry_run)
    tracker = SweepTracker(sweep, trusted=True)
    if not first.by_hand:
        _look_for_trouble(tracker, 0, jobs)
    tracker.submitted_rows = jobs[-1].batches[0].rows
    return tracker


def add(tracker: SweepTracker, plan: Callable[[SweepSnapshot], Sequence[PlannedJob]]) -> Sequence[PlannedJob]:
    """Add the jobs that ``plan`` gives. It is asked again if another client adds to the sweep first."""
    fresh_import.refuse_in_child()
    while True:
        tracker.outages.outlast(lambda: transactions.await_end_of_latest(tracker.folder))
        snapshot = tracker.refresh_anew()
        if not (jobs := list(map(stages.linked, plan(snapshot)))):
            return jobs
        number, tasks = snapshot.next_number, [task for job in jobs for task in job.tasks]
        rows, rerun = jobs[-1].batches[0].rows, jobs[-1].rerun
        earlier_tasks = EarlierTasks(snapshot, tasks, snapshot.rows if rows is None else rows, rerun)
        with contextlib.suppress(Overtaken), _transaction(tracker.folder, number, jobs) as transaction:
            with staging.explaining_os_errors(tracker.folder.path):
                staged = _write_all(transaction, jobs, earlier_tasks)
                tracker.cancel_earlier_jobs(snapshot, tasks)
                transaction.mark_as_starting()
            _start_all(transaction, staged, dry_run=tracker.manifest.dry_run)
            break
    _bar_earlier_jobs(snapshot, tasks)
    tracker.find_submissions()
    stale = {*rerun.replaced.values(), *rerun.dropped}
    if stale_and_live := [task for task in sorted(stale) if not snapshot.verdict(task).final]:
        tracker.cancel(stale_and_live)  # They would write to the same files as the tasks that replace them.
    _look_for_trouble(tracker, number, jobs)
    return jobs


def delete(tracker: SweepTracker) -> None:
    """A transaction is held meanwhile, so that no other client queues a job that would be left behind."""
    while True:
        with contextlib.suppress(OSError):  # A full disk must not stand in the way of freeing it.
            transactions.await_end_of_latest(tracker.folder)
        if not surely_exists(tracker.folder.path):
            return
        number = tracker.find_submissions().next_number
        with contextlib.suppress(Overtaken), Transaction(tracker.folder, number, 1, 0) as transaction:
            with contextlib.suppress(OSError):
                transaction.begin()
            tracker.cancel(must_note=False)
            tracker.delete_elsewhere()
            staging.remove(tracker.folder)
            tracker.outages.is_deleted = True
            return


def rehearse(scratch: Path, jobs: Sequence[PlannedJob]) -> list[Submission]:
    """Write the jobs' files in a folder that the caller throws away, and start nothing."""
    jobs = list(map(stages.linked, jobs))
    with (
        staging.new_sweep(scratch, jobs[0].specs[0].request.name) as sweep,
        staging.explaining_os_errors(scratch),
        _transaction(sweep, 0, jobs) as transaction,
    ):
        return [submission for [(submission, _)] in _write_all(transaction, jobs)]


def _transaction(sweep: SweepFolder, first_number: int, jobs: Sequence[PlannedJob]) -> Transaction:
    next_task = max((task for job in jobs for task in job.tasks), default=-1) + 1
    return Transaction(sweep, first_number, sum(len(job.specs) for job in jobs), next_task)


def _write_all(
    transaction: Transaction, jobs: Sequence[PlannedJob], earlier_tasks: EarlierTasks | None = None
) -> list[_StagedJob]:
    transaction.begin()
    jobs, folders = list(map(throttle.throttled, jobs)), iter(transaction.folders)
    # A retry may bring together tasks of which only some have a limit.
    specs = zip(transaction.folders, (spec for job in jobs for spec in job.specs), strict=True)
    if limited := tuple(folder.number for folder, spec in specs if spec.request.max_failures):
        jobs = [job._replace(specs=[_counted_with(spec, limited) for spec in job.specs]) for job in jobs]
    try:
        return [staging.stage([next(folders) for _ in job.specs], job, earlier_tasks) for job in jobs]
    except OSError:
        transaction.raise_if_overtaken()
        raise


def _counted_with(spec: SubmissionSpec, submissions: tuple[int, ...]) -> SubmissionSpec:
    return spec._replace(request=dataclasses.replace(spec.request, counted_together=submissions))


def _bar_earlier_jobs(sweep: SweepSnapshot, tasks: Sequence[int]) -> None:
    """An earlier job may be requeued, and must then leave these tasks to their new submission."""
    for number, owned in sweep.by_owner(sweep.owners.keys() & tasks).items():
        submission, note = sweep.submissions[number].submission, superseded_note(sorted(owned))
        scheduler_log = SchedulerLog(submission.folder)
        with contextlib.suppress(OSError, SubmitError):  # The new jobs are queued, which matters more.
            if not is_copy(submission):
                backend_for(submission, scheduler_log).send_note(note)
            scheduler_log.publish(note)


def _start_all(transaction: Transaction, jobs: Sequence[_StagedJob], *, dry_run: bool) -> None:
    """Start the jobs and commit the transaction; or else take them back and refuse it."""
    begun: list[_Begun] = []
    try:
        for job in jobs:
            submission = job[0].submission
            # A resume that only changes the rows has no job, but a folder on another host must learn of it.
            is_needed = submission.tasks_by_element or (submission.node_root and submission.number)
            if is_needed and not submission.by_hand:
                scheduler_log = SchedulerLog(submission.folder)
                begun.append(_Begun(job, backend_for(submission, scheduler_log), scheduler_log))
                begun[-1].backend.start(list(map(_one_task_at_a_time, job)) if dry_run else job)
    except MaybeQueued:
        raise
    except (SubmitError, OSError) as refusal:
        raise _take_back(transaction, begun, refusal) from None
    try:
        transaction.commit()
    except OSError as error:
        raise MaybeQueued(
            f"The tasks are queued, but that could not be noted: {error}\nDo not submit them again: the "
            "sweep shows them within a minute or so of its folder being back."
        ) from None
    for job in jobs:
        throttle.announce(job[0].submission)


def _take_back(transaction: Transaction, begun: Sequence[_Begun], refusal: Exception) -> SubmitError:
    """Returns the error to raise, which says what became of the jobs."""
    stays = (
        f"The tasks stay in {transaction.folders[0].sweep.path}, where retry() submits those without a job."
    )
    try:
        for started in reversed(begun):
            started.backend.take_back()
    except MaybeQueued as trouble:
        return MaybeQueued(f"{refusal}\n{trouble}\n{stays}")
    if not _withdraw(transaction):
        return MaybeQueued(f"{refusal}\nThe submission could not be taken back. {stays}")
    for started in begun:
        started.backend.discard(started.job)
    if ids := ", ".join(job_id for started in begun for job_id in started.scheduler_log.jobs):
        return SubmitError(f"{refusal}\nJob {ids} had been queued before that, and is cancelled.")
    return SubmitError(f"{refusal}\nNothing was queued.")


def _withdraw(transaction: Transaction) -> bool:
    """Returns ``False`` if the submission stays, since other clients may have built on it."""
    first = transaction.folders[0]
    with contextlib.suppress(OSError):
        if transaction.refuse():
            if first.number == 0:
                staging.remove(first.sweep)
            return True
    return False


def _one_task_at_a_time(staged: StagedSubmission) -> StagedSubmission:
    """A dry run may well be on a login node."""
    at_once = staged.request.array_parallelism or 1
    return staged._replace(request=dataclasses.replace(staged.request, array_parallelism=at_once))


def _look_for_trouble(tracker: SweepTracker, number: int, jobs: Sequence[PlannedJob]) -> None:
    """A refresh warns of a job that can never start, if Slurm's reason shows that."""
    snapshot = tracker.refresh_anew(may_skip=True)
    tracker.begin_feeding(number, {path: view for job in jobs for path, view in job.views.items()})
    new = snapshot.submissions[number]
    if new.submission.backend == "slurm" and not new.submission.options.get("check", True):
        # With the check skipped only that reason can warn, and from Slurm 24.11 on there is none at first.
        deadline = time.monotonic() + _SECONDS_FOR_FIRST_REASON
        while set(new.tasks.counts()) == {Verdict(State.PENDING)} and time.monotonic() < deadline:
            time.sleep(0.1)
            new = tracker.refresh(may_skip=True).submissions[number]
