"""The stored arguments of one submission's tasks."""

from __future__ import annotations

from ...picklerunner.format import events, records
from ...picklerunner.format.records import DamagedRecord, Record
from .descriptions import Submission


class Inputs:
    """The files never change, so each is read once, and any thread may ask."""

    def __init__(self, submission: Submission) -> None:
        self._folder = submission.folder
        self._by_element: dict[int, dict[int, Record]] = {}

    def of(self, element: int, task: int) -> Record:
        if element not in self._by_element:
            stored = records.read_all(self._folder.input(element), events.INPUT)
            self._by_element[element] = {task_input.number: task_input for task_input in stored}
        if task not in self._by_element[element]:
            raise DamagedRecord(f"{self._folder.input(element)} is cut short or altered")
        return self._by_element[element][task]
