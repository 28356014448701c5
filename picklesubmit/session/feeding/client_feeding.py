"""When a client feeds a sweep itself: after submitting, and whenever no keeper does."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...errors import PickleSubmitError, warn
from ...picklerunner.format import events
from ..backends.slurm import later_parts
from ..backends.slurm.room import Room
from ..scheduler.replies import Row
from . import site_rules
from .backlog import Backlog
from .feeder import Feeder, FeedingPass, Postponed

_SECONDS_FOR_KEEPER = 15.0
_SHORTEST_GAP, _LONGEST_GAP = 1.0, 60.0
# A site could rewrite a keeper so that we do not know it in the queue. Each look would then add another.
_MOST_UNSEEN_KEEPERS = 3
_TRIES_AT_SUBMISSION = 3
# A keeper that is pending for one of these starts by itself.
_USUAL_REASONS = ("Priority", "Resources", "BeginTime", "None", "")
_MOST_NAMES_SHOWN = 5
_NEEDS_A_CLIENT = "the rest of this sweep is queued only while a client waits for it or asks for its status"


class ClientFeeding:
    """For the submissions that share one keeper."""

    def __init__(self, feeder: Feeder, keeper_name: str) -> None:
        self._feeder, self._keeper_name = feeder, keeper_name
        self._last_rows: list[Row] | None = None
        self._keeper_late_since: float | None = None
        self._is_keeper_refused = False
        self._unseen_keepers = 0
        # The queue as the last pass left it. While it stays so, the gap between passes doubles.
        self._left_queue: tuple[list[str], list[str]] | None = None
        self._gap, self._next_pass = _SHORTEST_GAP, 0.0
        self._warned_of: set[str] = set()

    def begin(self, backlogs: Sequence[Backlog], patience: float) -> None:
        """For the client that has just submitted. It warns if the sweep is known to need a client."""
        latest = backlogs[-1]
        if site_rules.bars_small_jobs(latest.submission):
            latest.note_finding(events.FULL_KEEPER)
        if obstacle := site_rules.obstacle_on_nodes(latest.submission):
            self._warn_once("nodes", f"{obstacle}, so {_NEEDS_A_CLIENT}.")
        for _ in range(_TRIES_AT_SUBMISSION):
            if not (trouble := self.feed(backlogs, patience)):
                return
        self._warn_once(
            "begin",
            f"No job could be left to queue the rest of this sweep: {trouble}\n"
            "Call sweep.status() before you log out, which tries again.",
        )

    def is_needed(self, backlogs: Sequence[Backlog]) -> bool:
        """Whether this client should feed now. It is False until squeue has given a new reply."""
        latest = backlogs[-1]
        rows = latest.backend.rows_since(-float("inf"))
        if rows is None or rows is self._last_rows:
            return False
        self._last_rows, room = rows, Room(rows, latest.submission.folder.sweep)
        if latest.notes.is_stranded:
            log = latest.submission.node_folder.keeper_log
            self._warn_once("nodes", f"The nodes cannot queue jobs, as {log} shows. So {_NEEDS_A_CLIENT}.")
        if (room.elements, room.other_jobs) != self._left_queue:
            self._gap, self._next_pass = _SHORTEST_GAP, 0.0
        return self._has_cause(backlogs, room) and time.monotonic() >= self._next_pass

    def feed(self, backlogs: Sequence[Backlog], patience: float) -> Exception | None:
        """Returns what has kept the pass from finishing. A later look tries again."""
        latest, feeding, trouble = backlogs[-1], None, None
        self._warn_of_variables(latest)
        try:
            feeding = self._feeder.feed(self._keeper_name, patience=patience)
        except (Postponed, OSError, PickleSubmitError) as error:
            trouble = error
        # The reply on which the feeding was based is out of date by now.
        self._last_rows, self._keeper_late_since = latest.backend.rows_since(-float("inf")), None
        self._next_pass, self._gap = time.monotonic() + self._gap, min(2 * self._gap, _LONGEST_GAP)
        room = feeding.room if feeding else Room(self._last_rows or [], latest.submission.folder.sweep)
        self._left_queue = room.elements, room.other_jobs
        if feeding:
            self._note_keeper(latest, feeding)
        return trouble

    def _has_cause(self, backlogs: Sequence[Backlog], room: Room) -> bool:
        latest = backlogs[-1]
        has_work = any(backlog.unqueued or backlog.growing for backlog in backlogs)
        if not (keepers := room.keepers_of(latest.submission)):
            return has_work or not (self._is_keeper_refused or latest.notes.is_stranded)
        self._unseen_keepers = 0
        if any(row.can_never_start for row in keepers):
            return has_work or events.FULL_KEEPER not in latest.notes.findings
        is_due = all(row.state == "PENDING" and row.reason != "Dependency" for row in keepers)
        if not (has_work and (is_due or any(backlog.growing for backlog in backlogs))):
            self._keeper_late_since = None
            return False
        self._keeper_late_since = self._keeper_late_since or time.monotonic()
        is_late = time.monotonic() > self._keeper_late_since + _SECONDS_FOR_KEEPER
        # If this process's variables differ from the submitter's, only the keeper has the right ones.
        if is_late and later_parts.differing_variables(latest.submission):
            if is_due and keepers[0].reason not in _USUAL_REASONS:
                self._warn_once(
                    "late",
                    f"The rest of this sweep waits for its keeper, job {keepers[0].array}, which is pending: "
                    f"{keepers[0].reason}. To feed the sweep from here instead, cancel that job.",
                )
            return False
        return is_late

    def _note_keeper(self, latest: Backlog, feeding: FeedingPass) -> None:
        self._unseen_keepers += feeding.has_queued_keeper and feeding.keeper is not None
        if self._unseen_keepers >= _MOST_UNSEEN_KEEPERS:
            latest.notes.findings.add(events.STRANDED)  # This process then queues no more of them.
            self._warn_once("nodes", "squeue does not show this sweep's keepers, so no more are queued.")
        refusal = feeding.keeper_refusal
        self._is_keeper_refused = refusal is not None
        is_at_limit = refusal is not None and refusal._reason == "submit-limit"
        # With two elements queued, the first to end frees a place, and the next queues a keeper in it.
        if refusal and not (is_at_limit and len(feeding.room.elements) > 1):
            effect = "Its elements do that work as they end, and so does a client that waits for it."
            if is_at_limit:
                effect = "Unless your other jobs free a place, it goes on only while a client waits for it."
            elif not feeding.room.elements:
                effect = "It goes on only while a client waits for it."
            effect += "" if is_at_limit else " keeper_flags= changes what that job asks for."
            what = f"Slurm did not take the job that queues the rest of this sweep: {refusal}"
            self._warn_once("keeper", f"{what}\n{effect}")

    def _warn_of_variables(self, latest: Backlog) -> None:
        if names := later_parts.differing_variables(latest.submission):
            shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + (", ..." if names[_MOST_NAMES_SHOWN:] else "")
            self._warn_once(
                "variables",
                "No keeper feeds the sweep, so this process queues the rest. Those tasks get its variables, "
                f"and these differ from the submitter's: {shown}. If the tasks read any of them, cancel the "
                "sweep, set them as they were, and retry it.",
            )

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            warn(text)
