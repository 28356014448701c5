"""The files in ``claims/``, by which packed elements share out the tasks that nobody has started.

An element's hand, the tasks that it was dealt, is cut into a few runs. Each run has one empty file, whose
name says how many of its tasks are left and who holds it. A change is a rename, so of two elements that try
at once only one succeeds. Only a run's holder may start its tasks, and does so in their order.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..format.layout import SubmissionFolder
from ..system.shared_disk import patiently, with_room

_MOST_RUNS_FOR_A_LANE = 7
_TASKS_FOR_ANOTHER_RUN = 32
_CLAIM = re.compile(r"run\.(\d+)\.(\d+)\.(\d+)(?:\.(\d+)-(\d+))?")


class Holder(NamedTuple):
    element: int
    attempt: int


class Claim(NamedTuple):
    hand: int
    run: int
    left: int
    holder: Holder | None = None

    @property
    def name(self) -> str:
        held = f".{self.holder.element}-{self.holder.attempt}" if self.holder else ""
        return f"run.{self.hand}.{self.run}.{self.left}{held}"

    @classmethod
    def named(cls, name: str) -> Claim | None:
        if not (match := _CLAIM.fullmatch(name)):
            return None
        holder = Holder(int(match[4]), int(match[5])) if match[4] else None
        return cls(int(match[1]), int(match[2]), int(match[3]), holder)


def runs_of(hand_size: int, lanes: int) -> list[range]:
    """The positions in a hand that each run has. Later runs are shorter, which keeps a sweep's tail short."""
    count = min(_MOST_RUNS_FOR_A_LANE, 1 + hand_size // (lanes * _TASKS_FOR_ANOTHER_RUN))
    ends = [hand_size - hand_size * n * (n + 1) // (count * (count + 1)) for n in range(count, -1, -1)]
    runs = (range(ends[n] + lane, ends[n + 1], lanes) for n in range(count) for lane in range(lanes))
    return [run for run in runs if run]


def create(folder: SubmissionFolder, hand_sizes: Mapping[int, int], lanes: int) -> int:
    """Returns the number of runs."""
    claims = [
        Claim(hand, number, len(run))
        for hand, size in hand_sizes.items()
        for number, run in enumerate(runs_of(size, lanes))
    ]
    folder.claims.mkdir(exist_ok=True)
    for claim in claims:
        (folder.claims / claim.name).touch()
    return len(claims)


def listing(folder: SubmissionFolder) -> list[Claim]:
    """It can miss a run that is renamed at that moment, or show it under both names."""
    names = patiently(lambda: os.listdir(folder.claims), folder.path)
    return list(filter(None, map(Claim.named, names)))


def change(folder: SubmissionFolder, old: Claim, new: Claim) -> bool:
    """Returns ``False`` if another element has changed the run first."""

    def change_once() -> bool:
        try:
            os.rename(folder.claims / old.name, folder.claims / new.name)
        except FileNotFoundError:
            if old.name in (names := os.listdir(folder.claims)):  # The folder was only away for a moment.
                raise
            return new.name in names  # NFS reports a failure for a rename that it has carried out twice.
        return True

    return old == new or patiently(lambda: with_room(change_once), folder.path)


class Tally:
    """An empty file, whose name tells the scripts how many of an element's tasks have succeeded.

    It also says whether the element is needed: it is, as long as a task that it has started has no value.
    """

    def __init__(self, folder: SubmissionFolder, element: int) -> None:
        self._folder, self._element = folder, element
        self._name: str | None = None

    def write(self, succeeded: int, *, is_needed: bool) -> None:
        path = self._folder.tally(self._element, succeeded, "needed" if is_needed else "spare")

        def write_once() -> None:
            if earlier := _tally_of(self._folder, self._element):
                (self._folder.claims / earlier).rename(path)
            else:
                path.touch()

        if path.name != self._name:
            patiently(lambda: with_room(write_once), self._folder.path)
            self._name = path.name


def is_needed(folder: SubmissionFolder, element: int) -> bool:
    return _tally_of(folder, element).endswith("needed")


def _tally_of(folder: SubmissionFolder, element: int) -> str:
    """The file's name, or nothing."""
    pattern = folder.tally(element, "*", "*").name
    return next(iter(fnmatch.filter(os.listdir(folder.claims), pattern)), "")
