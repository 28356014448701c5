"""The files in ``claims/``, by which packed elements share out the tasks that nobody has started.

Each element is assigned one input file, whose tasks are cut into a few task ranges. Each range has one empty
file, its claim, whose name says how many of its tasks are left and which element holds it. A change is a
rename, so of two elements that try at once only one succeeds. Only the holder of a range may start its tasks,
and it starts them in order.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..format.layout import SubmissionFolder
from ..system.shared_disk import retry_io, retry_write

_MOST_RANGES_FOR_A_PROCESS = 7
_TASKS_FOR_ANOTHER_RANGE = 32
# In these stored names, "run" means a task range.
_CLAIM = re.compile(r"run\.(\d+)\.(\d+)\.(\d+)(?:\.(\d+)-(\d+))?")


class Holder(NamedTuple):
    element: int
    attempt: int


class Claim(NamedTuple):
    input_file: int
    task_range: int
    left: int
    holder: Holder | None = None

    @property
    def name(self) -> str:
        held = f".{self.holder.element}-{self.holder.attempt}" if self.holder else ""
        return f"run.{self.input_file}.{self.task_range}.{self.left}{held}"

    @classmethod
    def named(cls, name: str) -> Claim | None:
        if not (match := _CLAIM.fullmatch(name)):
            return None
        holder = Holder(int(match[4]), int(match[5])) if match[4] else None
        return cls(int(match[1]), int(match[2]), int(match[3]), holder)


def ranges_of(task_count: int, process_count: int) -> list[range]:
    """The positions in an input file of each task range. Later ranges are shorter, for a short tail."""
    count = min(_MOST_RANGES_FOR_A_PROCESS, 1 + task_count // (process_count * _TASKS_FOR_ANOTHER_RANGE))
    ends = [task_count - task_count * n * (n + 1) // (count * (count + 1)) for n in range(count, -1, -1)]
    ranges = (
        range(ends[n] + writer, ends[n + 1], process_count)
        for n in range(count)
        for writer in range(process_count)
    )
    return [task_range for task_range in ranges if task_range]


def create(folder: SubmissionFolder, task_counts: Mapping[int, int], process_count: int) -> int:
    """Creates a free claim for every task range. Returns how many there are."""
    claims = [
        Claim(input_file, number, len(task_range))
        for input_file, task_count in task_counts.items()
        for number, task_range in enumerate(ranges_of(task_count, process_count))
    ]
    folder.claims.mkdir(exist_ok=True)
    for claim in claims:
        (folder.claims / claim.name).touch()
    return len(claims)


def listing(folder: SubmissionFolder) -> list[Claim]:
    """The listing can miss a claim that is being renamed, or show it under both names."""
    names = retry_io(lambda: os.listdir(folder.claims), folder.path)
    return list(filter(None, map(Claim.named, names)))


def change(folder: SubmissionFolder, old: Claim, new: Claim) -> bool:
    """Renames the claim. Returns ``False`` if another element has changed it first."""

    def change_once() -> bool:
        try:
            os.rename(folder.claims / old.name, folder.claims / new.name)
        except FileNotFoundError:
            if old.name in (names := os.listdir(folder.claims)):  # The folder was only away for a moment.
                raise
            return new.name in names  # NFS reports a failure for a rename that it has carried out twice.
        return True

    return old == new or retry_write(change_once, folder.path)


class SuccessCount:
    """An empty file, whose name tells the scripts how many of an element's tasks have succeeded.

    The name also says whether the element is needed, which it is while a task that it started has no value.
    """

    def __init__(self, folder: SubmissionFolder, element: int) -> None:
        self._folder, self._element = folder, element
        self._name: str | None = None

    def write(self, succeeded: int, *, is_needed: bool) -> None:
        path = self._folder.success_count(self._element, succeeded, "needed" if is_needed else "spare")

        def write_once() -> None:
            if earlier := _success_count_file(self._folder, self._element):
                (self._folder.claims / earlier).rename(path)
            else:
                path.touch()

        if path.name != self._name:
            retry_write(write_once, self._folder.path)
            self._name = path.name


def is_needed(folder: SubmissionFolder, element: int) -> bool:
    return _success_count_file(folder, element).endswith("needed")


def _success_count_file(folder: SubmissionFolder, element: int) -> str:
    """The file's name, or "" if there is no such file."""
    pattern = folder.success_count(element, "*", "*").name
    return next(iter(fnmatch.filter(os.listdir(folder.claims), pattern)), "")
