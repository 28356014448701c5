"""The inputs of a packed submission, by the element that they were dealt to."""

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
    """Each hand is read when it is first needed."""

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
                each.number: position for position, each in enumerate(self[input_file])
            }
        return Place(input_file, self._positions[input_file][task])


class RerunElement(NamedTuple):
    """A packed task that has run out of memory or time goes again alone, in an element made for it.

    That element's number lies above those that were dealt a hand, and says all that it needs to know.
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
