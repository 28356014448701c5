"""Which tasks have read something that has changed since: a file, a folder, or another sweep's outcomes."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from ...picklerunner.dependencies import entries
from ...picklerunner.dependencies.entries import Entry
from ...picklerunner.format.layout import SweepFolder
from ...picklerunner.system.shared_disk import surely_exists
from ..store import folder_names
from ..store.descriptions import Manifest, Submission
from ..tracking import outcome_reads
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from .files import FileComparison, Unreadable
from .outputs import Outputs
from .used import DAMAGED, Used


def changed_inputs(
    sweep: SweepSnapshot, used: Used, tasks: Collection[int], working_directory: str
) -> dict[int, list[str]]:
    """For each of the tasks that has any, words such as "data.csv has changed".

    Raises:
        OSError: An input of one of the tasks cannot be read.
    """
    outputs = Outputs(sweep, used)
    files, other_sweeps = FileComparison(sweep, used, outputs, working_directory), _OtherSweeps(sweep)

    def examine(submission: Submission, entry: Entry) -> Iterator[str]:
        if entry.kind == DAMAGED:
            yield f"a file in {submission.node_folder.used} is damaged"
        yield from files.examine(submission, entry)
        yield from other_sweeps.examine(entry)

    def examine_origin(_: Submission, entry: Entry) -> Iterator[str]:
        """One task may make a file from an input, as a cache, and the others read only that."""
        if entry.kind in (entries.READ, entries.NAMED):
            yield from (changed[task][0] for task in changed.keys() & outputs.writers.get(entry.name, ()))

    changed = used.concerning(tasks, examine)
    for reason in chain.from_iterable(changed.values()):
        if isinstance(reason, Unreadable):
            raise OSError(reason)
    while changed and (readers := used.concerning(set(tasks) - changed.keys(), examine_origin)):
        changed |= readers
    return changed


def changed_outcomes(sweep: SweepSnapshot, used: Used, tasks: Collection[int]) -> Collection[int]:
    """Those of the tasks that have read another sweep's outcomes, and would now read others."""
    other_sweeps = _OtherSweeps(sweep)

    def examine(_: Submission, entry: Entry) -> Iterable[str]:
        return other_sweeps.examine(entry) if entry.kind == entries.OUTCOME else ()

    return used.concerning(tasks, examine)


def overwritten(sweep: SweepSnapshot, used: Used, digests: Mapping[int, bytes]) -> dict[int, list[str]]:
    """The hidden tasks whose files a later task with the same arguments has written again."""
    writers: dict[tuple[bytes, str], dict[int, int]] = defaultdict(dict)
    for submission, entry in used.entries(entries.WROTE, entries.ALTERED):
        if entry.task in digests:
            writers[digests[entry.task], entry.name][entry.task] = submission.number
    shown = set(sweep.rows) if writers else set()
    return {
        task: [f"{path} was overwritten"]
        for (_, path), numbers in writers.items()
        for last in [max(numbers.values())]
        for task, number in numbers.items()
        if number < last and task not in shown
    }


class _OtherSweeps:
    def __init__(self, sweep: SweepSnapshot) -> None:
        self._own_folder = sweep.folder.path
        self._snapshot = functools.cache(self._open)
        self._has_changed = functools.cache(self._compare)
        self._has_successor = functools.cache(_has_successor)

    def examine(self, entry: Entry) -> Iterator[str]:
        if entry.kind not in (entries.OUTCOME, entries.LOADED) or not (other := self._snapshot(entry.name)):
            return
        if entry.kind == entries.LOADED and self._has_successor(other.folder):
            yield f"there is a newer sweep {other.manifest.name!r}"
        if entry.kind == entries.OUTCOME and self._has_changed(entry.name, entry.value[0], *entry.value[1]):
            yield f"sweep {other.manifest.name!r} has other outcomes"

    def _open(self, path: str) -> SweepSnapshot | None:
        """It is None if that sweep has been deleted. A sweep on another host has its copy beside ours."""
        found = next(
            filter(surely_exists, (self._own_folder.with_name(os.path.basename(path)), Path(path))), None
        )
        return SweepTracker(SweepFolder(found), trusted=False).refresh_anew() if found else None

    def _compare(self, path: str, part: str, *state: int | None) -> bool:
        other = self._snapshot(path)
        return other is not None and outcome_reads.has_changed(other, part, state)


def _has_successor(folder: SweepFolder) -> bool:
    """Whether ``load`` would now give another sweep for that name."""

    def rank(manifest: Manifest) -> tuple[bool, float]:
        return not manifest.dry_run, manifest.created

    own = Manifest.read(folder)
    others = map(SweepFolder, folder.path.parent.glob(f"{folder_names.slug(own.name)}-*"))
    manifests = (Manifest.read(other) for other in others if other.manifest.exists())
    return any(other.name == own.name and rank(other) > rank(own) for other in manifests)
