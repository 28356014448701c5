"""Recording all that one process's tasks use: files, variables, packages and other sweeps."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..format.layout import SweepFolder
from ..system import callers
from ..system.callers import THE_USER
from . import entries, named, paths
from .entries import WHOLE_PROCESS
from .entry_log import EntryLog
from .files import FileRecorder
from .packages import ImportedPackages

# This process's recorder, if it runs tasks.
current: Recorder | None = None


class Recorder:
    def __init__(self, path: Path, sweep: SweepFolder, working_directory: str) -> None:
        self.is_recording = False
        self.log = EntryLog(path)
        self.files = FileRecorder(self.log, sweep, working_directory)
        self._own_sweep = sweep.path.name
        self._places = str(path), str(sweep.path), working_directory
        self.packages = ImportedPackages()
        self._variables: set[str] = set()
        self._has_searched_function = False
        # For each part of a sweep that the task has read: the site, and what gives that part's state.
        self._sweeps_read: dict[tuple[Path, str], tuple[int | None, Callable[[], object]]] = {}

    def address(self) -> tuple[object, ...]:
        """What another process needs in order to record for the present task."""
        return *self._places, self.log.task, self.log.start

    def begin_task(self, task: int, start: int) -> None:
        self.log.task, self.log.start, self.is_recording = task, start, True
        self.files.begin_task()
        self._sweeps_read.clear()

    def note_call(self, function: object, args: Any, kwargs: dict[str, Any]) -> None:
        """Call it once the function and the arguments are loaded."""
        for path in named.files_in_arguments([*args, *kwargs.values()]):
            self.files.name(path, THE_USER)
        if not self._has_searched_function:
            self._has_searched_function = True
            for path in named.files_in_code(function):
                self.files.mention(path)
            self._note_packages()

    def end_task(self) -> None:
        self.is_recording = False
        self._note_packages()
        self.files.end_task()
        for (sweep, part), (site, describe) in list(self._sweeps_read.items()):
            self.log.add(entries.OUTCOME, str(sweep), [part, describe()], site)

    def read_variable(self, name: str) -> None:
        if name not in self._variables:
            self._variables.add(name)
            self.log.add(entries.VARIABLE, name, None, WHOLE_PROCESS)

    def read_sweep(self, sweep: Path, part: str, describe: Callable[[], object]) -> None:
        """``describe`` gives that part's state. It is called again at the end, since the task may wait."""
        if not self.has_read_sweep(sweep, part) and sweep.name != self._own_sweep:
            self._sweeps_read[sweep, part] = (site := callers.site()), describe
            self.log.add(entries.OUTCOME, str(sweep), [part, describe()], site)

    def has_read_sweep(self, sweep: Path, part: str) -> bool:
        return (sweep, part) in self._sweeps_read

    @property
    def has_read_many_parts(self) -> bool:
        return len(self._sweeps_read) >= paths.MOST_RECORDED_SINGLY

    def load_sweep(self, sweep: Path) -> None:
        self.log.add(entries.LOADED, str(sweep), None, callers.site())

    def _note_packages(self) -> None:
        for folder, facts in self.packages.news():
            self.log.add(entries.PACKAGES, folder, facts, WHOLE_PROCESS)
