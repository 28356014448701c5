"""What the scheduler said, kept in the folder because the scheduler forgets."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from ...picklerunner import events, records
from ...picklerunner.layout import SubmissionFolder
from .descriptions import known_fields

# An id goes into commands and scripts, and the folder may be somebody else's.
_JOB_ID = re.compile(r"\d+|local-\w+", re.ASCII)


class Job(NamedTuple):
    """One array, or heterogeneous job. Its index or component ``i`` runs element ``offset + i``."""

    id: str
    cluster: str | None
    offset: int
    last_element: int
    heterogeneous: bool = False

    def holds(self, element: int) -> bool:
        return self.offset <= element <= self.last_element

    def id_of(self, element: int) -> str:
        return f"{self.id}{'+' if self.heterogeneous else '_'}{element - self.offset}"


class End(NamedTuple):
    """The scheduler's last word on an element."""

    state: str
    # The element's id, or None if it was never queued.
    job: str | None
    # It says nothing of later attempts than the first this many.
    attempts: int
    time: float
    exit_code: str = ""


class SchedulerLog:
    """Every writer appends to a file of its own, and reads those of all."""

    def __init__(self, folder: SubmissionFolder) -> None:
        self.jobs: dict[str, Job] = {}
        self.ends: dict[int, End] = {}
        self.cancelled: set[int] = set()
        # Tasks whose large value some client has found to fail its checksum.
        self.damaged: set[int] = set()
        self._folder = folder
        self._writer = os.urandom(4).hex()
        self._readers: dict[str, records.RecordReader] = {}
        self._lock = threading.Lock()

    def job_of(self, element: int) -> Job | None:
        holding = (job for job in list(self.jobs.values()) if job.holds(element))
        return max(holding, key=lambda job: (len(job.id), job.id), default=None)

    def add_job(self, job: Job) -> None:
        if self.jobs.get(job.id) != job:
            self.jobs[job.id] = job
            with contextlib.suppress(OSError):  # The job can be found again by its tag.
                self._append(records.encode(events.JOB, 0, (), **job._asdict()))

    def add_ends(self, ends: Mapping[int, End], *, patient: bool = False) -> None:
        """Raises ``OSError`` if they could not be written. This process knows them all the same."""
        self.ends.update(ends)
        if ends:
            notes = (
                records.encode(events.END, element, (), **end._asdict()) for element, end in ends.items()
            )
            self._append([chunk for note in notes for chunk in note], patient=patient)

    def add_cancelled(self, tasks: list[int]) -> None:
        """The runner follows these notes: it starts none of the tasks, and stops those that are packed."""
        self._append(cancel_note(tasks), patient=True)
        self.cancelled.update(tasks)

    def add_damaged(self, task: int) -> None:
        with contextlib.suppress(OSError):  # Other clients then find it out when they load the value.
            self._append(records.encode(events.DAMAGED, task))

    def read_new(self) -> bool:
        """Take in what others have written. Returns whether any of it was news."""
        news = False
        for name in os.listdir(self._folder.notes):
            if name not in self._readers:
                self._readers[name] = records.RecordReader(self._folder.notes / name)
            for record in self._readers[name].read_new():
                news |= self._take_in(record)
        return news

    def _take_in(self, record: records.Record) -> bool:
        if record.event == events.JOB:
            job = Job(**known_fields(Job, record.facts))
            return bool(_JOB_ID.fullmatch(job.id)) and self.jobs.setdefault(job.id, job) is job
        if record.event == events.END:
            end, known = End(**known_fields(End, record.facts)), self.ends.get(record.number)
            if known is None or known.time < end.time:
                self.ends[record.number] = end
                return True
        elif record.event == events.CANCEL:
            self.cancelled.update(record.facts["tasks"])
            return True
        elif record.event == events.DAMAGED:
            self.damaged.add(record.number)
        return False

    def _append(self, chunks: records.Chunks, *, patient: bool = False) -> None:
        with self._lock:
            records.append(self._folder.notes_of(f"{self._writer}-{os.getpid()}"), chunks, patient=patient)


def end_now(state: str, job: str | None, attempts: int, exit_code: str = "") -> End:
    return End(state, job, attempts, time.time(), exit_code)


def cancel_note(tasks: list[int]) -> records.Chunks:
    return records.encode(events.CANCEL, tasks=tasks)
