"""The one way to submit: plan every job, write them all, then start them all.

If a job is refused, those before it are cancelled and the sweep is as it was. If the client is interrupted
or killed while it starts them, the files stay, and ``retry`` submits the tasks that no job has.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ...errors import MaybeQueued, SubmitError
from ...picklerunner.layout import SweepFolder
from ..backends.base import Backend, StagedSubmission
from ..state import State, Verdict
from ..store import transactions
from ..store.descriptions import Manifest, Submission
from ..store.scheduler_log import SchedulerLog
from ..store.transactions import Overtaken, Transaction
from ..tracking.snapshots import SweepSnapshot
from ..tracking.submission_tracker import backend_for
from ..tracking.sweep_tracker import SweepTracker
from . import staging
from .staging import PlannedJob

# By default Slurm may put off its first look at a new job for three seconds.
_SECONDS_FOR_FIRST_REASON = 4.5

_StagedJob = list[StagedSubmission]


def create(root: Path, job: PlannedJob, has_rival: Callable[[], bool] = lambda: False) -> SweepTracker:
    """Make a new sweep of the job.

    Raises:
        Overtaken: It ``has_rival``, which is asked once other clients can see the sweep. No trace is left.
    """
    first = job.specs[0]
    with staging.new_sweep(root, first.request.name) as sweep:

        def publish() -> None:
            Manifest(first.request.name, time.time(), first.dry_run).write(sweep)
            if has_rival():
                staging.remove(sweep)
                raise Overtaken

        _carry_out(sweep, 0, [job], before_start=publish)
    tracker = SweepTracker(sweep, trusted=True)
    if not first.by_hand:
        _look_for_trouble(tracker, 0)
    return tracker


def add(tracker: SweepTracker, plan: Callable[[SweepSnapshot], Sequence[PlannedJob]]) -> Sequence[PlannedJob]:
    """Add the jobs that ``plan`` gives. It is asked again if another client adds to the sweep first."""
    while True:
        tracker.outages.outlast(lambda: transactions.await_end_of_latest(tracker.folder))
        snapshot = tracker.refresh_anew()
        if not (jobs := plan(snapshot)):
            return jobs
        again = snapshot.owners.keys() & (task for job in jobs for task in job.tasks)
        with contextlib.suppress(Overtaken):
            _carry_out(
                tracker.folder, snapshot.next_number, jobs, after_writing=partial(tracker.release, again)
            )
            tracker.find_submissions()
            _look_for_trouble(tracker, snapshot.next_number)
            return jobs


def delete(tracker: SweepTracker) -> None:
    """It holds a transaction meanwhile, so that no other client queues a job that would be left behind."""
    while True:
        with contextlib.suppress(OSError):  # A full disk must not stand in the way of freeing it.
            transactions.await_end_of_latest(tracker.folder)
        number = tracker.find_submissions().next_number
        with contextlib.suppress(Overtaken), Transaction(tracker.folder, number, 1, 0) as transaction:
            with contextlib.suppress(OSError):
                transaction.begin()
            tracker.cancel()
            tracker.delete_elsewhere()
            staging.remove(tracker.folder)
            tracker.outages.is_deleted = True
            return


def rehearse(scratch: Path, job: PlannedJob) -> Submission:
    """Write the job's files in a folder that the caller throws away, and start nothing."""
    with (
        staging.new_sweep(scratch, job.specs[0].request.name) as sweep,
        staging.explaining_os_errors(scratch),
    ):
        sweep.submission(0).path.mkdir()
        [(submission, _)] = staging.stage([sweep.submission(0)], job)
    return submission


def _carry_out(
    sweep: SweepFolder,
    first_number: int,
    jobs: Sequence[PlannedJob],
    *,
    after_writing: Callable[[], None] = lambda: None,
    before_start: Callable[[], None] = lambda: None,
) -> None:
    count = sum(len(job.specs) for job in jobs)
    next_task = max((task for job in jobs for task in job.tasks), default=-1) + 1
    with Transaction(sweep, first_number, count, next_task) as transaction:
        with staging.explaining_os_errors(sweep.path):
            transaction.begin()
            folders = iter(transaction.folders)
            staged = [staging.stage([next(folders) for _ in job.specs], job) for job in jobs]
            after_writing()
            transaction.mark_as_starting()
            before_start()
        _start_all(transaction, staged, dry_run=jobs[0].specs[0].dry_run)
        try:
            transaction.commit()
        except OSError as error:
            raise MaybeQueued(
                f"The tasks are queued, but that could not be noted: {error}\nDo not submit them again: "
                f"ps.load({str(sweep.path)!r}) shows them within a minute or so of the folder being back."
            ) from None


def _start_all(transaction: Transaction, jobs: Sequence[_StagedJob], *, dry_run: bool) -> None:
    begun: list[tuple[Backend, SchedulerLog, _StagedJob]] = []
    try:
        for job in jobs:
            submission = job[0].submission
            if submission.tasks_by_element and not submission.by_hand:
                scheduler_log = SchedulerLog(submission.folder)
                begun.append((backend := backend_for(submission, scheduler_log), scheduler_log, job))
                backend.start(list(map(_one_task_at_a_time, job)) if dry_run else job)
    except MaybeQueued:
        raise
    except (SubmitError, OSError) as refusal:
        sweep = transaction.folders[0].sweep
        stays = f"Its tasks stay in {sweep.path}, where retry() submits those that no job has."
        try:
            for backend, _, job in reversed(begun):
                backend.take_back(job)
        except MaybeQueued as trouble:
            raise MaybeQueued(f"{refusal}\n{trouble}\n{stays}") from None
        if not _withdraw(transaction):
            raise MaybeQueued(f"{refusal}\nThe submission could not be taken back. {stays}") from None
        ids = ", ".join(job_id for _, scheduler_log, _ in begun for job_id in scheduler_log.jobs)
        outcome = (
            f"Job {ids} had been queued before that, and is cancelled." if ids else "Nothing was queued."
        )
        raise SubmitError(f"{refusal}\n{outcome}") from None


def _withdraw(transaction: Transaction) -> bool:
    first = transaction.folders[0]
    with contextlib.suppress(OSError):
        if first.number:
            return transaction.refuse()
        staging.remove(first.sweep)
        return True
    return False


def _one_task_at_a_time(staged: StagedSubmission) -> StagedSubmission:
    """A dry run may well be on a login node."""
    at_once = staged.request.array_parallelism or 1
    return staged._replace(request=dataclasses.replace(staged.request, array_parallelism=at_once))


def _look_for_trouble(tracker: SweepTracker, number: int) -> None:
    """A refresh warns of a job that can never start, if Slurm's reason shows that."""
    new = tracker.refresh(may_skip=True).submissions[number]
    if new.submission.backend == "slurm" and not new.submission.options.get("check", True):
        # With the check skipped only that reason can warn, and from Slurm 24.11 on there is none at first.
        deadline = time.monotonic() + _SECONDS_FOR_FIRST_REASON
        while {task.verdict for task in new.tasks.values()} == {
            Verdict(State.PENDING)
        } and time.monotonic() < deadline:
            time.sleep(0.1)
            new = tracker.refresh(may_skip=True).submissions[number]
