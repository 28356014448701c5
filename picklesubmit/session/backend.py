"""What a back end owes the client."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from ..options.request import Request
from .state import Listing


class Answer(NamedTuple):
    # On the monotonic clock. The answer knows of everything that happened before this.
    asked_at: float
    # None where this answer has nothing to say of an element.
    listing: Callable[[int], Listing | None]


class Backend(Protocol):
    """Made for one submission, from that ``Submission`` and its ``Notes``."""

    def start(self, request: Request) -> None:
        """Have every element run, or raise ``SubmitError``."""

    def answer(self) -> Answer | None:
        """The latest word on the elements. It never blocks, and is the same object until there is news."""

    def ask(self, elements: Collection[int], since: float, patience: float) -> None:
        """Have a new answer fetched if one is due, and wait up to ``patience`` seconds for it.

        One is due at once if the last was asked before ``since``, and from then on less and less often.
        """

    def cancel(self, elements: Collection[int]) -> None:
        """End the elements, or raise ``PickleSubmitError``."""
