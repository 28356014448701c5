"""Feeding once: queue what there is room for, and leave a keeper that will do so again.

The keeper, an element that stands in for it, and a client all do the same.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import SubmitError
from ...picklerunner.format import events
from ...picklerunner.format.layout import SweepFolder
from ..backends.slurm.room import Room
from ..store.scheduler_log import growth_note, refusal_note
from .backlog import Awaited, Backlog, by_keeper
from .backoff import SECONDS_FOR_ANY_TROUBLE, SECONDS_FOR_REFUSAL, SHORTEST_GAP, Backoff
from .keeper_job import KeeperJob, Wake, on_any, on_first
from .lock import feeding_lock

# Slurm's words where a partition's AllocNodes bars the node on which sbatch runs.
_NODE_IS_BARRED = "Access/permission denied"


class Postponed(Exception):
    """This pass could not finish, and no keeper may be queued. The caller must try again later."""


class Stranded(Exception):
    """The nodes cannot feed the sweep, so only a client can."""


class OwnJob(NamedTuple):
    """The job in which a feeder runs: a keeper, or an element that stands in for it."""

    id: str
    is_keeper: bool


class Feeder:
    def __init__(self, sweep: SweepFolder, survey: Callable[[], list[Backlog]]) -> None:
        """``survey`` reads the folder and asks Slurm anew."""
        self._sweep, self._survey = sweep, survey

    def feed(self, keeper_name: str, *, patience: float, own_job: OwnJob | None = None) -> FeedingPass | None:
        """Feed the submissions that the keeper of that name serves. Returns None if they need nothing.

        Raises:
            Postponed, OSError: The caller must see to another try.
            Stranded: Only in a job.
        """
        with feeding_lock(self._sweep, patience) as heartbeat:
            if not heartbeat:
                raise Postponed("another process is feeding the sweep")
            began = time.monotonic()
            if not (backlogs := by_keeper(self._survey()).get(keeper_name)):
                return None
            if (rows := backlogs[-1].backend.rows_since(began)) is None:
                raise Postponed("squeue gives no reply that can be read")
            feeding = FeedingPass(backlogs, Room(rows, self._sweep), heartbeat, own_job)
            feeding.run()
            return feeding


class FeedingPass:
    """What a feeder does while it holds the lock."""

    def __init__(self, backlogs: list[Backlog], room: Room, heartbeat: Path, own_job: OwnJob | None) -> None:
        self.room = room
        self.keeper: KeeperJob | None = None
        # Why Slurm did not take a keeper.
        self.keeper_refusal: SubmitError | None = None
        self.has_queued_keeper = False
        self._backlogs, self._latest = backlogs, backlogs[-1]
        self._heartbeat, self._own_job = heartbeat, own_job
        # The first refusal that a lack of room does not explain, and what Slurm refused outright.
        self._trouble: Exception | None = None
        self._refused: list[tuple[Backlog, str]] = []

    def run(self) -> None:
        for backlog in (backlog for backlog in self._backlogs if backlog.growing):
            backlog.backend.share(growth_note(backlog.growing))
        # The next keeper is queued first, so that it has a place and outlives this process.
        self._find_or_queue_keeper()
        if self._defer_to_running_keeper():
            return
        if not self.keeper and self._own_job and self._own_job.id in self.room.elements:
            # This element is about to end. Its place counts as free, since no keeper will refill it.
            self.room.elements.remove(self._own_job.id)
        has_unqueued = self._queue_parts()
        if has_unqueued and self.keeper and not (self.room.elements or self._trouble):
            self._dismiss_keeper()  # It has taken the last place.
            has_unqueued = self._queue_parts()
        if has_unqueued or any(backlog.may_yet_grow or backlog.awaited for backlog in self._backlogs):
            self._arrange_next_pass(_conditions(self._backlogs, self.room, has_unqueued))
        else:
            self._dismiss_keeper()

    def _find_or_queue_keeper(self) -> None:
        latest, own_id = self._latest, self._own_job and self._own_job.id
        for row in self.room.keepers_of(latest.submission):
            if row.state == "PENDING" and row.array != own_id:
                keeper = KeeperJob(row.array, latest.submission)
                if self.keeper or (row.can_never_start and latest.note_finding(events.FULL_KEEPER)):
                    keeper.dismiss()
                    self.room.keeper_count -= 1
                else:
                    self.keeper = keeper
        if self.keeper or (latest.notes.is_stranded and not self._own_job):
            return
        try:
            self.keeper, self.has_queued_keeper = KeeperJob.queue(latest), True
        except SubmitError as refusal:
            self.keeper_refusal = refusal
            is_barred = _NODE_IS_BARRED in str(refusal) and events.NODES_SUBMIT not in latest.notes.findings
            if is_barred and self._own_job and self._own_job.is_keeper:
                raise Stranded(refusal) from None
            return
        self.room.keeper_count += 1
        if self._own_job:
            with contextlib.suppress(OSError):
                latest.note_finding(events.NODES_SUBMIT)

    def _defer_to_running_keeper(self) -> bool:
        """Over SSH, the client's lock does not exclude a running keeper, so that keeper makes the pass."""
        submission = self._latest.submission
        running = [row.array for row in self.room.keepers_of(submission) if row.state == "RUNNING"]
        if self._own_job or not (running and submission.node_root):
            return False
        if self.keeper:
            self.keeper.wake_on(Wake(on_any("afterany", running), 0))
        return True

    def _queue_parts(self) -> bool:
        """Returns whether some elements are left."""
        has_unqueued = False
        for backlog in self._backlogs:
            try:
                has_unqueued |= not self._queue_parts_of(backlog)
            except (SubmitError, OSError) as trouble:
                has_unqueued, self._trouble = True, self._trouble or trouble
                if isinstance(trouble, SubmitError) and trouble._reason == "refused":
                    self._refused.append((backlog, str(trouble)))
        return has_unqueued

    def _queue_parts_of(self, backlog: Backlog) -> bool:
        """Returns whether all of its elements are queued."""
        for part, allowance in backlog.parts():
            elements = [element for element in part if not backlog.notes.job_of(element)]
            most = backlog.most_elements
            wanted = elements[: max(0, most - len(self.room.elements))] if most else elements
            os.utime(self._heartbeat)
            backlog.backend.queue_more(wanted, allowance, self.room, backlog.so_far)
            if not all(map(backlog.notes.job_of, elements)):
                return False
        return True

    def _arrange_next_pass(self, conditions: list[str]) -> None:
        trouble = self._describe_trouble(conditions)
        folder = self._latest.submission.folder
        # If a part is refused, the coming and going of the user's other jobs is no progress.
        awaited = [] if self._trouble else conditions
        situation = self.room.elements, awaited, [len(backlog.unqueued) for backlog in self._backlogs]
        backoff = Backoff.read(folder).after(situation, has_failed=bool(trouble))
        with contextlib.suppress(OSError):  # If the disk stays full, the next feeder fails to take the lock.
            backoff.write(folder)
            for backlog in self._backlogs:
                backlog.note_trouble(trouble)
        patience = SECONDS_FOR_REFUSAL if self._refused else SECONDS_FOR_ANY_TROUBLE
        if (self._trouble or not conditions) and backoff.seconds_without_progress > patience:
            self._give_up(trouble)
        elif self.keeper:
            self._tell_keeper(Wake(awaited, backoff.gap))
        elif self._own_job and self._own_job.is_keeper:
            own = KeeperJob(self._own_job.id, self._latest.submission)
            # Without a place for a successor, this keeper goes back to the queue itself.
            if trouble or not own.requeue_self(Wake(conditions, backoff.gap)):
                raise Postponed(trouble or "Slurm does not requeue the keeper")

    def _describe_trouble(self, conditions: list[str]) -> str:
        if self._trouble:
            return f"the last try to queue it failed: {self._trouble}"
        if self.keeper_refusal and not (self.keeper_refusal._reason == "submit-limit" and conditions):
            return f"it may need a client, since Slurm refuses the sweep's keeper: {self.keeper_refusal}"
        return "" if conditions else "the job that it waits for is not in the queue; it will be tried again"

    def _tell_keeper(self, wake: Wake) -> None:
        if self.keeper and not self.keeper.wake_on(wake):
            # A site may forbid changes to a job. If a new one is refused too, the old one starts by itself.
            with contextlib.suppress(SubmitError):
                old, self.keeper = self.keeper, KeeperJob.queue(self._latest, wake)
                old.dismiss()

    def _give_up(self, trouble: str) -> None:
        # The tasks fail only if the refusal is about them. If a node cannot queue a keeper either, that
        # node may be the cause.
        if self._refused and (self.keeper or not self._own_job):
            for backlog, words in self._refused:
                left = [e for e in (*backlog.unqueued, *backlog.growing) if not backlog.notes.job_of(e)]
                backlog.backend.share(refusal_note(left, words))
            self._tell_keeper(Wake((), SHORTEST_GAP))  # It sees to what is left, or else leaves.
            return
        self._dismiss_keeper()
        if self._own_job:
            raise Stranded(trouble)

    def _dismiss_keeper(self) -> None:
        if self.keeper:
            self.keeper.dismiss()
            self.keeper, self.room.keeper_count = None, self.room.keeper_count - 1


def _conditions(backlogs: Sequence[Backlog], room: Room, has_unqueued: bool) -> list[str]:
    """Slurm's conditions, any of which means that there may be something to feed."""
    conditions = _on_earlier_sweeps(
        [own for backlog in backlogs for own in backlog.awaited], room, backlogs[-1]
    )
    if has_unqueued:
        return conditions + on_any("afterany", room.elements or room.other_jobs)
    if any(backlog.may_yet_grow for backlog in backlogs):
        arrays = (element.partition("_")[0] for element in room.elements)
        return conditions + on_any("afterany", arrays) + on_any("afternotok", room.elements)
    return conditions


def _on_earlier_sweeps(awaited: Sequence[Awaited], room: Room, latest: Backlog) -> list[str]:
    sweeps = {own.sweep for own in awaited if not own.job}
    own_keepers = room.keepers_of(latest.submission)  # A sweep's tasks may follow others of the same sweep.
    rows = (row for row in room.live_rows if any(name in row.origin for name in sweeps))
    running = {f"{row.array}_{row.indices}" for row in room.live_rows if row.state != "PENDING"}
    soonest_first = sorted(awaited, key=lambda own: own.job not in running)
    return [
        *on_any("afterany", (row.array for row in rows if row not in own_keepers)),
        *on_first("afterany", (own.job for own in soonest_first if own.job and not own.only_failure)),
        *on_first("afternotok", (own.job for own in soonest_first if own.job and own.only_failure)),
    ]
