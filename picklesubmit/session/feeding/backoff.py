"""How long feeding has made no progress. That decides the gap before the next try, and when to give up."""

from __future__ import annotations

import contextlib
import json
import time
from typing import NamedTuple

from ...picklerunner.dependencies.disk import digest
from ...picklerunner.format import records
from ...picklerunner.format.layout import SubmissionFolder

SHORTEST_GAP, LONGEST_GAP = 5, 900
# How long to keep trying: after an outright refusal, and after a full queue or an outage.
SECONDS_FOR_REFUSAL, SECONDS_FOR_ANY_TROUBLE = 90 * 60, 12 * 3600


class Backoff(NamedTuple):
    """It is stored in the folder, because each keeper is a new process."""

    # A digest of the queue as the last feeder saw it, and the time at which it stopped changing.
    situation: str = ""
    since: float | None = None

    @classmethod
    def read(cls, folder: SubmissionFolder) -> Backoff:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return cls(**json.loads(folder.backoff.read_bytes()))
        return cls()

    def write(self, folder: SubmissionFolder) -> None:
        records.publish_json(folder.backoff, self._asdict())

    def after(self, situation: object, *, has_failed: bool) -> Backoff:
        """The clock starts at a failure, or at the first feeder that finds nothing changed."""
        seen = digest(repr((situation, has_failed)).encode())
        if seen == self.situation:
            return Backoff(seen, self.since or time.time())
        return Backoff(seen, time.time() if has_failed else None)

    @property
    def gap(self) -> int:
        """Each gap is as long as all the earlier ones together, so the gaps double."""
        return int(min(max(self.seconds_without_progress, SHORTEST_GAP), LONGEST_GAP)) if self.since else 0

    @property
    def seconds_without_progress(self) -> float:
        return time.time() - self.since if self.since else 0.0
