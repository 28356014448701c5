"""``max_failures``: counts the tasks that have failed for good, with an empty file for each.

The packer and the local supervisor call this, and launch.sh does the same in bash.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from ..format import protocol, records
from ..format.layout import SweepFolder
from ..system.shared_disk import retry_write


def count_failure(sweep: SweepFolder, submissions: Sequence[int], task: int, limit: int) -> bool:
    """Returns whether the limit is reached. The ``submissions`` come from one call, and share the limit."""
    folder = sweep.failures(submissions[0])

    def count_once() -> bool:
        folder.parent.mkdir(exist_ok=True)
        folder.mkdir(exist_ok=True)
        (folder / str(task)).touch()
        if len(os.listdir(folder)) < limit:
            return False
        for number in submissions:
            # Over SSH a later submission may not be uploaded yet. Its first element then finds the count.
            with contextlib.suppress(FileNotFoundError):
                records.publish(sweep.submission(number).halted, [protocol.HALTED])
        return True

    return retry_write(count_once, sweep.path)
