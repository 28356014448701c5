"""What a site allows and how it is laid out. Asked only when a submission calls for it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ...errors import Undiscoverable, warn
from . import replies
from .controller import Controller
from .discovery import ask_config

_NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def array_limits(controller: Controller) -> replies.ArrayLimits | None:
    try:
        return replies.parse_array_limits(ask_config(controller))
    except Undiscoverable:
        return None


def warn_if_folder_is_local(folder: Path, controller: Controller, option: str) -> None:
    local = (*_NODE_LOCAL_FOLDERS, os.environ.get("SLURM_TMPDIR", "/tmp"))
    if not any(folder.resolve().is_relative_to(Path(place).resolve()) for place in local):
        return
    # The label tells the rows from whatever a site's wrapper adds.
    hosts = re.findall(r"\bhost=([\w.-]+)", controller.run("sinfo", "--noheader", "--format=host=%n").stdout)
    here = controller.host.facts().name.partition(".")[0]
    if not {host.partition(".")[0] for host in hosts} <= {"localhost", here}:
        warn(
            f"{folder} is probably on {here}'s own disk, where other nodes cannot see it. "
            f"Pass {option}= on a shared file system."
        )
