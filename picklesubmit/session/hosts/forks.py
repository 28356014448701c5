"""Starting a command safely while another thread may fork, as ``multiprocessing`` does."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from typing import Any

from ...picklerunner.system import after_fork

_starting = after_fork.Renewed()


def start_process(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """``subprocess.Popen``, during which no other thread can fork.

    A child forked in that time would keep the command's ends of the pipes open, so our reads would never end.
    """
    with _starting.lock:
        return subprocess.Popen(command, **options)


if hasattr(os, "register_at_fork"):
    # The lambdas look the lock up at each fork, because a child has a new one.
    os.register_at_fork(
        before=lambda: _starting.lock.acquire(), after_in_parent=lambda: _starting.lock.release()
    )
