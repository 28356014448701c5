"""Which tasks have imported a package that has another version now."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Collection, Iterable, Iterator

from ...picklerunner.dependencies import entries
from ...picklerunner.dependencies.entries import Entry
from ...picklerunner.dependencies.packages import INFO_ENDINGS, versions_in
from ...picklerunner.system.user_modules import is_third_party
from ..hosts.connection import host_for
from ..store.descriptions import Submission
from ..tracking.snapshots import SweepSnapshot
from .change import Change, Changes
from .environment import runs_clients_python
from .used import Used


def changed_packages(sweep: SweepSnapshot, used: Used, tasks: Collection[int]) -> Changes:
    """The client cannot see into a container, but a change to its image counts by itself."""

    @functools.cache
    def replaced(number: int, folder: str, installed: tuple[str, ...]) -> list[tuple[set[str], Change]]:
        return list(_replaced(sweep.submissions[number].submission, folder, installed))

    # A process tells what is installed only in its first entry on a folder. Entries come process by process.
    installed_in: dict[str, tuple[str, ...]] = {}

    def examine(submission: Submission, entry: Entry) -> Iterator[Change]:
        if entry.kind == entries.PACKAGES and "container" not in submission.options:
            if "installed" in entry.value:
                installed_in[entry.name] = tuple(entry.value["installed"] or ())
            for modules, change in replaced(submission.number, entry.name, installed_in.get(entry.name, ())):
                if not modules.isdisjoint(entry.value["imported"]):
                    yield change

    return used.concerning(tasks, examine)


def _replaced(
    submission: Submission, folder: str, installed: Iterable[str]
) -> Iterator[tuple[set[str], Change]]:
    """Each distribution that is no longer what it was, with the top-level modules that it has."""
    host = host_for(submission.options)
    is_other_python = runs_clients_python(submission.asked) and submission.python != sys.executable
    if is_other_python and "setup_commands" in submission.asked:  # The set-up's own folders are used again.
        stored = submission.runner_settings()
        own = stored.path_installed
        is_other_python = own is None or folder in (*stored.path_before, *own, *stored.path_after)
    folders = list(filter(is_third_party, reversed(sys.path))) if is_other_python else [folder]
    listings = host.look([("names", place, [f"*{ending}" for ending in INFO_ENDINGS]) for place in folders])
    if not any(listings):  # The folder is on the nodes alone.
        return
    now: dict[str, tuple[str, str]] = {}
    for place, names in zip(folders, listings, strict=True):
        now |= {
            name: (version, os.path.join(place, info)) for name, (version, info) in versions_in(names).items()
        }
    for name, (old, _) in versions_in(installed).items():
        new, info = now.get(name, ("gone", None))
        if new != old:
            modules = {name, *(host.look([("top_level_names", info)])[0] if info else ())}
            yield modules, Change.to(f"package {name} ({old}, now {new})", new)
