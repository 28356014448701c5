"""The sweeps that a local run must wait for, as ``dependency=`` names them."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from ...errors import PickleSubmitError
from ...picklerunner.format.layout import SweepFolder
from ..store.outage import SECONDS_FOR_AWAITED_FOLDER, is_gone_for_good


class AwaitedSweeps:
    def __init__(self, folders: list[str], allow_failed: bool) -> None:
        self._allow_failed = allow_failed
        self._trackers: dict[str, Any] = dict.fromkeys(folders)
        self._away_since: float | None = None

    def let_tasks_start(self) -> bool | None:
        """``None`` until all of their tasks have ended, or one has failed and that is not allowed."""
        for folder in list(self._trackers):
            try:
                outcome = self._outcome_of(folder)
            except (OSError, PickleSubmitError) as error:
                if is_gone_for_good([folder], error):
                    if self._allow_failed:
                        del self._trackers[folder]
                        continue
                    return False
                self._trackers[folder] = None
                self._away_since = self._away_since or time.monotonic()
                return None if time.monotonic() < self._away_since + SECONDS_FOR_AWAITED_FOLDER else False
            self._away_since = None
            if not outcome:
                return outcome
            del self._trackers[folder]
        return True

    def _outcome_of(self, folder: str) -> bool | None:
        # Few runs need the tracker, and every run would pay for importing it.
        from ..tracking.followers import whole_sweep_allows
        from ..tracking.sweep_tracker import SweepTracker

        # A tracker would wait for the folder, and meanwhile this process would heed no cancellation.
        os.stat(os.path.dirname(folder))
        tracker = self._trackers[folder] or SweepTracker(SweepFolder(Path(folder)), trusted=False)
        self._trackers[folder] = tracker
        sweep = tracker.refresh_and_feed()
        # A view reads every file anew, so it is taken only when there is something to decide.
        is_decided = sweep.has_ended() or (sweep.has_succeeded() is False and not self._allow_failed)
        return whole_sweep_allows(tracker.view(), self._allow_failed) if is_decided else None
