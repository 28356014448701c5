"""Writing down what one process's tasks use, at the moment of use, so that a killed attempt has told too."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import records
from ..layout import SweepFolder
from ..shared_disk import patiently
from . import callers, disk, entries, named, paths
from .callers import Caller
from .entries import WHOLE_PROCESS
from .packages import ImportedPackages

_THE_USER = Caller(is_user=True, is_glob=False)
_MISSING = "missing"
# A longer listing is recorded as a digest alone.
_MOST_NAMES = 1000

# This process's recorder, if it runs tasks.
current: Recorder | None = None


class _Listing(NamedTuple):
    state: object
    names: list[str]
    caller: Caller
    site: int | None
    # A task that waits for a file lists its folder again and again. The last listing is added at the end.
    is_repeat: bool


class Recorder:
    """Any thread may call it, and so may a forked child: each entry is appended in one write."""

    def __init__(self, path: Path, sweep: SweepFolder, working_directory: str) -> None:
        self.is_recording = False
        # Folders, spelt as the task spells them, whose files need no further entries.
        self.folders_read: set[str] = set()
        self.folders_written: set[str] = set()
        # What tells whether the task goes on from an earlier attempt.
        self.has_continued = False
        self.newest_input = 0.0
        self._path, self._pid = path, os.getpid()
        self._sweep = (f"{sweep.path}/", f"{os.path.realpath(sweep.path)}/")
        self._scope = paths.Scope(working_directory)
        self._reads, self._writes = paths.Limit(), paths.Limit()
        self._packages = ImportedPackages()
        self._unwritten: list[bytes] = []
        # These last for the whole process.
        self._variables: set[str] = set()
        self._listings: set[str] = set()
        self._mentioned: dict[str, object] | None = None
        # These last for one task.
        self._task, self._start = 0, 0
        self._is_clean = True
        self._recorded: set[tuple[str, str]] = set()
        self._named: set[str] = set()
        self._patterns: set[str] = set()
        self._listed: dict[tuple[str, tuple[str, ...]], _Listing] = {}
        # Files that compiled code or another program may yet write, each with its state before.
        self._maybe_outputs: dict[str, object] = {}
        self._sweeps_read: dict[tuple[str, str], tuple[int | None, Callable[[], object]]] = {}

    def begin(self, task: int, start: int) -> None:
        """``start`` is as for ``Entry``. It is -1 in a process that the task has spawned."""
        if not self._is_clean:
            self._forget_task()
        self._task, self._start, self.is_recording = task, start, True

    def note_call(self, function: object, args: Any, kwargs: dict[str, Any]) -> None:
        """Call it once the function and the arguments are loaded."""
        for path in named.files_in([*args, *kwargs.values()], with_code=False):
            self._named.add(os.path.abspath(path))
            self.read(path, _THE_USER, may_write=True)
        if self._mentioned is None:
            found = map(os.path.abspath, named.files_in([function], with_code=True))
            self._mentioned = {path: _state(path) for path in found if self._counts(path, _THE_USER)}
            for path in self._mentioned:
                self._add(entries.MENTIONED, path, _stamp(path), WHOLE_PROCESS)
            self._note_packages()

    def end(self) -> None:
        self.is_recording = False
        self._note_packages()
        for watched in filter(None, (self._maybe_outputs, self._mentioned)):
            for path in [path for path, before in watched.items() if _state(path) != before]:
                del watched[path]
                self.write(path, _THE_USER)
        for (folder, patterns), listing in list(self._listed.items()):
            if listing.is_repeat:
                self._add_listing(folder, patterns, listing)
        for (sweep, part), (site, describe) in list(self._sweeps_read.items()):
            self._add(entries.OUTCOME, sweep, [part, describe()], site)
        for folder in self._writes.whole_folders:
            with contextlib.suppress(OSError):  # A resume then takes the outputs for changed inputs.
                self._add(entries.WROTE_FOLDER, folder, self._server_time(), None)

    def flush(self) -> None:
        """Raises ``OSError`` if an entry cannot be written, as a resume would trust the result blindly."""
        if self._unwritten:
            patiently(self._write_entries, self._path)

    def read(self, given: str, caller: Caller, *, may_write: bool) -> None:
        path = os.path.abspath(given)
        if path.startswith(self._sweep) and "/work/" in path:
            self.note_continuation()
        if (entries.WROTE, path) in self._recorded:
            return
        if not self._counts(path, _THE_USER if path in self._named else caller):
            return
        state = _state(path)
        # Once Python has read the file, a change is another's correction rather than the task's output.
        before = state if may_write else self._maybe_outputs.pop(path, state)
        kind = entries.READ if state else _MISSING  # A missing file is recorded again once it is there.
        if (kind, path) in self._recorded and before == state:
            return
        if self._is_in_whole_folder(path, self._reads, entries.READ_FOLDER):
            self.folders_read.add(given.rpartition("/")[0])
        elif (stamp := _stamp(path)) != disk.NOT_A_FILE:
            self._recorded.add((kind, path))
            self._add(entries.READ, path, stamp, None if path in self._named else self._site())
            self.newest_input = max(self.newest_input, state[1] / 1e9 if state else 0)
            if may_write:
                self._maybe_outputs[path] = state

    def write(self, given: str, caller: Caller) -> None:
        path = os.path.abspath(given)
        if (entries.WROTE, path) in self._recorded or not self._counts(path, caller):
            return
        if self._is_in_whole_folder(path, self._writes, entries.WROTE_FOLDER):
            self.folders_written.add(given.rpartition("/")[0])
        else:
            self._recorded.add((entries.WROTE, path))
            self._add(entries.WROTE, path, None, None)

    def expect_glob(self, pattern: str) -> None:
        """Only the names that match can matter to a listing which glob makes."""
        wildcards = (part for part in pattern.split("/") if not set(part).isdisjoint("*?["))
        parts = {disk.ANY_FOLDER if part == "**" else part for part in wildcards}
        parts |= {"*"} if pattern.endswith("**") else set()
        self._patterns, self._is_clean = self._patterns | parts, False

    def list_folder(self, given: str, caller: Caller) -> None:
        folder = os.path.abspath(given)
        patterns = tuple(sorted(self._patterns)) if caller.is_glob and self._patterns else ("*",)
        is_search_for_plugins = not caller.is_user and folder in (os.getcwd(), *sys.path)
        if is_search_for_plugins or not self._counts(f"{folder}/", caller):
            return
        earlier, state = self._listed.get((folder, patterns)), _state(folder)
        if earlier and earlier.state == state:
            return
        if earlier or not self._is_in_whole_folder(folder, self._reads, entries.READ_FOLDER):
            listing = _Listing(state, disk.names(folder, patterns) or [], caller, self._site(), bool(earlier))
            self._listed[folder, patterns] = listing
            if not earlier:
                self._add_listing(folder, patterns, listing)

    def forget_relative_paths(self) -> None:
        self.folders_read.clear()
        self.folders_written.clear()

    def read_variable(self, name: str) -> None:
        if name not in self._variables:
            self._variables.add(name)
            self._add(entries.VARIABLE, name, None, WHOLE_PROCESS)

    def note_continuation(self) -> None:
        if not self.has_continued:
            self.has_continued = True
            self._add(entries.CONTINUED, "", None, None)

    def read_sweep(self, sweep: str, part: str, describe: Callable[[], object]) -> None:
        """``describe`` gives the state of that part. It is asked again at the end, as the task may wait."""
        if (sweep, part) not in self._sweeps_read and not f"{sweep}/".startswith(self._sweep):
            self._sweeps_read[sweep, part] = (site := self._site()), describe
            self._add(entries.OUTCOME, sweep, [part, describe()], site)

    def has_read_sweep(self, sweep: str, part: str) -> bool:
        return (sweep, part) in self._sweeps_read

    @property
    def is_full_of_sweeps(self) -> bool:
        return len(self._sweeps_read) >= paths.MOST_RECORDED_SINGLY

    def load_sweep(self, sweep: str) -> None:
        self._add(entries.LOADED, sweep, None, self._site())

    def _add_listing(self, folder: str, patterns: tuple[str, ...], listing: _Listing) -> None:
        digest = disk.digest(ascii(listing.names).encode())
        facts = {"patterns": patterns, "digest": digest, "by_user": listing.caller.is_user}
        if digest not in self._listings and len(listing.names) <= _MOST_NAMES:
            self._listings.add(digest)
            facts["names"] = listing.names
        self._add(entries.LISTED, folder, facts, listing.site)

    def _counts(self, path: str, caller: Caller) -> bool:
        return not path.startswith(self._sweep) and self._scope.counts(path, is_users_choice=caller.is_user)

    def _is_in_whole_folder(self, path: str, limit: paths.Limit, kind: str) -> bool:
        self._is_clean = False
        if limit.covers(path):
            return True
        if folder := limit.add(path):
            self._add(kind, folder, self._server_time(), self._site())
        return folder is not None

    def _site(self) -> int | None:
        return callers.site() if os.getpid() == self._pid and self._start >= 0 else None

    def _server_time(self) -> int:
        """Files get their times from the server's clock, which may differ from the node's."""
        self._path.parent.mkdir(exist_ok=True)
        self._path.touch()
        return self._path.stat().st_mtime_ns

    def _note_packages(self) -> None:
        for folder, facts in self._packages.news():
            self._add(entries.PACKAGES, folder, facts, WHOLE_PROCESS)

    def _add(self, kind: str, name: str, value: object, site: int | None) -> None:
        self._is_clean = False
        entry = entries.Entry(self._task, self._start, site, kind, name, value)
        self._unwritten.append(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        with contextlib.suppress(OSError):  # A full or absent disk must not end the task.
            self._write_entries()

    def _write_entries(self) -> None:
        lines, self._unwritten = self._unwritten, []
        try:
            try:
                records.append(self._path, lines, patient=False)
            except FileNotFoundError:
                self._path.parent.mkdir(exist_ok=True)
                records.append(self._path, lines, patient=False)
        except OSError:
            self._unwritten[:0] = lines
            raise

    def _forget_task(self) -> None:
        self.forget_relative_paths()
        for kept in (self._recorded, self._named, self._listed, self._maybe_outputs, self._sweeps_read):
            kept.clear()
        self._reads.reset()
        self._writes.reset()
        self._patterns, self.has_continued, self.newest_input, self._is_clean = set(), False, 0.0, True


def _state(path: str) -> tuple[int, int] | None:
    try:
        details = os.stat(path)
    except OSError:
        return None
    return details.st_size, details.st_mtime_ns


def _stamp(path: str) -> object:
    """A file that cannot be described matches nothing later, unless the task cannot read it either."""
    try:
        return disk.stamp(path)
    except PermissionError:
        return disk.NOT_A_FILE
    except OSError as error:
        return f"unreadable: {error.strerror}"
