"""What a runner process has been started to do, and which of its tasks have been called off since."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from . import events, protocol
from .layout import SubmissionFolder
from .protocol import RunnerSettings
from .rank_info import RankInfo
from .records import Record, RecordReader
from .shared_disk import is_there, patiently


class Assignment(NamedTuple):
    """One rank of one attempt at an element."""

    folder: SubmissionFolder
    settings: RunnerSettings
    element: int
    attempt: int
    rank_info: RankInfo
    # True if a user ran helper.sh directly, so that no launcher writes the marker or opens the logs.
    by_hand: bool

    @classmethod
    def from_environment(cls, folder: SubmissionFolder) -> Assignment:
        settings = RunnerSettings.read(folder.runner_settings)
        element = int(os.environ[protocol.ELEMENT_VARIABLE])
        given = os.environ.get(protocol.ATTEMPT_VARIABLE)
        attempt = folder.next_attempt(element) if given is None else int(given)
        return cls(folder, settings, element, attempt, RankInfo.from_environment(os.environ), given is None)

    def outcomes(self, writer: int) -> Path:
        """The file that a rank or a lane writes in this attempt."""
        return self.folder.outcomes(self.element, self.attempt, writer)

    def earlier_outcomes(self, attempt: int, writer: int) -> list[Record]:
        """Waits if the folder is unreachable, because overlooking a file would run its tasks again."""
        path = self.folder.outcomes(self.element, attempt, writer)

        def read_once() -> list[Record]:
            if is_there(path):
                return RecordReader(path).read_existing(past_damage=True)
            path.parent.stat()
            return []

        return patiently(read_once, self.folder.path)


class Cancellations:
    """The tasks that a cancel note names. They must not start, whether they are packed or not."""

    def __init__(self, folder: SubmissionFolder) -> None:
        """Waits if the folder is unreachable, because a task that is named may belong to another job now."""
        self.tasks: set[int] = set()
        self._notes = folder.notes
        self._readers: dict[str, RecordReader] = {}
        patiently(self.read_new, folder.path)

    def read_new(self) -> None:
        for name in os.listdir(self._notes):
            for record in self._readers.setdefault(name, RecordReader(self._notes / name)).read_new():
                if record.event == events.CANCEL:
                    self.tasks.update(record.facts["tasks"])
