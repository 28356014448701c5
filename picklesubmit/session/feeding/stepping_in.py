"""When a client should feed a sweep itself. It rather does not, as the jobs would get its environment."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...errors import warn
from ...picklerunner.layout import SweepFolder
from ..backends.slurm.room import Room
from ..scheduler.replies import Row
from .backlog import Backlog

_SECONDS_STUCK = 15.0


class SteppingIn:
    def __init__(self, sweep: SweepFolder) -> None:
        self._sweep = sweep
        self._last_rows: list[Row] | None = None
        self._stuck_since: float | None = None
        self._has_warned = False

    def is_needed(self, backlogs: Sequence[Backlog], *, can_have_keeper: bool) -> bool:
        """It is decided once for each reply of Slurm's."""
        if not self._is_new_reply(backlogs):
            return False
        keepers = Room(self._last_rows or [], self._sweep).keepers
        has_work = any(each.unqueued or each.growing for each in backlogs)
        if not keepers:
            is_stranded = any(each.notes.is_stranded for each in backlogs)
            if is_stranded and not self._has_warned:
                self._has_warned = True
                warn(
                    f"The nodes cannot queue jobs, as {backlogs[-1].submission.folder.keeper_log} shows. So "
                    "the rest of this sweep is queued only while a client waits for it or looks at it."
                )
            return has_work or (can_have_keeper and not is_stranded)
        is_waiting = any(row.reason == "Dependency" or row.state != "PENDING" for row in keepers)
        if not (has_work and (not is_waiting or any(each.growing for each in backlogs))):
            self._stuck_since = None
            return False
        self._stuck_since = self._stuck_since or time.monotonic()
        return time.monotonic() > self._stuck_since + _SECONDS_STUCK

    def note_feeding(self, backlogs: Sequence[Backlog]) -> None:
        """The reply on which the feeding was based is out of date by now."""
        self._is_new_reply(backlogs)
        self._stuck_since = None

    def _is_new_reply(self, backlogs: Sequence[Backlog]) -> bool:
        rows = backlogs[-1].backend.rows_since(-float("inf")) if backlogs else None
        is_new = rows is not None and rows is not self._last_rows
        self._last_rows = rows
        return is_new
