"""The digests of a sweep's stored arguments, by which a resume matches its items to tasks."""

from __future__ import annotations

from collections.abc import Iterable

from ...picklerunner.pickling.load_errors import class_that_raised
from ...picklerunner.pickling.memmaps import MissingFile
from ..compare.stored_code import AsStored
from ..tracking.snapshots import SweepSnapshot

# What loading raises if a module, class, function or mapped file that the pickle names is gone.
NO_LONGER_THERE = (ImportError, AttributeError, MissingFile)


class StoredCalls:
    def __init__(self, sweep: SweepSnapshot, tasks: Iterable[int]) -> None:
        # Arguments whose class no longer exists have no digest, as they cannot equal any item.
        self.digests: dict[int, bytes] = {}
        self.errors: dict[int, Exception] = {}
        # By submission: the script's definitions, and the short strings, that the arguments hold.
        self.definitions: dict[int, dict[str, bytes]] = {}
        self.texts: dict[int, set[str]] = {}
        for number, owned in sweep.by_owner(tasks).items():
            loader, stored_input = AsStored(sweep.folder), sweep.submissions[number].input
            fingerprints = loader.fingerprints()
            for task in owned:
                try:
                    self.digests[task] = fingerprints.of(loader.load(stored_input(task)))
                except Exception as error:
                    if not isinstance(error, NO_LONGER_THERE) or class_that_raised(error):
                        self.errors[task] = error
            self.definitions[number], self.texts[number] = fingerprints.definitions, fingerprints.texts
