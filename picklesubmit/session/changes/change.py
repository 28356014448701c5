"""One difference between the program that made a result and today's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...picklerunner.dependencies import disk
from ..tracking.snapshots import SweepSnapshot

# By task. A task that is not touched has no entry.
Changes = dict[int, list["Change"]]


class Change(NamedTuple):
    # As a message names it, such as "function train".
    name: str
    # A digest of what it is today. If the user accepts this change, they have not accepted the next.
    today: str

    @classmethod
    def to(cls, name: str, value: object) -> Change:
        return cls(name, disk.digest(ascii(value).encode()))


def merged(*several: Mapping[int, list[Change]]) -> Changes:
    changes: Changes = defaultdict(list)
    for by_task in several:
        for task, of_task in by_task.items():
            changes[task] += of_task
    return {task: of_task for task, of_task in changes.items() if of_task}


def distinct(changes: Changes, tasks: Iterable[int]) -> list[Change]:
    return list(dict.fromkeys(change for task in tasks for change in changes[task]))


def not_accepted(sweep: SweepSnapshot, changes: Changes) -> Changes:
    """Leaves out what the user has accepted for a task since it ran, by "anyway" or by ``retry(fn)``."""
    left = dict(changes)
    for number, later in sweep.submissions.items():
        accepted = {Change(*pair) for pair in later.submission.accepted_changes}
        for task in left.keys() & later.submission.accepted_for:
            if sweep.owners[task] < number:
                left[task] = [change for change in left[task] if change not in accepted]
    return merged(left)
