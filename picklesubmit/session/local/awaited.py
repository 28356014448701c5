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
        """``None`` while that is open."""
        for folder in list(self._trackers):
            # Few runs need these, and every run would pay for importing them.
            from ..chaining import has_succeeded
            from ..tracker import Tracker

            try:
                tracker = self._trackers[folder] or Tracker(SweepFolder(Path(folder)), trusted=False)
                self._trackers[folder] = tracker
                if not (outcome := has_succeeded(tracker)):
                    return outcome
            except PickleSubmitError:  # It was deleted.
                return False
            del self._trackers[folder]
        return True
