"""The sweeps that a local run must wait for, as ``dependency=`` names them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...errors import PickleSubmitError
from ...picklerunner.layout import SweepFolder


class Awaited:
    def __init__(self, folders: list[str]) -> None:
        self._trackers: dict[str, Any] = dict.fromkeys(folders)

    def have_succeeded(self) -> bool | None:
        """``None`` until a task of theirs fails or all succeed."""
        for folder in list(self._trackers):
            # Few runs need the tracker, and every run would pay for importing it.
            from ..tracking.sweep_tracker import SweepTracker

            try:
                tracker = self._trackers[folder] or SweepTracker(SweepFolder(Path(folder)), trusted=False)
                self._trackers[folder] = tracker
                if not (outcome := tracker.lets_followers_start()):
                    return outcome
            except PickleSubmitError:  # It was deleted.
                return False
            del self._trackers[folder]
        return True
