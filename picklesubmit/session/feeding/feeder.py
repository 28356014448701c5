"""Feeding a sweep once: queue what there is room for, and leave a keeper that will do so again.

The keeper, an element that stands in for it, and a client all do the same.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

from ...errors import SubmitError, warn
from ...picklerunner.layout import SweepFolder
from ..backends.slurm.room import Room
from ..store.scheduler_log import growth_note, refusal_note
from .backlog import Backlog
from .keeper_job import KeeperJob, on_any
from .turn import taking_turn

# A keeper reads every element's files, so that of a large sweep pauses in order to stay below this rate.
_ELEMENTS_READ_A_SECOND, _LONGEST_PAUSE = 100, 120


class Stranded(Exception):
    """Jobs cannot be queued from this node."""


class Feeder:
    def __init__(self, sweep: SweepFolder, survey: Callable[[], list[Backlog]]) -> None:
        """``survey`` reads the folder and asks Slurm anew."""
        self._sweep, self._survey = sweep, survey
        self.has_had_reply = False
        # Why Slurm did not take the last keeper.
        self.keeper_refusal: SubmitError | None = None
        self._has_warned = False

    def feed(self, *, patience: float, own_job: str | None = None) -> bool:
        """Returns whether the sweep is seen to. ``own_job`` is the id of the job in which this runs.

        Raises:
            Stranded: Only in a job.
        """
        with taking_turn(self._sweep, patience) as heartbeat:
            began = time.monotonic()
            if not (heartbeat and (backlogs := self._survey())):
                return heartbeat is not None
            if (rows := backlogs[-1].backend.rows_since(began)) is None:
                return False
            self.has_had_reply = True
            return self._feed(backlogs, Room(rows, self._sweep), heartbeat, own_job)

    def _feed(self, backlogs: list[Backlog], room: Room, heartbeat: Path, own_job: str | None) -> bool:
        for backlog in (each for each in backlogs if each.growing):
            backlog.backend.share(growth_note(backlog.growing))
        submission = backlogs[-1].submission
        others = [row for row in room.keepers if row.array != own_job]
        running = [row.array for row in others if row.state == "RUNNING"]
        pending = [KeeperJob(row.array, submission) for row in others if row.state == "PENDING"]
        for extra in pending[1:]:
            extra.dismiss()
        keeper = pending[0] if pending else None
        # The next keeper is queued first, so that it has a place and outlives this process.
        is_stranded = own_job is None and any(each.notes.is_stranded for each in backlogs)
        if not keeper and not is_stranded:
            keeper = self._queue_keeper(backlogs[-1], room, is_client=own_job is None)
        if running and submission.node_root:  # That one cannot see this client's turn.
            if keeper:
                keeper.wake_on(on_any("afterany", running), not_within=0)
            return keeper is not None
        if not keeper and own_job in room.elements:
            room.elements.remove(own_job)  # It is about to end, and nobody else will fill its place.
        # On a node, a refusal may be of the node and not of the job, unless a keeper has just been taken.
        is_refusal_final = own_job is None or (keeper is not None and not pending)
        is_full = self._queue_parts(backlogs, room, heartbeat, is_refusal_final=is_refusal_final)
        if is_full and keeper and not room.elements:  # The keeper has taken the last place.
            keeper.dismiss()
            keeper, room.keeper_count = None, room.keeper_count - 1
            is_full = self._queue_parts(backlogs, room, heartbeat, is_refusal_final=is_refusal_final)
        if not (is_full or any(each.may_yet_grow or each.awaited for each in backlogs)):
            if keeper:
                keeper.dismiss()
            return True
        if keeper:
            elements = sum(len(each.submission.tasks_by_element) for each in backlogs)
            pause = min(_LONGEST_PAUSE, elements / _ELEMENTS_READ_A_SECOND)
            keeper.wake_on(_conditions(backlogs, room, is_full), not_within=pause)
        return keeper is not None

    def _queue_keeper(self, backlog: Backlog, room: Room, *, is_client: bool) -> KeeperJob | None:
        try:
            keeper = KeeperJob.queue(backlog.submission)
        except SubmitError as refusal:
            self.keeper_refusal = refusal
            # At the limit, the next element to end leaves a place, which the one after it gives to a keeper.
            will_mend = refusal._reason == "submit-limit" and len(room.elements) > 1
            if is_client and not (will_mend or self._has_warned):
                self._has_warned = True
                effect = (
                    "Unless your other jobs free a place first, it goes on only while a client waits for it."
                    if refusal._reason == "submit-limit"
                    else "Its elements do that work as they end, and so does a client that waits for it."
                )
                warn(f"Slurm did not take the job that queues the rest of this sweep: {refusal}\n{effect}")
            return None
        self.keeper_refusal, room.keeper_count = None, room.keeper_count + 1
        return keeper

    def _queue_parts(
        self, backlogs: list[Backlog], room: Room, heartbeat: Path, *, is_refusal_final: bool
    ) -> bool:
        """Returns whether some elements are left."""
        is_full = False
        for backlog in (each for each in backlogs if not each.awaited):
            for part, allowance in backlog.parts():
                elements = [element for element in part if not backlog.notes.job_of(element)]
                most = backlog.most_elements
                wanted = elements[: max(0, most - len(room.elements))] if most else elements
                os.utime(heartbeat)
                try:
                    backlog.backend.queue_more(wanted, allowance, room, has_started=backlog.has_started)
                except SubmitError as refusal:
                    if refusal._reason == "refused" and is_refusal_final:
                        backlog.backend.share(refusal_note(elements, str(refusal)))
                        continue
                    if refusal._reason == "refused" == getattr(self.keeper_refusal, "_reason", None):
                        raise Stranded(refusal) from None
                if not all(map(backlog.notes.job_of, elements)):
                    is_full = True
                    break
        return is_full


def _conditions(backlogs: list[Backlog], room: Room, is_full: bool) -> list[str]:
    awaited = [name for each in backlogs for name in each.awaited]
    arrays = [row.array for row in room.live_rows if any(name in row.origin for name in awaited)]
    if is_full:
        return on_any("afterany", arrays) + on_any("afterany", room.elements)
    if not any(each.may_yet_grow for each in backlogs):
        return on_any("afterany", arrays)
    arrays += (element.partition("_")[0] for element in room.elements)
    return on_any("afterany", arrays) + on_any("afternotok", room.elements)
