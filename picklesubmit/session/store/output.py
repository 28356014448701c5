"""What a task has printed. A lone task has its logs to itself; a packed one has stretches of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from ...picklerunner.shared_disk import exists, is_there, patiently
from .attempt_log import Attempt, Start, starts_until
from .descriptions import Submission

Stream = Literal["stdout", "stderr"]


class Stretch(NamedTuple):
    path: Path
    start: int = 0
    end: int | None = None

    def read(self, most: int | None = None) -> bytes:
        """With ``most``, only that many bytes from the end."""

        def read_once() -> bytes:
            # A log with a name of the user's is a link, and either end may have been looked for too early.
            if not (exists(self.path) or (is_there(self.path) and is_there(self.path.resolve()))):
                return b""
            with self.path.open("rb") as file:
                end = os.fstat(file.fileno()).st_size if self.end is None else self.end
                start = self.start if most is None else max(self.start, end - most)
                file.seek(start)
                return file.read(max(0, end - start))

        return patiently(read_once, self.path)


def stretches(
    submission: Submission,
    element: int,
    attempts_of: Callable[[int], Sequence[Attempt]],
    latest_start: Start | None,
    stream: Stream,
    rank: int = 0,
) -> list[Stretch]:
    """One for each start of a packed task, oldest first. The last may be open-ended."""
    name = submission.folder.stdout if stream == "stdout" else submission.folder.stderr
    if not submission.packed:
        return [Stretch(name(element, rank))] if attempts_of(element) else []
    side = 0 if stream == "stdout" else 1
    starts = sorted(starts_until(latest_start), key=lambda start: start.record.facts["time"])
    return [
        Stretch(
            name(start.element, start.lane),
            offsets[side],
            _next_offset(attempts_of(start.element), start, side),
        )
        for start in starts
        if rank == 0 and (offsets := start.record.facts["logs"])
    ]


def _next_offset(attempts: Sequence[Attempt], start: Start, side: int) -> int | None:
    later = (attempt.first_starts.get(start.lane) for attempt in attempts if attempt.number > start.attempt)
    for record in filter(None, chain(start.following, later)):
        if offsets := record.facts["logs"]:
            return int(offsets[side])
    return None
