"""How many more jobs the queue will take, under a site's limit on a user's jobs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ....picklerunner.format.layout import SweepFolder
from ...scheduler.replies import Row, expand_indices
from ...state import ElementStatus
from ...store.descriptions import Submission

_KEEPER_SCRIPT = "/keeper.sh"


class Room:
    """The queue as one reply of squeue showed it, and what has been added since."""

    def __init__(self, rows: list[Row], sweep: SweepFolder) -> None:
        self.live_rows = [row for row in rows if not ElementStatus(row.state).ended]
        own = [row for row in self.live_rows if sweep.path.name in row.origin]
        # A site may replace a job's name, its comment or its script, but hardly all three.
        self.keepers = [row for row in own if sweep.keeper_name in row.origin or _KEEPER_SCRIPT in row.origin]
        # The sweep's elements, each as Slurm's commands take it.
        self.elements = [
            f"{row.array}_{index}"
            for row in sorted(own, key=lambda row: (int(row.array), row.state == "PENDING"))
            if row not in self.keepers
            for index in expand_indices(row.indices)
        ]
        self.keeper_count = len(self.keepers)
        others = [row for row in self.live_rows if sweep.path.name not in row.origin]
        self._others = sum(len(expand_indices(row.indices)) for row in others)
        # The end of any of these frees a place. Another sweep's keeper gives its place to its successor.
        self.other_jobs = sorted({row.array for row in others if _KEEPER_SCRIPT not in row.origin}, key=int)
        self._keeper_name = re.compile(rf"{re.escape(sweep.keeper_name)}(\.[0-9a-f]{{16}})?")

    def keepers_of(self, submission: Submission) -> list[Row]:
        """A keeper whose name does not show counts for every submission."""
        named = ((row, self._keeper_name.search(row.origin)) for row in self.keepers)
        return [row for row, name in named if not name or name[0] == submission.keeper_name]

    def sizes_to_try(self, wanted: int, site_limit: int | None) -> Iterator[int]:
        """Each is smaller than the last. The user's other jobs may or may not count towards the limit."""
        size = wanted
        if site_limit is not None:
            free = site_limit - len(self.elements) - self.keeper_count
            hoped, size = min(wanted, free), min(wanted, free - self._others)
            if hoped > max(size, 0):
                yield hoped
                size = size if size > 0 else hoped // 2
            if not self.elements:  # The keeper may be under another limit than the tasks.
                size = max(size, min(wanted, 1))
        while size > 0:
            yield size
            size //= 2
