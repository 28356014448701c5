"""Spreading the reading of many files over time, since each open is a call to the site's metadata server."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class ReadSchedule(Generic[T]):
    """Says which files to read at a poll: all if there are few, or else some in turn, at a fixed rate."""

    def __init__(self, few: int, opens_a_second: float) -> None:
        self._few, self._rate = few, opens_a_second
        # The member that has waited longest comes first.
        self._members: dict[T, None] = {}
        self._allowed, self._counted_at = 0.0, time.monotonic()

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._members))

    def add(self, member: T) -> None:
        self._members[member] = None

    def discard(self, member: T) -> None:
        self._members.pop(member, None)

    def due(self, opens_for: Callable[[T], int] = lambda _: 1) -> list[T]:
        """The members to read now. ``opens_for`` says how many files a member needs opened."""
        if len(self._members) <= self._few:
            return list(self._members)
        now = time.monotonic()
        self._allowed = min(self._rate, self._allowed + (now - self._counted_at) * self._rate)
        self._counted_at, due = now, []
        for member in self._members:
            if self._allowed <= 0:
                break
            self._allowed -= opens_for(member)
            due.append(member)
        for member in due:
            self.discard(member)
            self.add(member)
        return due
