"""What stands in for the SSH back end where someone else could have written the folder.

The folder names the host and ssh's options, and those can run any command. So the host is never reached.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NoReturn

from ....errors import PickleSubmitError, warn
from ....picklerunner.format.records import Chunks
from ..base import Answer, Backend, StagedSubmission


class UntrustedBackend(Backend):
    def __init__(self, refusal: PickleSubmitError) -> None:
        self._refusal = refusal
        self._has_warned = False

    def answer(self) -> Answer | None:
        return None

    def ask(self, elements: Collection[int], since: float, patience: float) -> None:
        if elements and not self._has_warned:
            self._has_warned = True
            warn(f"A sweep is shown as it was last fetched, without asking its host. {self._refusal}")

    def start(self, parts: Sequence[StagedSubmission]) -> None:
        self._refuse()

    def take_back(self) -> None:
        self._refuse()

    def cancel(self, elements: Collection[int]) -> None:
        self._refuse()

    def send_note(self, note: Chunks) -> None:
        self._refuse()

    def fetch_workdir(self, task: int, only: str | None) -> None:
        self._refuse()

    def delete(self) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise PickleSubmitError(str(self._refusal))
