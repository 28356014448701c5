"""What a forked child must not inherit: locks that other threads held, and their unfinished work."""

from __future__ import annotations

import os
from collections.abc import Callable


def in_every_child(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=reset)
