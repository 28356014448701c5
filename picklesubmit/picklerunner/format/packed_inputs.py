"""Finding a packed task's input. There is one input file for each element that was assigned tasks."""

from __future__ import annotations

from typing import NamedTuple

from . import events, records
from .layout import SubmissionFolder
from .records import Record


class Place(NamedTuple):
    """Where a task's input is."""

    input_file: int
    position: int


class PackedInputs(dict[int, list[Record]]):
    """The records of each input file, by the file's number. A file is read when it is first needed."""

    def __init__(self, folder: SubmissionFolder) -> None:
        self._folder = folder
        self._positions: dict[int, dict[int, int]] = {}

    def read(self, input_file: int) -> list[Record]:
        return self.setdefault(input_file, records.read_all(self._folder.input(input_file), events.INPUT))

    __missing__ = read

    def input_at(self, place: Place) -> Record:
        return self[place.input_file][place.position]

    def find(self, task: int, input_file: int) -> Place:
        if input_file not in self._positions:
            self._positions[input_file] = {
                record.number: position for position, record in enumerate(self[input_file])
            }
        return Place(input_file, self._positions[input_file][task])


class RerunElement(NamedTuple):
    """An extra element that reruns one packed task which ran out of memory or time.

    Its number lies above those of the elements that have input files, and encodes both of these fields.
    """

    task: int
    # The element that ran the task before.
    origin: int

    def element(self, element_count: int) -> int:
        return (self.task + 1) * element_count + self.origin

    @classmethod
    def of(cls, element: int, element_count: int) -> RerunElement | None:
        above, origin = divmod(element, element_count)
        return cls(above - 1, origin) if above else None
