"""What stands in for the SSH back end where someone else could have written the folder.

The folder names the host and ssh's options, and those can run any command. So the host is never reached.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NoReturn

from ....errors import PickleSubmitError, warn
from ..base import Answer, Backend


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

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise PickleSubmitError(str(self._refusal))

    start = take_back = cancel = send_note = fetch_workdir = delete = _refuse
