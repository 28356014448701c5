"""What a sweep's own tasks have written. A change to that is no change of an input."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import PurePosixPath

from ...picklerunner.dependencies import entries
from ..tracking.snapshots import SweepSnapshot
from .used import Used


class Outputs:
    def __init__(self, sweep: SweepSnapshot, used: Used) -> None:
        # For each file, the tasks in the sweep's rows that wrote it.
        self.writers: dict[str, set[int]] = defaultdict(set)
        # Every output, of hidden tasks too, and the folders above it.
        self.with_folders: set[str] = set()
        # The folders in which tasks have made subfolders.
        self.extended_folders: set[str] = set()
        self._by_submission: set[tuple[int, str]] = set()
        self._altered: set[tuple[int, str]] = set()
        # For each folder with too many outputs to record singly, when the last was written.
        self._last_written: dict[str, int] = {}
        shown = set(sweep.rows)
        for submission, entry in used.entries(entries.WROTE, entries.ALTERED, entries.WROTE_FOLDER):
            path = entry.name
            if entry.kind == entries.WROTE_FOLDER:
                self._last_written[path] = max(entry.value, self._last_written.get(path, 0))
            elif entry.kind == entries.ALTERED:
                self._altered.add((entry.task, path))
            else:
                self._by_submission.add((submission.number, path))
                if entry.task in shown:
                    self.writers[path].add(entry.task)
                if entry.value == entries.NEW_FOLDER:
                    self.extended_folders.add(os.path.dirname(path))
            while path not in self.with_folders:
                self.with_folders.add(path)
                path = os.path.dirname(path)
        self.altered_paths = {path for _, path in self._altered}

    def was_written(self, path: str, submission: int) -> bool:
        """What only a replaced task wrote may since have become an input that the user keeps."""
        return path in self.writers or (submission, path) in self._by_submission

    def was_altered_by(self, task: int, path: str) -> bool:
        return (task, path) in self._altered

    def last_written_around(self, path: str) -> int:
        """When tasks last wrote in a folder that counts as a whole and holds the path; or 0."""
        folders = (path, *map(str, PurePosixPath(path).parents)) if self._last_written else ()
        return max((self._last_written.get(folder, 0) for folder in folders), default=0)
