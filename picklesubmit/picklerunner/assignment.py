"""What a runner process has been started to do, and which tasks have been cancelled or pruned since."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import NamedTuple

from .format import events, protocol
from .format.layout import SubmissionFolder, parse_attempt_file
from .format.packed_inputs import RerunElement
from .format.protocol import RunnerSettings
from .format.rank_info import RankInfo
from .format.records import Record, RecordReader
from .system.shared_disk import is_there, retry_io

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_LISTINGS = 2.0


class Assignment(NamedTuple):
    """One rank of one attempt at an element."""

    folder: SubmissionFolder
    settings: RunnerSettings
    element: int
    attempt: int
    rank_info: RankInfo
    # True if a user ran helper.sh directly, so that no launcher writes the marker or opens the logs.
    by_hand: bool
    # The directory in which the set-up commands ended. Each task starts there.
    directory: str

    @classmethod
    def from_environment(cls, folder: SubmissionFolder) -> Assignment:
        settings = RunnerSettings.read(folder.runner_settings)
        element = int(os.environ[protocol.ELEMENT_VARIABLE])
        given = os.environ.get(protocol.ATTEMPT_VARIABLE)
        attempt = folder.next_attempt(element) if given is None else int(given)
        try:
            directory = os.getcwd()
        except OSError:  # The shared folder is unreachable. Each task waits for it before it starts.
            directory = os.environ.get("PWD", settings.working_directory)
        rank_info = RankInfo.from_environment(os.environ)
        return cls(folder, settings, element, attempt, rank_info, given is None, directory)

    @property
    def rerun(self) -> RerunElement | None:
        """What this element runs again, if it is an extra one for a single packed task."""
        return RerunElement.of(self.element, self.settings.hand_count) if self.settings.hand_count else None

    def outcomes(self, writer: int) -> Path:
        """The file that a rank or a task process writes in this attempt."""
        return self.folder.outcomes(self.element, self.attempt, writer)

    def facts_of_input_file(self, input_file: int) -> dict[str, int]:
        """The facts by which a later attempt finds a task's input file, which is stored as "hand" here."""
        return {} if input_file == self.element else {"hand": input_file}

    def attempts_of(self, element: int) -> list[int]:
        names = retry_io(lambda: os.listdir(self.folder.attempts), self.folder.path)
        parsed = filter(None, map(parse_attempt_file, names))
        return sorted({attempt for owner, attempt, _ in parsed if owner == element})

    def outcomes_of(self, element: int, attempt: int) -> list[Record]:
        """The records of all the task processes of a packed attempt."""
        writers = range(self.settings.tasks_at_once or 1)
        return [record for writer in writers for record in self.earlier_outcomes(element, attempt, writer)]

    def records_of(self, task: int) -> list[Record]:
        """All that rank 0 has stored of a task in this submission, oldest attempt first."""
        attempts = [(self.element, attempt) for attempt in range(self.attempt + 1)]
        if rerun := self.rerun:
            attempts[:0] = [(rerun.origin, attempt) for attempt in self.attempts_of(rerun.origin)]
        stored = (record for element, attempt in attempts for record in self.outcomes_of(element, attempt))
        return [record for record in stored if record.number == task]

    def earlier_outcomes(self, element: int, attempt: int, writer: int) -> list[Record]:
        """Waits if the folder is unreachable, because overlooking a file would run its tasks again."""
        path = self.folder.outcomes(element, attempt, writer)

        def read_once() -> list[Record]:
            if is_there(path):
                return RecordReader(path).read_existing(past_damage=True)
            path.parent.stat()
            return []

        return retry_io(read_once, self.folder.path)


def latest_settings(own: SubmissionFolder) -> RunnerSettings | None:
    """The settings of the latest later submission, if any. It may have hidden or retried tasks meanwhile."""
    numbers = (int(name) for name in os.listdir(own.sweep.submissions) if name.isdigit())
    later = (own.sweep.submission(n).runner_settings for n in sorted(numbers, reverse=True) if n > own.number)
    return next((_read_settings(path) for path in later if path.exists()), None)


_read_settings = functools.lru_cache(1)(RunnerSettings.read)


class NotedTasks:
    """The tasks that the notes of one event name: those that are cancelled, or those that are pruned."""

    def __init__(self, folder: SubmissionFolder, event: str) -> None:
        """Waits if the folder is unreachable, because a cancelled task may belong to another job now."""
        self._event = event
        self.tasks: set[int] = set()
        # Whether no further task may start, which the same listing shows.
        self.is_halted = False
        self._folder, self._notes = folder, folder.notes
        self._read = {folder.node_note.name}  # It is large, and names no task.
        self._changed_at, self._listed_at = 0, 0.0
        retry_io(self._read_new, folder.path)

    def read_if_due(self, most_seconds: float) -> None:
        """NFS may answer from its cache that the folder is unchanged, so it is listed now and then anyway."""
        is_stale = time.monotonic() > self._listed_at + most_seconds
        if is_stale or self._notes.stat().st_mtime_ns != self._changed_at:
            self._read_new()

    def _read_new(self) -> None:
        """A cancel or prune note is always a new file, which appears whole, so no file is read twice."""
        changed_at = self._notes.stat().st_mtime_ns
        for name in set(os.listdir(self._notes)) - self._read:
            for record in RecordReader(self._notes / name).read_new():
                if record.event == self._event:
                    self.tasks.update(record.facts["tasks"])
            if self._event == events.CANCEL:
                self.tasks.update(self._folder.cancelled_by(name, "tasks"))
            self.is_halted |= name == self._folder.halted.name
            self._read.add(name)
        self._changed_at, self._listed_at = changed_at, time.monotonic()


class PruneNotes:
    """The tasks that ``sweep.prune`` has named. A process keeps one instance, so notes are seldom read."""

    def __init__(self, assignment: Assignment) -> None:
        self._folder = assignment.folder
        self._noted: NotedTasks | None = None
        self._next_look = 0.0

    def __contains__(self, task: int) -> bool:
        if time.monotonic() >= self._next_look:
            with contextlib.suppress(OSError):  # The notes will still be there at the next look.
                self._noted = self._noted or NotedTasks(self._folder, events.PRUNE)
                self._noted.read_if_due(_SECONDS_BETWEEN_LISTINGS)
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self._noted is not None and task in self._noted.tasks
