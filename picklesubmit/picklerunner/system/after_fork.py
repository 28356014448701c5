"""Resetting locks and the like in a forked child, which lacks the threads that would release them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def in_every_child(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=reset)


class Renewed:
    """Holds a re-entrant ``lock``, of which each forked child gets a new one."""

    def __init__(self) -> None:
        self._renew()
        in_every_child(self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()
