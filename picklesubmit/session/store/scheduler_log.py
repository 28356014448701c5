"""What the scheduler said, kept in the folder because the scheduler forgets."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...options.allowances import Allowance
from ...picklerunner.format import events, records
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.system.shared_disk import retry_io
from .descriptions import known_fields
from .read_schedule import ReadSchedule

# An id goes into commands and scripts, and the folder may be somebody else's.
_JOB_ID = re.compile(r"\d+|local-\w+", re.ASCII)
# A file whose name begins so appears whole, and never grows.
_WRITTEN_ONCE = "once-"
_NOTE = re.compile(r"[^.].*\.rec")
# A fed sweep can have thousands of jobs. Their notes' names say it all, so that no keeper has to open them.
_JOB_IN_NAME = re.compile(rf"{_WRITTEN_ONCE}job-(\d+)-(\d+)-(\d+)-(\d+)\.rec", re.ASCII)
_FINDINGS = (events.STRANDED, events.NODES_SUBMIT, events.FULL_KEEPER)
_FEW_FILES, _OPENS_A_SECOND = 2, 8
_ELEMENTS_IN_A_BUCKET = 256
_LARGEST_ARRAY = 4_000_001


class Job(NamedTuple):
    """One array, or heterogeneous job. Its index or component ``i`` runs element ``offset + i``."""

    id: str
    cluster: str | None
    offset: int
    last_element: int
    heterogeneous: bool = False
    # It is above 0 if the job's elements go again with more.
    first_attempt: int = 0

    @property
    def is_local(self) -> bool:
        """A local job runs every attempt of every element of its submission."""
        return self.id.startswith("local-")

    def holds(self, element: int) -> bool:
        return self.is_local or self.offset <= element <= self.last_element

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


class Feeding(NamedTuple):
    """The submission's first jobs are queued, and any feeder may queue the rest."""

    # The submitter's SBATCH_* variables.
    defaults: dict[str, str]
    # How many jobs the user may have in the queue, if that was found to matter and Slurm told.
    site_limit: int | None = None
    # Where the submitter ran sbatch.
    directory: str | None = None


class Trouble(NamedTuple):
    """Why feeding is held up, or nothing if it no longer is. The highest ``serial`` counts."""

    serial: int = 0
    words: str = ""


class SchedulerLog:
    """Every writer appends to a file of its own, and reads those of all."""

    def __init__(self, folder: SubmissionFolder) -> None:
        self.jobs: dict[str, Job] = {}
        self.ends: dict[int, End] = {}
        self.cancelled: set[int] = set()
        # By task that was cancelled because an input did not succeed: words that name the input.
        self.blocked: dict[int, str] = {}
        # Elements that were cancelled while the disk had no room for a note of their end.
        self.cancelled_elements: set[int] = set()
        # No further task starts. A search says "why" and gives "advice"; ``max_failures`` says nothing.
        self.is_halted = False
        self.halt: dict[str, str] = {}
        self.pruned_by_hand: frozenset[int] = frozenset()
        # Tasks whose large value some client has found to fail its checksum.
        self.damaged: set[int] = set()
        self.feeding: Feeding | None = None
        # Those of ``_FINDINGS`` that a feeder has noted.
        self.findings: set[str] = set()
        self.trouble = Trouble()
        # By element: what it has been allowed since it ran out, and why Slurm would not queue it.
        self.allowances: dict[int, Allowance] = {}
        self.refusals: dict[int, str] = {}
        # It rises whenever ``job_of`` may give another job than before.
        self.revision = 0
        self._folder = folder
        # A fed sweep can have thousands of jobs, so they are kept by the elements that they cover.
        self._buckets: dict[int, list[Job]] = {}
        self._local_job: Job | None = None
        self._writer = os.urandom(4).hex()
        self._names: set[str] = set()
        self._readers: dict[str, records.RecordReader] = {}
        self._appended_files: ReadSchedule[str] = ReadSchedule(_FEW_FILES, _OPENS_A_SECOND)
        self._lock = threading.Lock()

    @property
    def is_stranded(self) -> bool:
        """Whether a keeper has found that it cannot feed the sweep from a node."""
        return events.STRANDED in self.findings

    @property
    def state_of_feeding(self) -> tuple[object, ...]:
        """It changes with every note of a feeder's that can change a verdict."""
        return self.revision, self.trouble, len(self.findings), len(self.refusals)

    def job_of(self, element: int) -> Job | None:
        near = self._buckets.get(element // _ELEMENTS_IN_A_BUCKET, ())
        holding = (job for job in near if job.holds(element) and self.is_current(job, element))
        return max(holding, key=lambda job: (len(job.id), job.id), default=self._local_job)

    def is_current(self, job: Job, element: int) -> bool:
        """False for a job in which the element has run out, once it has been allowed more."""
        return element not in self.allowances or job.first_attempt >= self.allowances[element].first_attempt

    def add_job(self, job: Job) -> None:
        if self._keep(job):
            with contextlib.suppress(OSError):  # The job can be found again by its tag.
                if self.feeding and not job.cluster:
                    name = f"{_WRITTEN_ONCE}job-{job.id}-{job.offset}-{job.last_element}-{job.first_attempt}"
                    records.publish(self._folder.notes_of(name), job_note(job))
                else:
                    self._append(job_note(job))

    def add_ends(self, ends: Mapping[int, End], *, urgent: bool = False) -> None:
        """Raises ``OSError`` if they could not be written. This process knows them all the same."""
        self.ends.update(ends)
        if ends:
            note = _one_for_each(events.END, ends)
            self.publish(note) if urgent else self._append(note)

    def add_allowances(self, allowances: Mapping[int, Allowance]) -> None:
        """They share a file with this writer's ends, so that no reader sees a later end without them."""
        self.allowances.update(allowances)
        if allowances:
            self.revision += 1
            self._append(growth_note(allowances))

    def publish(self, note: records.Chunks) -> None:
        """Write records that must not go unseen. A new file is read at once, unlike one that grows."""
        path = self._folder.notes_of(name_for_one_note())
        retry_io(lambda: records.publish(path, note), path.parent)
        for record in records.read_all(path):
            self._take_in(record)

    def add_damaged(self, task: int) -> None:
        with contextlib.suppress(OSError):  # Other clients then find it out when they load the value.
            self._append(records.encode(events.DAMAGED, task))

    def read_new(self, *, every_file: bool = True) -> bool:
        """Take in what others have written. Returns whether any of it was news."""
        news, names = False, set(os.listdir(self._folder.notes))
        for name in names - self._names:
            if named := _JOB_IN_NAME.fullmatch(name):
                offset, last, first_attempt = map(int, named.groups()[1:])
                news |= self._keep(Job(named[1], None, offset, last, first_attempt=first_attempt))
            elif _NOTE.fullmatch(name):
                self._readers[name] = records.RecordReader(self._folder.notes / name)
                self._appended_files.add(name)
            else:
                news |= self._take_in_flag(name)
        self._names |= names
        unread = [name for name in self._appended_files if every_file or not self._readers[name].offset]
        for name in dict.fromkeys([*unread, *self._appended_files.due()]):
            reader = self._readers[name]
            for record in reader.read_new():
                news |= self._take_in(record)
            if name.startswith(_WRITTEN_ONCE) and reader.offset and not reader.cut_short:
                self._appended_files.discard(name)
        return news

    def read_halt(self) -> None:
        """Call it once the note of a halt is known to exist. The launcher may not have filled it yet."""
        self.is_halted = True
        for record in records.RecordReader(self._folder.halted).read_new():
            self._take_in(record)

    def _take_in_flag(self, name: str) -> bool:
        tasks, elements = (self._folder.cancelled_by(name, what) for what in ("tasks", "elements"))
        self.cancelled.update(tasks)
        self.cancelled_elements.update(elements)
        return bool(tasks or elements)

    def _keep(self, job: Job) -> bool:
        """Returns whether it is new."""
        is_sound = _JOB_ID.fullmatch(job.id) and job.last_element - job.offset <= _LARGEST_ARRAY
        if not is_sound or job.id in self.jobs:
            return False
        self.jobs[job.id] = job
        self.revision += 1
        if job.is_local:
            self._local_job = job
        for bucket in range(
            job.offset // _ELEMENTS_IN_A_BUCKET, job.last_element // _ELEMENTS_IN_A_BUCKET + 1
        ):
            self._buckets.setdefault(bucket, []).append(job)
        return True

    def _take_in(self, record: records.Record) -> bool:
        if record.event == events.JOB:
            return self._keep(Job(**known_fields(Job, record.facts)))
        if record.event == events.END:
            end, known = End(**known_fields(End, record.facts)), self.ends.get(record.number)
            if known is None or known.time < end.time:
                self.ends[record.number] = end
                return True
        elif record.event == events.CANCEL and not record.facts.get("superseded"):
            self.cancelled.update(record.facts["tasks"])
            return True
        elif record.event == events.BLOCKED:
            self.blocked.update({int(task): words for task, words in record.facts["reasons"].items()})
        elif record.event == events.HALTED:
            self.is_halted, self.halt = True, self.halt or record.facts
            return True
        elif record.event == events.PRUNE:
            self.pruned_by_hand = self.pruned_by_hand.union(record.facts["tasks"])
        elif record.event == events.DAMAGED:
            self.damaged.add(record.number)
        return self._take_in_of_feeding(record)

    def _take_in_of_feeding(self, record: records.Record) -> bool:
        if record.event == events.FED:
            self.feeding = Feeding(**known_fields(Feeding, record.facts))
        elif record.event in _FINDINGS:
            self.findings.add(record.event)
        elif record.event == events.TROUBLE:
            self.trouble = max(self.trouble, Trouble(**known_fields(Trouble, record.facts)))
        elif record.event == events.GROWTH:
            new = Allowance(**known_fields(Allowance, record.facts))
            old = self.allowances.get(record.number, new)
            self.allowances[record.number] = max(old, new, key=lambda allowance: allowance.first_attempt)
            self.revision += 1
        elif record.event == events.REFUSAL:
            self.refusals.update(dict.fromkeys(record.facts["elements"], record.facts["words"]))
        else:
            return False
        return True

    def _append(self, chunks: records.Chunks) -> None:
        with self._lock:
            records.append(self._folder.notes_of(f"{self._writer}-{os.getpid()}"), chunks, retry=False)


def end_now(state: str, job: str | None, attempts: int, exit_code: str = "") -> End:
    return End(state, job, attempts, time.time(), exit_code)


def name_for_one_note() -> str:
    return f"{_WRITTEN_ONCE}{os.urandom(8).hex()}"


def job_note(job: Job) -> records.Chunks:
    return records.encode(events.JOB, 0, (), **job._asdict())


def cancel_note(tasks: list[int]) -> records.Chunks:
    """The runner follows these notes: it starts none of the tasks, and stops those that are packed."""
    return records.encode(events.CANCEL, tasks=tasks)


def blocked_note(reasons: Mapping[int, str]) -> records.Chunks:
    """It only explains. A note of their cancellation must follow."""
    return records.encode(events.BLOCKED, reasons=reasons)


def superseded_note(tasks: list[int]) -> records.Chunks:
    """A later submission has the tasks. To the runners, of every release, that is a cancellation."""
    return records.encode(events.CANCEL, tasks=tasks, superseded=True)


def prune_note(tasks: list[int]) -> records.Chunks:
    """For these tasks, ``context.pruned`` turns true."""
    return records.encode(events.PRUNE, tasks=tasks)


def feeding_note(feeding: Feeding) -> records.Chunks:
    return records.encode(events.FED, 0, (), **feeding._asdict())


def trouble_note(trouble: Trouble) -> records.Chunks:
    return records.encode(events.TROUBLE, 0, (), **trouble._asdict())


def growth_note(allowances: Mapping[int, Allowance]) -> records.Chunks:
    return _one_for_each(events.GROWTH, allowances)


def refusal_note(elements: Sequence[int], words: str) -> records.Chunks:
    return records.encode(events.REFUSAL, elements=elements, words=words)


def _one_for_each(event: str, facts: Mapping[int, End] | Mapping[int, Allowance]) -> records.Chunks:
    notes = (records.encode(event, element, (), **fields._asdict()) for element, fields in facts.items())
    return [chunk for note in notes for chunk in note]
