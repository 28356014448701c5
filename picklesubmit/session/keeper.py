"""What keeper.sh runs on a node: a client that feeds its sweep once."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path

from ..errors import PickleSubmitError
from ..picklerunner.format import events, protocol, records
from ..picklerunner.format.layout import SweepFolder
from ..picklerunner.system.shared_disk import log
from .backends.slurm import later_parts
from .feeding.feeder import OwnJob, Postponed, Stranded
from .store import succeeded
from .tracking.sweep_tracker import SweepTracker

_SECONDS_FOR_LOCK = 45.0


def main() -> None:
    """The exit status is ``EXIT_REQUEUE`` if there is work left and no other keeper to do it."""
    path, keeper_name, role = sys.argv[1:]
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job_id = f"{array}_{index}" if array else os.environ.get("SLURM_JOB_ID", "")
    try:
        _feed(SweepFolder(Path(path)), keeper_name, OwnJob(job_id, is_keeper=role == "keeper"))
    except (Postponed, PickleSubmitError, OSError) as trouble:
        log(f"picklesubmit: {time.ctime()}: feeding is put off: {trouble}")
        sys.exit(protocol.EXIT_REQUEUE)


def _feed(sweep: SweepFolder, keeper_name: str, own_job: OwnJob) -> None:
    tracker = SweepTracker(sweep, trusted=True, is_keeper=True)
    try:
        if missing := [name for name in ("sbatch", "squeue", "scontrol") if not shutil.which(name)]:
            tracker.refresh(patience=0)  # This finds the submissions that are to be marked.
            raise Stranded(f"{missing[0]} is not on this node's PATH")
        later_parts.receive_environment(keeper_name)
        # An element that stands in holds the tasks' resources, so it does not wait.
        patience = _SECONDS_FOR_LOCK if own_job.is_keeper else 0.0
        tracker.feed_from_job(keeper_name, own_job, patience)
    except Stranded as reason:
        log(f"picklesubmit: cannot queue jobs from {os.uname().nodename}: {reason}")
        for backlog in tracker.backlogs():
            records.publish(backlog.submission.folder.stranded, records.encode(events.STRANDED))
    else:
        with contextlib.suppress(OSError):
            _record_progress(tracker)


def _record_progress(tracker: SweepTracker) -> None:
    """Save later jobs work: record the elements that succeeded, and the submissions that need no feeding."""
    unfinished = {backlog.submission.number for backlog in tracker.backlogs()}
    for number, snapshot in tracker.snapshot.submissions.items():
        submission = snapshot.submission
        if snapshot.is_fed and number not in unfinished:
            submission.folder.all_queued.touch()
        if not submission.packed:
            done = [snapshot.tasks.element_of(task) for task, own in snapshot.tasks.items() if own.values]
            succeeded.add(submission.folder, done)
