"""Which tasks have read something that has changed since: a file, a folder, or another sweep's outcomes."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ...picklerunner.dependencies import disk, entries
from ...picklerunner.dependencies.entries import Entry
from ...picklerunner.layout import SweepFolder
from ...picklerunner.shared_disk import surely_exists
from ..hosts.connection import host_for
from ..store import folder_names
from ..store.descriptions import Manifest, Submission
from ..tracking import outcome_reads
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from .used import DAMAGED, Used

_OF_ONE_FILE = (entries.READ, entries.NAMED, entries.MENTIONED)
# Each node has its own, so a file that is not there says nothing.
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")


def changed_inputs(
    sweep: SweepSnapshot, used: Used, tasks: Collection[int], working_directory: str
) -> dict[int, list[str]]:
    """For each of the tasks that has any, words such as "data.csv has changed"."""
    return used.concerning(tasks, _Inputs(sweep, used, working_directory).examine)


class _Inputs:
    def __init__(self, sweep: SweepSnapshot, used: Used, working_directory: str) -> None:
        self._sweep, self._used = sweep, used
        self._working_directory = working_directory
        self._script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or os.devnull)
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._other_sweep = functools.cache(self._open_other_sweep)
        self._outcome_has_changed = functools.cache(self._compare_outcome)
        self._has_successor = functools.cache(_has_successor)
        self._moves = functools.cache(self._moved_folders)
        self._listings = {
            entry.value["digest"]: entry.value["names"]
            for _, entry in used.entries(entries.LISTED)
            if "names" in entry.value
        }
        # For each folder with too many outputs to record singly, when the last was written.
        self._written_until: dict[str, int] = {}
        for _, entry in used.entries(entries.WROTE_FOLDER):
            self._written_until[entry.name] = max(entry.value, self._written_until.get(entry.name, 0))
        self._look_at_all_files()

    def examine(self, submission: Submission, entry: Entry) -> Iterator[str]:
        kind, name = entry.kind, entry.name
        if kind == DAMAGED:
            yield f"a file in {submission.node_folder.used} is damaged"
        elif kind in _OF_ONE_FILE:
            if self._is_input(entry) and self._file_has_changed(submission, name, entry.value):
                yield f"{self._shown(name)} has changed"
        elif kind == entries.LISTED:
            if self._listing_has_changed(submission, name, entry.value):
                yield f"{self._shown(name)} has other files"
        elif kind == entries.READ_FOLDER:
            if changed := self._newest_change(submission, name, entry.value):
                yield f"{self._shown(changed)} has changed"
        elif kind == entries.OUTCOME:
            part, state = entry.value
            if (other := self._other_sweep(name)) and self._outcome_has_changed(name, part, tuple(state)):
                yield f"sweep {other.manifest.name!r} has other outcomes"
        elif (
            kind == entries.LOADED
            and (other := self._other_sweep(name))
            and self._has_successor(other.folder)
        ):
            yield f"there is a newer sweep {other.manifest.name!r}"

    def _is_input(self, entry: Entry) -> bool:
        used, path = self._used, entry.name
        if path in used.written or path == self._script:
            return False
        if entry.kind == entries.READ:
            return True
        # If some task was seen to read a file that the function names, the others evidently did not.
        return path not in used.altered and not (entry.kind == entries.MENTIONED and path in used.read)

    def _file_has_changed(self, submission: Submission, path: str, stamp: object) -> bool:
        now = self._look(submission, "stamp", path)
        if now is None and stamp is not None:
            # If its folder is gone too, it was on the node's own disk, or has been purged.
            folder = os.path.dirname(path)
            return folder not in _TEMPORARY_FOLDERS and bool(self._look(submission, "is_folder", folder))
        return bool(now != stamp and (stamp, now) != (None, disk.NOT_A_FILE))

    def _listing_has_changed(self, submission: Submission, folder: str, facts: dict[str, Any]) -> bool:
        now = self._look(submission, "names", folder, tuple(facts["patterns"]))
        if now is None or disk.digest(ascii(now).encode()) == facts["digest"]:
            return False
        if folder in self._outputs_and_their_folders and not facts["by_user"]:
            return False  # A logger lists its own folder, to find a free name.
        if until := self._written_until_in(folder):
            return self._newest_change(submission, folder, until) is not None
        outputs = {name for name in now if os.path.join(folder, name) in self._outputs_and_their_folders}
        if (before := self._listings.get(facts["digest"])) is None:
            return bool(disk.digest(ascii(sorted(set(now) - outputs)).encode()) != facts["digest"])
        differing = (os.path.join(folder, name) for name in set(before) ^ set(now))
        return not self._outputs_and_their_folders.issuperset(differing)

    def _newest_change(self, submission: Submission, folder: str, since: int) -> str | None:
        key = "newest", submission.options.get("host"), folder
        if key not in self._answers:
            times = (e.value for _, e in self._used.entries(entries.READ_FOLDER) if e.name == folder)
            sweeps = str(submission.node_folder.sweep.path.parent)
            changed = self._look(submission, "changed_since", folder, min([since, *times]), sweeps)
            inputs = (
                (time, path)
                for path, time in changed.items()
                if not (path.endswith(".py") or path in self._outputs_and_their_folders)
                if time > self._written_until_in(path)
            )
            self._answers[key] = max(inputs, default=(0, ""))
        time, path = self._answers[key]
        return path if time > since else None

    def _written_until_in(self, path: str) -> int:
        folders = (path, *map(str, PurePosixPath(path).parents)) if self._written_until else ()
        return max((self._written_until.get(folder, 0) for folder in folders), default=0)

    @functools.cached_property
    def _outputs_and_their_folders(self) -> set[str]:
        paths: set[str] = set()
        for path in (*self._used.written, *self._used.altered, *self._written_until):
            while path not in paths:
                paths.add(path)
                path = os.path.dirname(path)
        return paths

    def _look_at_all_files(self) -> None:
        """Over SSH, that takes one round trip instead of one for each file."""
        by_host: dict[object, tuple[Submission, set[str]]] = {}
        for submission, entry in self._used.entries(*_OF_ONE_FILE):
            if self._is_input(entry):
                _, paths = by_host.setdefault(submission.options.get("host"), (submission, set()))
                paths.add(self._place_of(submission, entry.name))
        for host, (submission, paths) in by_host.items():
            questions = [("stamp", path) for path in paths]
            answers = host_for(submission.options).look(questions)
            self._answers.update(zip(((host, *question) for question in questions), answers, strict=True))

    def _look(self, submission: Submission, function: str, path: str, *more: object) -> Any:
        question = function, self._place_of(submission, path), *more
        if (key := (submission.options.get("host"), *question)) not in self._answers:
            (self._answers[key],) = host_for(submission.options).look([question])
        return self._answers[key]

    def _place_of(self, submission: Submission, path: str) -> str:
        for old, new in self._moves(submission.number):
            if path == old or path.startswith(f"{old}/"):
                return new + path.removeprefix(old)
        return path

    def _moved_folders(self, number: int) -> list[tuple[str, str]]:
        """Folders that the tasks saw under another path: a container's mounts, and a moved project."""
        submission = self._sweep.submissions[number].submission
        mounts = (mount.split(":") for mount in submission.options.get("container_mounts", ()))
        moves = [(parts[1].rstrip("/"), parts[0]) for parts in mounts if parts[1:2] and parts[1][:1] == "/"]
        old = submission.runner_settings().working_directory
        if old != self._working_directory and host_for(submission.options).look([("is_folder", old)]) != [
            True
        ]:
            moves.append((old, self._working_directory))
        return moves

    def _open_other_sweep(self, path: str) -> SweepSnapshot | None:
        """It is None if that sweep has been deleted. A sweep on another host has its copy beside ours."""
        places = (self._sweep.folder.path.with_name(os.path.basename(path)), Path(path))
        found = next(filter(surely_exists, places), None)
        return SweepTracker(SweepFolder(found), trusted=False).refresh_anew() if found else None

    def _compare_outcome(self, path: str, part: str, state: tuple[int | None, ...]) -> bool:
        other = self._other_sweep(path)
        return other is not None and outcome_reads.has_changed(other, part, state)

    def _shown(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._working_directory, ""))


def _has_successor(folder: SweepFolder) -> bool:
    """Whether ``load`` would now give another sweep for that name."""

    def rank(manifest: Manifest) -> tuple[bool, float]:
        return not manifest.dry_run, manifest.created

    own = Manifest.read(folder)
    others = map(SweepFolder, folder.path.parent.glob(f"{folder_names.slug(own.name)}-*"))
    manifests = (Manifest.read(other) for other in others if other.manifest.exists())
    return any(other.name == own.name and rank(other) > rank(own) for other in manifests)
