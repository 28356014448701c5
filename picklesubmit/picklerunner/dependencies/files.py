"""Recording the files and folders that a task reads, lists and writes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ..format import layout
from ..format.layout import SweepFolder
from ..system import callers
from ..system.callers import THE_USER, Origin
from ..system.file_versions import FileVersion, version_of
from . import caches, disk, entries, paths
from .entry_log import EntryLog

if TYPE_CHECKING:
    from .globs import Globs

# A longer listing is recorded as a digest alone.
_MOST_NAMES = 1000


class _Named(NamedTuple):
    version: FileVersion | None
    stamp: object


class _Listing(NamedTuple):
    version: FileVersion | None
    names: list[str]
    time: int
    by_user: bool
    site: int | None
    # A task that waits for a file lists its folder again and again. Its last listing is added at the end.
    is_repeat: bool


class FileRecorder:
    def __init__(self, log: EntryLog, sweep: SweepFolder, working_directory: str) -> None:
        self._log = log
        self._sweep = (f"{sweep.path}/", f"{os.path.realpath(sweep.path)}/")
        self._workdirs = tuple(f"{folder}{sweep.work.name}/" for folder in self._sweep)
        self._scope = paths.Scope(working_directory)
        self._reads, self._writes = paths.Limit(), paths.Limit()
        self._digests_with_names: set[str] = set()
        self.begin_task()

    def begin_task(self) -> None:
        # Folders, spelt as the task spells them, whose files need no further entries.
        self.folders_read: set[str] = set()
        self.folders_written: set[str] = set()
        # These two tell whether the task goes on from an earlier attempt.
        self.has_continued = False
        self.times_of_inputs: list[float] = []
        # For each path, whether the file was there. A missing file is recorded again once it is.
        self._read: dict[str, bool] = {}
        self._named: dict[str, _Named] = {}
        self._writable_maps: set[str] = set()
        self._maybe_cached: list[tuple[str, object, Callable[[], bool]]] = []
        self._written: set[str] = set()
        self._globs: Globs | None = None
        self._listed: dict[tuple[str, tuple[str, ...]], _Listing] = {}
        self._reads.reset()
        self._writes.reset()

    def end_task(self) -> None:
        missing = {path: None for path, was_there in list(self._read.items()) if not was_there}
        for path, version in (
            missing | {path: named.version for path, named in list(self._named.items())}
        ).items():
            if version_of(path) != version:
                self._log.add(entries.ALTERED, path)
        for path in self._writable_maps & self._named.keys():
            # A write to a map need not change the file's time.
            if (after := _stamp(path)) != (before := self._named[path].stamp):
                self._log.add(entries.WROTE, path, {"before": before, "after": after})
        for (folder, patterns), listing in list(self._listed.items()):
            if listing.is_repeat:
                self._add_listing(folder, patterns, listing)
        while self._maybe_cached:
            path, stamp, has_cached = self._maybe_cached.pop()
            if has_cached():
                self._log.add(entries.READ, path, stamp, entries.WHOLE_PROCESS)
        for folder in list(self._writes.whole_folders):
            self._log.add(entries.WROTE_FOLDER, folder, self._log.server_time())

    def read(self, given: str, origin: Origin) -> None:
        """Python is about to open the file for reading."""
        source = os.path.abspath(given)
        path = layout.original_of(source)
        named = self._named.get(path)
        if self._read.get(path) or not self._admit(given, path, THE_USER if named else origin):
            return
        version = version_of(source)
        if self._read.get(path) != bool(version):
            self._read[path] = bool(version)
            stamp = named.stamp if named and named.version == version else _stamp(source)
            # A named file needs no site: a task that gets it from a cache has it among its own arguments too.
            self._add_file(entries.READ, path, version, stamp, None if named else callers.site())
            if not named and stamp != disk.NOT_A_FILE and (has_cached := caches.watch()):
                self._maybe_cached.append((path, stamp, has_cached))

    def name(self, given: str, origin: Origin) -> None:
        """The file is handed to code that may read it or write it unseen."""
        path = os.path.abspath(given)
        if path not in self._named and self._admit(given, path, origin):
            named = self._named[path] = _Named(version_of(path), _stamp(path))
            self._add_file(entries.NAMED, path, named.version, named.stamp, None)

    def map(self, path: str, *, is_writable: bool) -> None:
        """The task has memory-mapped the file, which is an output if it changes, and otherwise an input."""
        if is_writable:
            self.name(path, THE_USER)
            self._writable_maps.add(path)
        else:
            self.read(path, THE_USER)

    def mention(self, given: str) -> None:
        """The function names the file, so any of the process's tasks may read it unseen."""
        if self._counts(path := os.path.abspath(given), THE_USER):
            self._log.add(entries.MENTIONED, path, _stamp(path), entries.WHOLE_PROCESS)

    def read_matching(self, pattern: str) -> None:
        """Compiled code is about to read every file that fits the pattern."""
        import glob

        self.expect_glob(".", pattern)
        paths = glob.glob(pattern, recursive=True)
        top = os.path.dirname(pattern.partition("*")[0])
        for folder in {top or ".", *filter(None, map(os.path.dirname, paths))}:
            self.list_folder(folder, Origin(is_user=True, is_glob=True))
        for path in paths:
            self.read(path, THE_USER)

    def write(self, given: str, origin: Origin, value: str | None = None) -> None:
        path = os.path.abspath(given)
        # If the task reads the file back, that must not count as continuing an earlier attempt.
        if path.startswith(self._workdirs):
            self._written.add(path)
        elif not self._counts(path, origin):
            return
        self._log.note_saving()
        if path in self._written:
            return
        if self._count_towards_limit(path, self._writes, entries.WROTE_FOLDER):
            self.folders_written.add(given.rpartition("/")[0])
        else:
            self._written.add(path)
            self._log.add(entries.WROTE, path, value)

    def expect_glob(self, root: str, pattern: str) -> None:
        from .globs import Globs  # It imports glob, which most tasks can do without.

        self._globs = self._globs or Globs()
        self._globs.add(root, pattern)

    def list_folder(self, given: str, origin: Origin) -> None:
        folder = os.path.abspath(given)
        patterns = self._globs.patterns_in(folder) if origin.is_glob and self._globs else ("*",)
        is_search_for_plugins = not origin.is_user and folder in (os.getcwd(), *sys.path)
        if is_search_for_plugins or not self._counts(f"{folder}/", origin):
            return
        earlier, version = self._listed.get((folder, patterns)), version_of(folder)
        if earlier and earlier.version == version:
            return
        if earlier or not self._count_towards_limit(folder, self._reads, entries.READ_FOLDER):
            names = disk.names(folder, patterns) or []
            listing = _Listing(
                version,
                names,
                self._log.server_time(),
                origin.is_user,
                callers.site(),
                is_repeat=bool(earlier),
            )
            self._listed[folder, patterns] = listing
            if not earlier:
                self._add_listing(folder, patterns, listing)

    def forget_relative_paths(self) -> None:
        self.folders_read.clear()
        self.folders_written.clear()

    def note_checkpoint(self) -> None:
        self._log.note_saving()

    def note_continuation(self) -> None:
        if not self.has_continued:
            self.has_continued = True
            self._log.add(entries.CONTINUED, "")

    def _admit(self, given: str, path: str, origin: Origin) -> bool:
        """Counts the file as read. Returns whether it needs an entry of its own."""
        if path in self._written:
            return False
        if path.startswith(self._workdirs) and version_of(path):
            self.note_continuation()
        if not self._counts(path, origin):
            return False
        if is_covered := self._count_towards_limit(path, self._reads, entries.READ_FOLDER):
            self.folders_read.add(given.rpartition("/")[0])
        return not is_covered

    def _counts(self, path: str, origin: Origin) -> bool:
        return not path.startswith(self._sweep) and self._scope.counts(path, is_users_choice=origin.is_user)

    def _count_towards_limit(self, path: str, limit: paths.Limit, kind: str) -> bool:
        """Returns whether the path is covered by a folder that is recorded as a whole."""
        if limit.covers(path):
            return True
        if folder := limit.add(path):
            self._log.add(kind, folder, self._log.server_time(), callers.site())
        return folder is not None

    def _add_file(
        self, kind: str, path: str, version: FileVersion | None, stamp: object, site: int | None
    ) -> None:
        if stamp != disk.NOT_A_FILE:
            self._log.add(kind, path, stamp, site)
            if version and kind == entries.READ:
                self.times_of_inputs.append(version.mtime_ns / 1e9)

    def _add_listing(self, folder: str, patterns: tuple[str, ...], listing: _Listing) -> None:
        digest = disk.digest(ascii(listing.names).encode())
        facts = {"patterns": patterns, "digest": digest, "by_user": listing.by_user}
        facts |= {"count": len(listing.names), "time": listing.time}
        if digest not in self._digests_with_names and len(listing.names) <= _MOST_NAMES:
            self._digests_with_names.add(digest)
            facts["names"] = listing.names
        self._log.add(entries.LISTED, folder, facts, listing.site)


def _stamp(path: str) -> object:
    """After an error the stamp matches nothing later, unless the task may not read the file either."""
    try:
        return disk.stamp(path)
    except PermissionError:
        return disk.NOT_A_FILE
    except OSError as error:
        return f"unreadable: {error.strerror}"
