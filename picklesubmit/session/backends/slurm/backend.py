"""Starting, watching and cancelling one submission on Slurm."""

from __future__ import annotations

import shutil
import time
from collections.abc import Collection, Iterable, Sequence

from ....errors import MaybeQueued, PickleSubmitError, warn
from ....options.allowances import Allowance
from ....picklerunner.format.records import Chunks
from ...scheduler import queue, replies, site
from ...scheduler.controller import Controller
from ...scheduler.queue import Queue, QueueSnapshot
from ...scheduler.replies import Row
from ...settings import settings
from ...state import ABSENT, DROPPED, ElementStatus
from ...store.descriptions import Submission
from ...store.scheduler_log import Job, SchedulerLog, feeding_note, job_note
from ..base import Answer, Backend, StagedSubmission
from . import arrays
from .later_parts import SoFar
from .room import Room
from .submit import Submitter

# Accounting may show these for an element that is about to run again, which only squeue would tell.
_MAY_BE_REQUEUED = ("PREEMPTED", "NODE_FAIL")


class SlurmBackend(Backend):
    def __init__(self, submission: Submission, scheduler_log: SchedulerLog) -> None:
        self._submission = submission
        self._scheduler_log = scheduler_log
        self._watched: Collection[int] = ()
        # The scheduler log's revision when the watched jobs, and the answer, were last worked out.
        self._watched_revision = self._answered_revision = 0
        self._snapshot: QueueSnapshot | None = None
        self._checked: QueueSnapshot | None = None
        self._answer: Answer | None = None
        self._warned_of: set[str] = set()

    def start(self, parts: Sequence[StagedSubmission]) -> None:
        there, option = self._submission.node_folder.sweep.path, self._submission.folder_option
        site.warn_if_folder_is_local(there, self._controller, option)
        if feeding := Submitter(parts, self._scheduler_log).submit():
            self.share([*self._job_notes(self._scheduler_log.jobs), *feeding_note(feeding)])

    def queue_more(self, elements: list[int], allowance: Allowance | None, room: Room, so_far: SoFar) -> None:
        """Queue as many of the elements as the site takes, as a later part of a submission that is fed."""
        notes = self._scheduler_log
        earlier = set(notes.jobs)
        try:
            if elements and notes.feeding:
                submitter = Submitter.of_later_part(self._submission, notes, allowance, so_far)
                submitter.queue_what_fits(elements, room, notes.feeding.site_limit)
        finally:
            if new := notes.jobs.keys() - earlier:
                self.send_note(self._job_notes(new))

    def share(self, note: Chunks) -> None:
        self.send_note(note)
        self._scheduler_log.publish(note)

    def rows_since(self, moment: float) -> list[Row] | None:
        """All of the user's jobs, unless the latest reply is older than that or may leave some out."""
        snapshot = self._queue.latest
        return (
            snapshot.queued
            if snapshot and snapshot.asked_at >= moment and not self._gap_in(snapshot)
            else None
        )

    def _job_notes(self, ids: Iterable[str]) -> Chunks:
        return [chunk for job_id in ids for chunk in job_note(self._scheduler_log.jobs[job_id])]

    def take_back(self) -> None:
        # Later arrays go first, or they would start in the places that the earlier ones free.
        ids = list(reversed(self._scheduler_log.jobs))
        if ids and not (reply := self._controller.run("scancel", *ids)).ok:
            raise MaybeQueued(f"Job {', '.join(ids)} was queued, and could not be cancelled: {reply.words}")

    def answer(self) -> Answer | None:
        snapshot, notes = self._queue.latest, self._scheduler_log
        # The notes say which job has each element, so new ones can change what an old reply means.
        if snapshot and (snapshot is not self._snapshot or notes.revision != self._answered_revision):
            self._snapshot, self._answer = snapshot, self._interpret(snapshot)
            self._answered_revision = notes.revision
        if snapshot and self._watched and snapshot is not self._checked:
            self._checked = snapshot
            self._warn_of_gaps(snapshot)
        return self._answer

    def ask(self, elements: Collection[int], since: float, patience: float) -> None:
        if not (self._scheduler_log.jobs or "host" in self._submission.options or shutil.which("squeue")):
            # It cannot have been queued here.
            self._answer = Answer(time.monotonic(), lambda _: ElementStatus(ABSENT))
            return
        if elements is not self._watched or self._scheduler_log.revision != self._watched_revision:
            self._watched, self._watched_revision = elements, self._scheduler_log.revision
            wanted = self._indices_by_job(elements)
            self._queue.want(self, {job.id: indices for job, indices in wanted.items()})
        self._queue.ask(since, patience)
        self._warn_of_silence()

    def _warn_of_silence(self) -> None:
        trouble = self._queue.trouble
        if trouble and time.monotonic() - trouble[1] > settings.grace:
            self._warn_once("silence", f"Slurm is not answering: {trouble[0]}")

    def _warn_of_gaps(self, snapshot: QueueSnapshot) -> None:
        if gap := self._gap_in(snapshot):
            self._warn_once("squeue", gap)
        if unread := [
            line for line in snapshot.unread_in_accounting if arrays.is_ours(line, self._submission)
        ]:
            self._warn_once("sacct", replies.complaint("sacct", unread[0]), "A job's end may go unexplained.")

    def _gap_in(self, snapshot: QueueSnapshot) -> str | None:
        """Why an element's absence from the queue would prove nothing, if so."""
        unclear = [
            "|".join(map(str, row))
            for row in snapshot.queued
            if row.array in self._scheduler_log.jobs
            and not (arrays.is_ours(row, self._submission) or arrays.is_foreign(row, self._submission))
        ]
        if unread := self._lines_about_us(snapshot.unread_in_queue) or unclear:
            return replies.complaint("squeue", unread[0])
        if snapshot.is_hidden:
            return "squeue shows no jobs of this sweep's owner: the site hides them (PrivateData)"
        left_out = [job.id for job, _ in self._ours(snapshot.accounted) if job.id in snapshot.left_out]
        return f"squeue leaves out job {left_out[0]}, which sacct and scontrol show" if left_out else None

    def _warn_once(self, kind: str, what: str, effect: str = "A lost job would go unseen.") -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            warn(f"{what}\nResults still arrive. {effect}")

    def cancel(self, elements: Collection[int]) -> None:
        """Whatever the queue says of a job, scancel is sent; unless its id is seen to be another job's."""
        rows, listing = queue.list_jobs(self._submission.user, self._controller)
        shown = {job.id for job, _ in self._ours(rows or [])}
        taken = {row.array for row in rows or () if arrays.is_foreign(row, self._submission)}
        targets = [
            job.id if job.heterogeneous else f"{job.id}_[{indices}]"
            # Later arrays go first, or they would start in the places that the earlier ones free.
            for job in sorted(self._scheduler_log.jobs.values(), key=lambda job: job.offset, reverse=True)
            if (indices := replies.compress_indices(e - job.offset for e in elements if job.holds(e)))
            and (job.id in shown or not (job.id in taken or self._is_another_job(job.id)))
        ]
        problem = None
        if targets and not (reply := self._controller.run("scancel", *targets)).ok:
            problem = reply.words
        elif not all(
            map(self._scheduler_log.job_of, elements)
        ):  # Only the queue could tell of a job that has them.
            if rows is None:
                problem = queue.why_no_list(listing)
            elif unread := self._lines_about_us(replies.unread_lines(listing.stdout)):
                problem = replies.complaint("squeue", unread[0])
        if problem:
            raise PickleSubmitError(f"Could not cancel: {problem}\nThe tasks may still run. Try again.")

    def _is_another_job(self, job_id: str) -> bool:
        """Slurm reuses ids. scancel's own filters will not do: on 22.05 they take the whole array."""
        reply = self._controller.run("scontrol", "--oneliner", "show", "job", job_id)
        return "JobId=" in reply.stdout and not arrays.is_ours(reply.stdout, self._submission)

    def _lines_about_us(self, lines: list[str]) -> list[str]:
        return [
            line
            for line in lines
            if arrays.is_ours(line, self._submission)
            or replies.begins_with_id(line, self._scheduler_log.jobs)
        ]

    @property
    def _controller(self) -> Controller:
        usual = Controller.of(self._submission.options)
        named = (job.cluster for job in self._scheduler_log.jobs.values())
        return usual._replace(cluster=next(named, None) or usual.cluster)

    @property
    def _queue(self) -> Queue:
        return queue.shared(self._submission.user, self._controller)

    def _indices_by_job(self, elements: Collection[int]) -> dict[Job, set[int]]:
        indices: dict[Job, set[int]] = {}
        for element in elements:
            if job := self._scheduler_log.job_of(element):
                indices.setdefault(job, set()).add(element - job.offset)
        return indices

    def _ours(self, rows: list[Row]) -> list[tuple[Job, Row]]:
        """Also adopts jobs that carry our tag but that nobody has noted."""
        ours, cluster = [], self._controller.cluster
        for row in rows:
            if arrays.is_ours(row, self._submission):
                job = self._scheduler_log.jobs.get(row.array) or arrays.tagged_job(
                    row, self._submission, cluster
                )
                if job:
                    self._scheduler_log.add_job(job)
                    ours.append((job, row))
        return ours

    def _statuses(self, rows: list[Row]) -> dict[int, ElementStatus]:
        statuses: dict[int, ElementStatus] = {}
        # Where a script was queued twice, a live job counts before an ended one, then the later.
        for job, row in sorted(
            self._ours(rows), key=lambda p: (not ElementStatus(p[1].state).ended, int(p[0].id))
        ):
            for index in replies.expand_indices(row.indices):
                element = job.offset + index
                if self._scheduler_log.is_current(job, element):
                    statuses[element] = ElementStatus(
                        row.state, job.id_of(element), row.reason, row.exit_code
                    )
        leader = statuses.get(0)
        if self._submission.is_component and leader and leader.state not in ("FAILED", "COMPLETED"):
            # When the first component is ended, the others are killed and are said to have failed.
            return {
                e: own._replace(state=leader.state) if own.state == "FAILED" else own
                for e, own in statuses.items()
            }
        return statuses

    def _interpret(self, snapshot: QueueSnapshot) -> Answer:
        queued, accounted = self._statuses(snapshot.queued), self._statuses(snapshot.accounted)
        arrays_in_queue = {job.id for job, _ in self._ours(snapshot.queued)}
        ids_taken = {row.array for row in snapshot.queued} - arrays_in_queue
        is_partial, allowances = self._gap_in(snapshot) is not None, dict(self._scheduler_log.allowances)
        known_jobs = set(self._scheduler_log.jobs)

        def status_of(element: int) -> ElementStatus | None:
            job = self._scheduler_log.job_of(element)
            # It may have been allowed more since, which makes the job that this answer knows an earlier one.
            if self._scheduler_log.allowances.get(element) != allowances.get(element):
                return None
            # Without the note of a job, its rows may have been taken for those of another with the same id.
            if job and job.id not in known_jobs:
                return None
            if element in queued:
                return queued[element]
            if (end := accounted.get(element)) and end.ended:
                return None if is_partial and end.state in _MAY_BE_REQUEUED else end
            if is_partial:
                return None
            if job is None:
                return ElementStatus(ABSENT)
            if job.id not in snapshot.looked_up | ids_taken:
                return None
            # An element that is cancelled while pending leaves no trace, but for the gap in its array.
            return ElementStatus(DROPPED if job.id in arrays_in_queue else ABSENT, job.id_of(element))

        return Answer(snapshot.asked_at, status_of)
