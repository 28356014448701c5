"""What keeper.sh runs on a node: a client that feeds its sweep once."""

from __future__ import annotations

import os
import shutil
import sys
import time
from pathlib import Path

from ..errors import FolderUnreadable
from ..picklerunner import events, protocol, records
from ..picklerunner.layout import SweepFolder
from ..picklerunner.shared_disk import may_pass
from .feeding.feeder import Stranded
from .tracking.sweep_tracker import SweepTracker

_SECONDS_TO_TRY = 45.0
_PAUSE_SECONDS = 3.0
_MOST_REQUEUES = 20


def main() -> None:
    """The exit status is ``EXIT_REQUEUE`` if there is work left and no other keeper to do it."""
    path, role = sys.argv[1:]
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    own_job = f"{array}_{index}" if array else os.environ.get("SLURM_JOB_ID", "")
    # An element that stands in holds the tasks' resources, so it does not wait.
    deadline = time.monotonic() + (_SECONDS_TO_TRY if role == "keeper" else 0)
    try:
        tracker = SweepTracker(SweepFolder(Path(path)), trusted=True)
        if missing := [name for name in ("sbatch", "squeue", "scontrol") if not shutil.which(name)]:
            raise Stranded(f"{missing[0]} is not on this node's PATH")
        while not tracker.feed(patience=max(0.0, deadline - time.monotonic()), own_job=own_job):
            # If there is no room, it waits for some in the queue and not on a node.
            if tracker.feeder.has_had_reply or time.monotonic() > deadline:
                if (
                    int(os.environ.get("SLURM_RESTART_COUNT", 0)) > _MOST_REQUEUES
                    and not tracker.feeder.has_had_reply
                ):
                    raise Stranded("squeue gives no reply that can be read")
                sys.exit(protocol.EXIT_REQUEUE)
            time.sleep(_PAUSE_SECONDS)
        _spare_stand_ins(tracker)
    except (FolderUnreadable, OSError) as trouble:
        if isinstance(trouble, OSError) and not may_pass(trouble, Path(path)):
            raise
        sys.exit(protocol.EXIT_REQUEUE)
    except Stranded as reason:
        for each in tracker.snapshot.submissions.values():
            if each.is_fed:
                with each.submission.folder.keeper_log.open("a") as log:
                    print(f"picklesubmit: cannot queue jobs from {os.uname().nodename}: {reason}", file=log)
                records.publish(each.submission.folder.stranded, records.encode(events.STRANDED))


def _spare_stand_ins(tracker: SweepTracker) -> None:
    """Tell the elements that are yet to end that they need not miss the keeper."""
    unfinished = {each.submission.number for each in tracker.backlogs()}
    for number, each in tracker.snapshot.submissions.items():
        if each.is_fed and number not in unfinished:
            each.submission.folder.all_queued.touch()
