"""What a back end owes the client."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ...options.request import Request
from ...picklerunner.format.records import Chunks
from ..state import ElementStatus
from ..store.descriptions import Submission


class StagedSubmission(NamedTuple):
    """A written submission. The roles of a group are the parts of one job; any other job has one."""

    submission: Submission
    request: Request


class Answer(NamedTuple):
    # On the monotonic clock. The answer knows of everything that happened before this.
    asked_at: float
    # It gives None for an element of which this answer says nothing.
    status_of: Callable[[int], ElementStatus | None]


class Backend(Protocol):
    """Made for one submission, from that ``Submission`` and its ``SchedulerLog``."""

    def start(self, parts: Sequence[StagedSubmission]) -> None:
        """Have every element run, or raise ``SubmitError``. The first part is this back end's own."""

    def take_back(self) -> None:
        """End the jobs that ``start`` has queued. Raises ``MaybeQueued`` if one may be left."""

    def answer(self) -> Answer | None:
        """The latest word on the elements. It never blocks, and is the same object until there is news."""

    def ask(self, elements: Collection[int], since: float, patience: float) -> None:
        """Have a new answer fetched if one is due, and wait up to ``patience`` seconds for it.

        One is due at once if the last was asked before ``since``, and from then on less and less often.
        """

    def cancel(self, elements: Collection[int]) -> None:
        """End the elements, or raise ``PickleSubmitError``."""

    # The next methods have work to do only where the nodes do not see this machine's folder.

    def send_note(self, note: Chunks) -> None:
        """Put a copy of a note where the runners and the keeper find it."""
        return

    def send_flags(self, flags: Sequence[Path]) -> None:
        """The same for empty files of the submission's folder."""
        return

    def discard(self, parts: Sequence[StagedSubmission]) -> None:
        """Remove the nodes' copy of submissions that were refused."""
        return

    def fetch_logs(self, element: int) -> None:
        return

    def fetch_workdir(self, task: int, only: str | None) -> None:
        """Copy what is new in the task's workdir, or ``only`` the file of that name."""
        return

    def fetch_again(self, outcomes: Path) -> None:
        """Copy a file anew, since a part of it may not have arrived when it was first copied."""
        return

    def delete(self) -> None:
        """Remove the nodes' copy of the sweep."""
        return
