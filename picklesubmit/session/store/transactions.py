"""Adding submissions to a sweep: one client at a time, and all or none.

    writing -> starting -> committed
       |          |
    dropped    refused

A transaction begins by creating the next submission's folder, which only one client can do. A file in that
folder has the phase for its name, and each step renames it. So if two clients step at once, just one
succeeds, and no lock is needed. A folder stays whatever becomes of it, so that its number is not used again.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import threading
import time
from enum import Enum
from typing import Any

from ...errors import warn
from ...picklerunner.format.layout import SubmissionFolder, SweepFolder
from ...picklerunner.system.shared_disk import SECONDS_FOR_MISSING, retry_io
from ..settings import settings
from .heartbeats import SECONDS_BETWEEN_BEATS, Heartbeat, this_process

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Phase(str, Enum):
    WRITING = "writing"
    STARTING = "starting"
    COMMITTED = "committed"
    # It ended before any job was started.
    DROPPED = "dropped"
    # It ended after a job may have started, which was then cancelled.
    REFUSED = "refused"
    # A further submission of a transaction. It has the phase of the one before it.
    JOINED = "joined"


UNDER_WAY = (Phase.WRITING, Phase.STARTING)
# What becomes of a transaction whose client has gone. Once a job may be queued, its files must stay.
_IF_ABANDONED = {Phase.WRITING: Phase.DROPPED, Phase.STARTING: Phase.COMMITTED}


class Overtaken(Exception):
    """Another client has added to the sweep first. Nothing was started, and the plan must be made anew."""


class Transaction:
    """If an exception leaves its ``with`` block, it ends as if its process had been killed."""

    def __init__(self, sweep: SweepFolder, first_number: int, count: int, next_task: int) -> None:
        """``next_task`` is above the id of each of its tasks."""
        self.folders = [sweep.submission(first_number + place) for place in range(count)]
        self._first = self.folders[0]
        self._facts = {
            **this_process(),
            "thread": threading.get_ident(),
            "token": os.urandom(8).hex(),
            "sweep": str(sweep.path),
            "next_task": next_task,
        }
        self._phase = Phase.WRITING
        self._is_over = threading.Event()

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_over.set()
        # The folder is asked, since Ctrl-C may have come between a step and our note of it.
        with contextlib.suppress(OSError):
            if kind and (phase := phase_of(self._first)) in UNDER_WAY and self._owns(self._first):
                _abandon(self._first, phase)

    def begin(self) -> None:
        for folder in self.folders:
            self._create(folder, Phase.WRITING if folder is self._first else Phase.JOINED)
        threading.Thread(target=self._beat, name="picklesubmit heartbeat", daemon=True).start()

    def raise_if_overtaken(self) -> None:
        """Another client may have taken this one for dead, and cleared its folders while it wrote."""
        with contextlib.suppress(OSError):
            if phase_of(self._first) is Phase.DROPPED:
                raise Overtaken

    def mark_as_starting(self) -> None:
        if not _step(self._first, Phase.WRITING, Phase.STARTING):
            raise Overtaken
        self._phase = Phase.STARTING

    def commit(self) -> None:
        _step(self._first, Phase.STARTING, Phase.COMMITTED)

    def refuse(self) -> bool:
        """Returns ``False`` if another client has taken this one for dead, and has committed it."""
        return _step(self._first, Phase.STARTING, Phase.REFUSED)

    def _create(self, folder: SubmissionFolder, phase: Phase) -> None:
        """A draft that holds the file is renamed. That fails on a folder with files, so one client wins."""
        draft = SubmissionFolder(folder.path.with_name(f".{self._facts['token']}"))

        def create_once() -> None:
            draft.path.mkdir(exist_ok=True)
            draft.transaction(phase.value).write_text(json.dumps(self._facts))
            try:
                draft.path.rename(folder.path)
            except OSError:
                if folder.path.name not in os.listdir(folder.path.parent):
                    raise
                # NFS reports a failure for a rename that it has carried out twice.
                if not self._owns(folder):
                    raise Overtaken from None

        try:
            retry_io(create_once, folder.sweep.path)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def _owns(self, folder: SubmissionFolder) -> bool:
        return facts_of(folder) == self._facts

    def _beat(self) -> None:
        while not self._is_over.wait(SECONDS_BETWEEN_BEATS):
            with contextlib.suppress(OSError):
                os.utime(self._first.transaction(self._phase.value))


def submission_numbers(sweep: SweepFolder) -> list[int]:
    return sorted(int(name) for name in os.listdir(sweep.submissions) if name.isdecimal())


def phase_of(folder: SubmissionFolder) -> Phase | None:
    """``None`` for a submission that the first release wrote, or that was uploaded from another host."""
    for _ in range(2):  # A listing can miss a file that is renamed at that moment.
        names = os.listdir(folder.path)
        for phase in Phase:
            if folder.transaction(phase.value).name in names:
                return phase
    return None


def deciding_phase(folder: SubmissionFolder) -> Phase | None:
    """The phase of the transaction that the submission is part of."""
    while (phase := phase_of(folder)) is Phase.JOINED:
        folder = folder.sweep.submission(folder.number - 1)
    return phase


def facts_of(folder: SubmissionFolder) -> dict[str, Any]:
    """What the client noted of itself and of its transaction."""
    while phase := phase_of(folder):
        with contextlib.suppress(FileNotFoundError):  # It has moved on to the next phase.
            return Heartbeat.read(folder.transaction(phase.value)).facts
    return {}


def phase_after_recovery(folder: SubmissionFolder) -> Phase | None:
    """Like ``phase_of``, but first it ends a transaction whose client has gone."""
    phase = phase_of(folder)
    if phase not in UNDER_WAY:
        return phase
    try:
        heartbeat = Heartbeat.read(folder.transaction(phase.value))
    except FileNotFoundError:
        return phase_of(folder)
    if heartbeat.is_running() is False or heartbeat.is_silent_for(max(settings.grace, SECONDS_FOR_MISSING)):
        try:
            _abandon(folder, phase)
        except OSError:  # The folder may be somebody else's.
            return _IF_ABANDONED[phase]
        return phase_of(folder)
    return phase


def await_end_of_latest(sweep: SweepFolder) -> None:
    """Return once no transaction is under way."""
    began, has_warned = time.monotonic(), False
    while folder := _under_way(sweep):
        waited, facts = time.monotonic() - began, facts_of(folder)
        if facts.items() >= {**this_process(), "thread": threading.get_ident()}.items():
            return  # A signal handler would otherwise wait for the very code that it has interrupted.
        if waited > settings.command_timeout and not has_warned:
            has_warned = True
            warn(f"Waiting for process {facts.get('pid')} on {facts.get('host')!r} to add to {sweep.path}.")
        time.sleep(min(max(_SHORTEST_PAUSE, waited / 10), _LONGEST_PAUSE))


def clear_files(folder: SubmissionFolder) -> None:
    """Remove everything but the transaction's own file."""
    kept = {folder.transaction(phase.value) for phase in Phase}
    with contextlib.suppress(OSError):
        for path in set(folder.path.iterdir()) - kept:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()


def _under_way(sweep: SweepFolder) -> SubmissionFolder | None:
    for folder in map(sweep.submission, reversed(submission_numbers(sweep))):
        if (phase := phase_after_recovery(folder)) is not Phase.JOINED:
            return folder if phase in UNDER_WAY else None
    return None


def _abandon(folder: SubmissionFolder, phase: Phase) -> None:
    _step(folder, phase, _IF_ABANDONED[phase])


def _step(first: SubmissionFolder, old: Phase, new: Phase) -> bool:
    """Returns whether the transaction is now in the new phase, whoever has put it there."""

    def step_once() -> bool:
        try:
            first.transaction(old.value).rename(first.transaction(new.value))
        except FileNotFoundError:
            if (found := phase_of(first)) is old:  # The folder was only away for a moment.
                raise
            return found is new
        return True

    has_stepped = retry_io(step_once, first.sweep.path)
    # Where the first submission fails, its client removes the whole sweep instead.
    if has_stepped and new in (Phase.DROPPED, Phase.REFUSED) and first.number:
        with contextlib.suppress(OSError):  # It is raised at the first number that has no folder.
            for folder in map(first.sweep.submission, itertools.count(first.number)):
                if folder.number > first.number and phase_of(folder) is not Phase.JOINED:
                    break
                clear_files(folder)
    return has_stepped
