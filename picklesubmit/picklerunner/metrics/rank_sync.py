"""Giving all ranks of a task the same ``context.pruned``: the n-th read gives each what it gave rank 0.

If one rank left its loop a step before the others, they would wait for it for ever in their next exchange.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time

from ..assignment import Assignment
from ..format import events, records
from ..system.shared_disk import is_there, log, retry_io

# This matches the time after which NCCL gives up on a rank.
_SECONDS_FOR_RANK_0 = 600.0
_SECONDS_BEFORE_NOTICE = 30.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.2
_ENDINGS = (events.DONE, events.ERROR, events.REQUEUE)


class RankSync:
    """Rank 0 keeps one record current: how often it has read, and at which read it first got ``True``."""

    def __init__(self, assignment: Assignment, task: int) -> None:
        folder = assignment.folder
        self._sweep = folder.sweep
        self._path = folder.sweep.rank_sync(task, folder.number, assignment.attempt)
        self._outcomes_of_rank_0 = records.RecordReader(assignment.outcomes(0))
        self._reads = 0
        self._reads_by_rank_0: float = 0
        self._pruned_from: int | None = None

    def announce(self, is_pruned: bool) -> None:
        """Rank 0 calls this at each read."""
        if self._pruned_from is None:
            self._reads += 1
            self._pruned_from = self._reads if is_pruned else None
            retry_io(self._write, self._sweep.path)

    def follow(self) -> bool:
        """Other ranks call this at each read. It waits until rank 0 has read as often, or has ended."""
        self._reads += 1
        began, has_told = time.monotonic(), False
        while self._pruned_from is None and self._reads_by_rank_0 < self._reads:
            waited = time.monotonic() - began
            time.sleep(min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, waited / 10)))
            with contextlib.suppress(OSError):
                has_ended = waited > _LONGEST_PAUSE and self._has_rank_0_ended()
                self._read()
                if has_ended:
                    self._reads_by_rank_0 = math.inf
            if waited > _SECONDS_FOR_RANK_0:
                raise TimeoutError(
                    f"context.pruned has waited {waited:.0f} s for rank 0 to read it too. "
                    "Read it equally often in every rank."
                )
            if waited > _SECONDS_BEFORE_NOTICE and not has_told:
                has_told = True
                log("picklesubmit: context.pruned waits for rank 0, which has read it less often")
        return self._pruned_from is not None and self._pruned_from <= self._reads

    def _write(self) -> None:
        """The file is written in place, as NFS may go on showing a file that has been replaced."""
        for folder in (self._path.parent.parent, self._path.parent) if self._reads == 1 else ():
            retry_io(functools.partial(folder.mkdir, exist_ok=True), self._sweep.path)
        facts = {"reads": self._reads, "pruned_from": self._pruned_from}
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(records.line(events.RANK_SYNC, 0, facts))

    def _read(self) -> None:
        """A record that is being overwritten fails its checksum, and is read again after the pause."""
        for record in records.RecordReader(self._path).read_new(most=1) if is_there(self._path) else ():
            self._reads_by_rank_0, self._pruned_from = record.facts["reads"], record.facts["pruned_from"]

    def _has_rank_0_ended(self) -> bool:
        reader = self._outcomes_of_rank_0
        return is_there(reader.path) and any(record.event in _ENDINGS for record in reader.read_new())
