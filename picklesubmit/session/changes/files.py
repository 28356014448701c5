"""Comparing the files and folders that tasks have read with what is there now."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...picklerunner.dependencies import disk, entries
from ...picklerunner.dependencies.entries import Entry
from ..hosts.connection import host_for
from ..payload import memmaps
from ..store.descriptions import Submission
from ..tracking.snapshots import SweepSnapshot
from .outputs import Outputs
from .used import Used

_OF_ONE_FILE = (entries.READ, entries.NAMED, entries.MENTIONED)
# Each node has its own, so a file that is not there says nothing.
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")


class Unreadable(str):
    """Why an input cannot be compared. That is an error only if a task in the new list depends on it."""


class _Listing(NamedTuple):
    patterns: tuple[str, ...]
    digest: str
    length: int
    by_user: bool


class FileComparison:
    def __init__(self, sweep: SweepSnapshot, used: Used, outputs: Outputs, working_directory: str) -> None:
        self._sweep, self._used, self._outputs = sweep, used, outputs
        self._working_directory = working_directory
        self._script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or os.devnull)
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._moves = functools.cache(self._moved_folders)
        self._change_of_listing = functools.cache(self._find_change_of_listing)
        self._newest_change = functools.cache(self._find_newest_change)
        self._was_reset = functools.cache(self._find_reset)
        self._read_by_code = {(owner.code_from, entry.name) for owner, entry in used.entries(entries.READ)}
        self._names_by_digest: dict[str, list[str]] = {}
        # For each folder, the earliest time since which a change in it matters.
        self._first_read: dict[str, int] = {}
        for _, entry in used.entries(entries.LISTED, entries.READ_FOLDER):
            is_listing = entry.kind == entries.LISTED
            if is_listing and "names" in entry.value:
                self._names_by_digest[entry.value["digest"]] = entry.value["names"]
            since = entry.value["time"] if is_listing else entry.value
            self._first_read[entry.name] = min(since, self._first_read.get(entry.name, since))
        self._look_at_all_files()

    def examine(self, submission: Submission, entry: Entry) -> Iterator[str]:
        path = entry.name
        try:
            if entry.kind in _OF_ONE_FILE:
                if self._is_input(submission, entry) and self._file_has_changed(
                    submission, path, entry.value
                ):
                    yield f"{self._shown(path)} has changed"
            elif entry.kind == entries.WROTE and isinstance(entry.value, dict):
                if self._was_reset(submission.number, path):
                    yield f"{self._shown(path)} has lost what the task wrote to it"
            elif entry.kind == entries.LISTED:
                facts = entry.value
                listing = _Listing(
                    tuple(facts["patterns"]), facts["digest"], facts["count"], facts["by_user"]
                )
                if self._change_of_listing(submission.number, path, listing) > facts["time"]:
                    yield f"{self._shown(path)} has other files"
            elif entry.kind == entries.READ_FOLDER:
                time, changed = self._newest_change(submission.number, path)
                if time > entry.value:
                    yield f"{self._shown(changed)} has changed"
        except OSError as error:
            yield Unreadable(error)

    def _is_input(self, submission: Submission, entry: Entry) -> bool:
        outputs, path = self._outputs, entry.name
        if outputs.was_written(path, submission.number) or path == self._script:
            return False
        if entry.kind == entries.MENTIONED:
            # If a task was seen to read a file that the function names, the others evidently did not.
            return (
                path not in outputs.altered_paths and (submission.code_from, path) not in self._read_by_code
            )
        was_read_by_python = entry.kind == entries.READ and entry.value is not None
        return was_read_by_python or not outputs.was_altered_by(entry.task, path)

    def _find_reset(self, number: int, path: str) -> bool:
        """Whether the script has cleared a mapped file that tasks had filled, as by making it anew."""
        now = self._look(self._sweep.submissions[number].submission, "stamp", path)
        writes = (entry for _, entry in self._used.entries(entries.WROTE) if entry.name == path)
        stamps = [entry.value for entry in writes if isinstance(entry.value, dict)]
        if any(now == stamp["after"] for stamp in stamps):
            return False
        is_as_before = any(now == stamp["before"] for stamp in stamps)
        return is_as_before or memmaps.is_made_anew(path, self._sweep.folder.path)

    def _file_has_changed(self, submission: Submission, path: str, stamp: object) -> bool:
        now = self._look(submission, "stamp", path)
        if now is None and stamp is not None:
            # If its folder is gone too, it was on the node's own disk, or has been purged.
            folder = os.path.dirname(path)
            return folder not in _TEMPORARY_FOLDERS and bool(self._look(submission, "is_folder", folder))
        return bool(now != stamp and (stamp, now) != (None, disk.NOT_A_FILE))

    def _find_change_of_listing(self, number: int, folder: str, then: _Listing) -> float:
        """When it changed. That is 0 if it has not, and infinite if the names show a change by themselves."""
        now = self._look(self._sweep.submissions[number].submission, "names", folder, then.patterns)
        if now is None or disk.digest(ascii(now).encode()) == then.digest:
            return 0
        if folder in self._outputs.extended_folders and not then.by_user:
            return 0  # A logger lists its own folder, to find a free name for the next subfolder.
        names = self._names_by_digest.get(then.digest)
        if names is None or self._outputs.last_written_around(folder):
            # There are too many names or outputs to tell them apart, so the times decide.
            return math.inf if len(now) < then.length else self._newest_change(number, folder)[0]
        differing = (os.path.join(folder, name) for name in set(names) ^ set(now))
        return 0 if self._outputs.with_folders.issuperset(differing) else math.inf

    def _find_newest_change(self, number: int, folder: str) -> tuple[int, str]:
        """Code is compared in another way. The project's own folder changes with every edit of that."""
        submission = self._sweep.submissions[number].submission
        sweeps = str(submission.node_folder.sweep.path.parent)
        changed = self._look(submission, "changed_since", folder, self._first_read[folder], sweeps)
        inputs = (
            (time, path)
            for path, time in changed.items()
            if not (
                path.endswith(".py") or path == self._working_directory or path in self._outputs.with_folders
            )
            if time > self._outputs.last_written_around(path)
        )
        return max(inputs, default=(0, ""))

    def _look_at_all_files(self) -> None:
        """Over SSH, that takes one round trip instead of one for each file."""
        by_host: dict[object, tuple[Submission, set[str]]] = {}
        for submission, entry in self._used.entries(*_OF_ONE_FILE):
            if self._is_input(submission, entry):
                _, paths = by_host.setdefault(submission.options.get("host"), (submission, set()))
                paths.add(self._place_of(submission, entry.name))
        for submission, paths in by_host.values():
            self._ask(submission, [("stamp", path) for path in paths])

    def _look(self, submission: Submission, function: str, path: str, *more: object) -> Any:
        """What is not found in the new working directory may have been read by its full path."""
        place = self._place_of(submission, path)
        answer = self._answer(submission, (function, place, *more))
        return (
            self._answer(submission, (function, path, *more)) if answer is None and place != path else answer
        )

    def _answer(self, submission: Submission, question: tuple[Any, ...]) -> Any:
        if (key := (submission.options.get("host"), *question)) not in self._answers:
            self._ask(submission, [question])
        answer, error = self._answers[key]
        if error:
            raise OSError(error)
        return answer

    def _ask(self, submission: Submission, questions: list[tuple[Any, ...]]) -> None:
        answers = host_for(submission.options).look([("attempt", *question) for question in questions])
        keys = ((submission.options.get("host"), *question) for question in questions)
        self._answers.update(zip(keys, answers, strict=True))

    def _place_of(self, submission: Submission, path: str) -> str:
        for old, new in self._moves(submission.number):
            if path == old or path.startswith(f"{old}/"):
                return new + path.removeprefix(old)
        return path

    def _moved_folders(self, number: int) -> list[tuple[str, str]]:
        """Folders that the tasks saw under another path: a container's mounts, and the old project."""
        submission = self._sweep.submissions[number].submission
        mounts = (mount.split(":") for mount in submission.options.get("container_mounts", ()))
        moves = [(parts[1].rstrip("/"), parts[0]) for parts in mounts if parts[1:2] and parts[1][:1] == "/"]
        old = submission.runner_settings().working_directory
        moves += [(old, self._working_directory)] if old != self._working_directory else []
        return moves

    def _shown(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._working_directory, ""))
