"""The submissions that count. They are only ever added to, so no reader has to take anything back."""

from __future__ import annotations

import contextlib
import os
from itertools import chain

from ...errors import PickleSubmitError
from ...picklerunner.format.layout import SubmissionFolder, SweepFolder
from .descriptions import Submission, damaged
from .transactions import UNDER_WAY, Phase, facts_of, phase_after_recovery, phase_of, submission_numbers


class History:
    def __init__(self, sweep: SweepFolder) -> None:
        self.submissions: dict[int, Submission] = {}
        # For every task, the number of the latest submission that has it.
        self.owners: dict[int, int] = {}
        self.rows: list[int] = []
        # The lowest submission number and task id that have never been used.
        self.next_number = 0
        self.next_task = 0
        self._sweep = sweep
        self._latest_phase: Phase | None = None
        self._is_checked = False

    def read_new(self) -> None:
        """Reading stops before a transaction that is under way, as that may yet be refused."""
        if not self.submissions and self._sweep.submissions.name not in os.listdir(self._sweep.path):
            raise self._loss_of(0)
        # A transaction may have gained folders since they were listed, so they are listed again.
        while numbers := [number for number in submission_numbers(self._sweep) if number >= self.next_number]:
            if not all(map(self._take_in, map(self._sweep.submission, numbers))):
                break
        if not self._is_checked:
            if not (self.submissions and all(map(self.owners.__contains__, self.rows))):
                absent = set(range(self.next_number)) - self.submissions.keys()
                raise self._loss_of(max(absent, default=self.next_number))
            self._is_checked = True

    def _take_in(self, folder: SubmissionFolder) -> bool:
        """Returns ``False`` if its transaction is under way."""
        # Submission 0 counts at once, or a new sweep would look empty. Its refusal removes the sweep.
        phase = Phase.COMMITTED if folder.number == 0 else phase_of(folder)
        if phase is Phase.STARTING:  # Its jobs must not go unseen if its client has died.
            phase = phase_after_recovery(folder)
        # Only the first release left gaps between the numbers, and never at the start.
        if folder.number > self.next_number and (phase or not self.submissions):
            raise self._loss_of(self.next_number)
        if phase in UNDER_WAY:
            return False
        if phase is Phase.JOINED:
            phase = self._latest_phase
        if phase is Phase.COMMITTED or (phase is None and _is_written(folder)):
            self._add(Submission.read(folder))
        elif phase is Phase.REFUSED:
            # Its tasks may have left checkpoints, which no other task must find under its id.
            self.next_task = max(self.next_task, facts_of(folder).get("next_task", 0))
        self.next_number, self._latest_phase = folder.number + 1, phase
        return True

    def _add(self, submission: Submission) -> None:
        tasks = dict.fromkeys(chain.from_iterable(submission.tasks_by_element.values()), submission.number)
        self._is_checked = False
        self.submissions[submission.number] = submission
        self.owners = self.owners | tasks if self.owners else tasks  # Snapshots share the earlier one.
        self.rows = self.rows if submission.rows is None else submission.rows
        self.next_task = max(self.next_task, max(tasks, default=-1) + 1)

    def _loss_of(self, number: int) -> PickleSubmitError:
        return damaged(self._sweep.submission(number).description, "is missing")


def was_submitted(folder: SubmissionFolder) -> bool:
    """Whether it was committed, or has notes or attempts. A JSON file that it lacks has then been lost."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return phase_of(folder) is Phase.COMMITTED or any(map(os.listdir, (folder.notes, folder.attempts)))
    return False


def _is_written(folder: SubmissionFolder) -> bool:
    return was_submitted(folder) or folder.description.name in os.listdir(folder.path)
