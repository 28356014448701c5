"""What the client tells the supervisor, and how the supervisor shows that it lives."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from ....picklerunner import records
from ....picklerunner.layout import SubmissionFolder

HEARTBEAT_SECONDS = 2.0


class SupervisorConfig(NamedTuple):
    """The fields mean what they do in ``Request`` and ``Capacity``."""

    folder: str
    job: str
    elements: list[int]
    command: list[str]
    ranks: int
    tasks_at_once: int | None
    nodes: int
    elements_at_once: int
    gpus: list[str]
    gpus_per_element: int
    time_limit: int | None
    signal: str | None
    signal_delay: int
    may_requeue: bool
    max_requeues: int
    requeue_exit_code: int | None
    retries: int
    working_directory: str
    after_sweeps: list[str]
    # In a group, the folder of each role's submission.
    group: list[str]


def announce(folder: SubmissionFolder) -> None:
    records.publish_json(folder.supervisor, {"host": os.uname().nodename, **_identity(os.getpid())})


def is_alive(folder: SubmissionFolder, silence_allowed: float) -> bool:
    try:
        with folder.supervisor.open("rb") as file:
            heartbeat, announced = os.fstat(file.fileno()).st_mtime, json.load(file)
    except FileNotFoundError:
        if folder.supervisor.name in os.listdir(folder.path):  # Then the folder was only away for a moment.
            raise
        return False
    except (PermissionError, ValueError):
        return False
    if announced.pop("host") == os.uname().nodename and announced["started"]:
        return bool(announced == _identity(announced["pid"]))
    return time.time() - heartbeat < silence_allowed + HEARTBEAT_SECONDS


def _identity(pid: int) -> dict[str, object]:
    """Ids are reused, so the start time goes with it. That is known only on Linux."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return {"pid": pid, "started": None}
    return {"pid": pid, "started": None if state == "Z" else fields[18]}
