"""Comparing the code in a stored submission with the code that this process has now."""

from __future__ import annotations

import functools
import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ...picklerunner.format.layout import SweepFolder
from ...picklerunner.pickling import cloudpickle_internals as internals
from ...picklerunner.pickling.pickles import Loader, find_in_script
from ...picklerunner.usercode.frozen import Archive
from ..store.descriptions import Submission
from ..usercode.freezing import import_path
from .fingerprint import Fingerprints
from .used_files import Usage

_MOST_CHANGES_SHOWN = 8


class AsStored(Loader):
    """Makes each class anew from the pickle, even if the class that was pickled still lives here."""

    def __init__(self, sweep: SweepFolder) -> None:
        super().__init__(sweep)
        self._classes: dict[str, type] = {}
        self._names: dict[int, tuple[str, object]] = {}

    def fingerprints(self) -> Fingerprints:
        """Fingerprints for what this loader loads. They use the names that the script had at the time."""
        return Fingerprints(lambda definition: self._names.get(id(definition), (None,))[0])

    def adapt(self, name: str, helper: Callable[..., Any]) -> Callable[..., Any]:
        helper = super().adapt(name, helper)

        def make(*args: Any) -> Any:
            if name == internals.FUNCTION_MAKER:
                made = helper(*args)
            else:
                class_id, without_id = internals.split_class_id(args)
                if (made := self._classes.get(class_id)) is None:
                    made = self._classes[class_id] = helper(*without_id)
            if name_in_script := internals.stored_name(name, args):
                self._names[id(made)] = name_in_script, made
            return made

        return make if name in internals.MAKERS else helper


class AsOfToday(Loader):
    """Replaces each stored class or function of the script with the one that has its name today."""

    def __init__(self, sweep: SweepFolder) -> None:
        super().__init__(sweep)
        self._todays: set[int] = set()

    def adapt(self, name: str, helper: Callable[..., Any]) -> Callable[..., Any]:
        usual = super().adapt(name, helper)

        def make(*args: Any) -> Any:
            today = find_in_script(internals.stored_name(name, args) or "")
            if not callable(today) or isinstance(today, type) == (name == internals.FUNCTION_MAKER):
                return usual(*args)
            self._todays.add(id(today))
            return today

        def set_state(obj: Any, state: Any) -> None:
            if id(obj) not in self._todays:
                usual(obj, state)

        if name in internals.STATE_SETTERS:
            return set_state
        return make if name in internals.MAKERS else usual


def todays_definitions(names: Iterable[str]) -> list[object]:
    """Today's version of each function and class among these keys of ``Fingerprints.definitions``."""
    return [find_in_script(name.split()[1]) for name in names if not name.startswith("global")]


def differences(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> list[str]:
    """The names whose digests differ. An added or removed name shows as a change to the code that uses it."""
    return [name for name, digest in new.items() if old.get(name, digest) != digest]


class ChangedFiles:
    """The user's files that have changed since a submission froze its code."""

    def __init__(
        self, submission: Submission, texts: Collection[str], observed: Collection[str] = ()
    ) -> None:
        """For ``texts``, see ``Usage.among``. Data files in ``observed`` count as inputs, so are left out."""
        settings = submission.runner_settings()
        number = settings.frozen_in
        origin = None if number is None else submission.folder.sweep.submission(number)
        frozen = Archive(origin).files if origin and origin.code.exists() else {}
        then = {path: entry.checksum for path, entry in frozen.items()} | submission.unfrozen
        # The calling script is left out: its definitions are compared one by one, and the rest may change.
        script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", None) or os.devnull)
        before, today = settings.path_before, import_path()[0]
        moves = [(old, new) for old in before if old not in today for new in today if new not in before]
        places = {path: _todays_place(path, moves) for path in then}
        files = [
            path
            for path, place in places.items()
            if os.path.realpath(place) != script and (path.endswith(".py") or path not in observed)
        ]
        now = {path: _checksum(places[path]) for path in files}
        # Today's checksum of each file that has changed.
        self.checksums = {path: checksum for path, checksum in now.items() if checksum != then[path]}
        self._used = functools.cache(lambda usage: usage.among(files, texts) & self.checksums.keys())

    def among(self, usage: Usage | None) -> list[str]:
        """The changed files that a task may have used, or all of them if its usage is not known."""
        return sorted(self.checksums if usage is None else self._used(usage))


def _todays_place(path: str, moves: Iterable[tuple[str, str]]) -> str:
    """Where a frozen file is now. A moved or copied project has it under another entry of the import path."""
    moved = (new + path.removeprefix(old) for old, new in moves if path.startswith(f"{old}/"))
    return next(filter(os.path.isfile, moved), path)


def _checksum(path: str) -> int | None:
    return zlib.crc32(Path(path).read_bytes()) if os.path.isfile(path) else None


def listed(changes: list[str]) -> str:
    distinct = list(dict.fromkeys(changes))
    more = len(distinct) - _MOST_CHANGES_SHOWN
    shown = ", ".join(distinct[:_MOST_CHANGES_SHOWN])
    return f"{shown} and {more} more" if more > 0 else shown
