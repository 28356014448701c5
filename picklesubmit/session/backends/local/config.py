"""What the client tells the supervisor, and how the supervisor shows that it lives."""

from __future__ import annotations

import os
from typing import NamedTuple

from ....picklerunner.format import records
from ....picklerunner.format.layout import SubmissionFolder
from ...store.heartbeats import Heartbeat, this_process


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
    # True if other supervisors of the sweep, for other ``resources``, count towards that number.
    shares_machine: bool
    gpus: list[str]
    gpus_per_element: int
    time_limit: int | None
    max_time: int | None
    signal: str | None
    signal_delay: int
    may_requeue: bool
    max_requeues: int
    requeue_exit_code: int | None
    retries: int
    max_failures: int | None
    counted_together: list[int]
    working_directory: str
    after_sweeps: list[str]
    allow_failed: bool
    waits_for_inputs: bool
    # In a group, the folder of each role's submission.
    group: list[str]
    dry_run: bool


def announce(folder: SubmissionFolder) -> None:
    records.publish_json(folder.supervisor, this_process())


def is_alive(folder: SubmissionFolder, silence_allowed: float) -> bool:
    try:
        heartbeat = Heartbeat.read(folder.supervisor)
    except FileNotFoundError:
        if folder.supervisor.name in os.listdir(folder.path):  # Then the folder was only away for a moment.
            raise
        return False
    except PermissionError:
        return False
    is_running = heartbeat.is_running()
    return not heartbeat.is_silent_for(silence_allowed) if is_running is None else is_running
