"""How long this process waits. ``picklesubmit.settings`` may be changed at any time."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Settings:
    """All in seconds.

    Attributes:
        poll_interval: The longest gap between scheduler queries while something waits.
        grace: How long an outcome may take to show on a shared file system after its job has ended.
        command_timeout: How long a Slurm command may take.
    """

    poll_interval: float = 30.0
    grace: float = 60.0
    command_timeout: float = 60.0


settings = Settings()
