"""Keeping two runs of one task apart: waiting for a cancelled run, and noticing another run's value."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from .assignment import Assignment
from .format import events
from .format.layout import SubmissionFolder
from .format.packed_inputs import RerunElement
from .format.protocol import Ending, Marker, RunnerSettings
from .format.records import RecordReader
from .system.shared_disk import log

# Slurm kills a cancelled job after KillWait, which is 30 s by default.
MOST_SECONDS_TO_DIE = 120.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_ENDS_OF_A_RUN = (events.DONE, events.ERROR, events.STOPPED, events.PAUSED, events.SETBACK, events.FAILED)


class Run(NamedTuple):
    submission: int
    element: int
    attempt: int
    writer: int
    task: int


def await_end(folder: SubmissionFolder, settings: RunnerSettings, task: int) -> None:
    """Waits for the task's cancelled run, whose last save must not overwrite what its retry saves."""
    if not (settings.dying_runs and (fields := settings.dying_runs.get(str(task)))):
        return
    run = Run(*fields)
    began, pause = time.time(), _SHORTEST_PAUSE
    with contextlib.suppress(OSError):
        began = min(began, folder.runner_settings.stat().st_mtime)
    while time.time() < began + MOST_SECONDS_TO_DIE:
        with contextlib.suppress(OSError):
            if _has_ended(folder.sweep.submission(run.submission), run):
                return
        if pause == _SHORTEST_PAUSE:
            log(f"picklesubmit: task {task} waits for its cancelled run to end")
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE, 2 * pause)


def _has_ended(folder: SubmissionFolder, run: Run) -> bool:
    from .system import job_state  # It imports subprocess, which most tasks can do without.

    marker = Marker.read(folder.marker(run.element, run.attempt))
    if marker is None:
        return True
    if marker.ending:
        # srun waits only so long for a task that ignores TERM, so a stopped launcher may end before its task.
        return not (marker.ending is Ending.STOPPED and job_state.is_being_killed(marker.job))
    stored = RecordReader(folder.outcomes(run.element, run.attempt, run.writer)).read_new()
    own = [
        record.event
        for record in stored
        if record.number == run.task and record.event not in (events.SUMMARY, events.FINISHING)
    ]
    return (bool(own) and own[-1] in _ENDS_OF_A_RUN) or job_state.has_stopped(marker.job)


class OtherAttempts:
    """Follows the values that other attempts of a packed element store. Slurm may start a job twice."""

    def __init__(self, assignment: Assignment) -> None:
        """Create this before the earlier attempts are first read, so that no value is missed in between."""
        self._assignment, self._folder = assignment, assignment.folder
        self._readers: dict[Path, RecordReader] = {}
        self._tasks: set[int] = set()
        self._next_attempt = assignment.attempt + 1
        for attempt in range(assignment.attempt):
            with contextlib.suppress(OSError):
                if not (Marker.read(self._folder.marker(assignment.element, attempt)) or Marker("")).ending:
                    self._follow(assignment.element, attempt)

    def tasks_with_values(self) -> set[int]:
        with contextlib.suppress(OSError):  # The values will still be there at the next look.
            while self._folder.marker(self._assignment.element, self._next_attempt).exists():
                self._follow(self._assignment.element, self._next_attempt)
                self._next_attempt += 1
            for reader in self._readers.values():
                values = (record for record in reader.read_new() if record.event == events.DONE)
                self._tasks.update(record.number for record in values if record.is_intact())
        return self._tasks

    def have_value(self, task: int) -> bool:
        """For a task that has been started before, and so may have a value from a rerun element."""
        element, element_count = self._assignment.element, self._assignment.settings.hand_count
        if element_count and not self._assignment.rerun:
            rerun = RerunElement(task, element).element(element_count)
            with contextlib.suppress(OSError):
                if self._assignment.attempt and self._folder.marker(rerun, 0).exists():
                    for attempt in range(self._folder.next_attempt(rerun)):
                        self._follow(rerun, attempt)
        return task in self.tasks_with_values()

    def _follow(self, element: int, attempt: int) -> None:
        for writer in range(self._assignment.settings.tasks_at_once or 1):
            path = self._folder.outcomes(element, attempt, writer)
            self._readers.setdefault(path, RecordReader(path))
