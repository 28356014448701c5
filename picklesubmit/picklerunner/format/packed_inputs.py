"""The inputs of a packed submission, by the element that they were dealt to."""

from __future__ import annotations

from typing import NamedTuple

from . import events, records
from .layout import SubmissionFolder
from .records import Record


class Place(NamedTuple):
    """Where a task's input is."""

    hand: int
    position: int


class Hands(dict[int, list[Record]]):
    """Each hand is read when it is first needed."""

    def __init__(self, folder: SubmissionFolder) -> None:
        self._folder = folder
        self._positions: dict[int, dict[int, int]] = {}

    def read(self, hand: int) -> list[Record]:
        return self.setdefault(hand, records.read_all(self._folder.input(hand), events.INPUT))

    __missing__ = read

    def input_at(self, place: Place) -> Record:
        return self[place.hand][place.position]

    def find(self, task: int, hand: int) -> Place:
        if hand not in self._positions:
            self._positions[hand] = {each.number: position for position, each in enumerate(self[hand])}
        return Place(hand, self._positions[hand][task])


class Solo(NamedTuple):
    """A packed task that has run out of memory or time goes again alone, in an element made for it.

    That element's number lies above those that were dealt a hand, and says all that it needs to know.
    """

    task: int
    # The element that ran the task before.
    origin: int

    def element(self, hand_count: int) -> int:
        return (self.task + 1) * hand_count + self.origin

    @classmethod
    def of(cls, element: int, hand_count: int) -> Solo | None:
        above, origin = divmod(element, hand_count)
        return cls(above - 1, origin) if above else None
