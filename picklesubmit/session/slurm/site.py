"""What a site allows and how it is laid out. Asked only when a submission calls for it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import warn
from ..cluster import limits
from ..cluster.discovery import Undiscoverable, ask_config, discover
from ..cluster.placement import as_slurm_sees
from . import replies
from .controller import Controller

_NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def array_limits(controller: Controller) -> replies.ArrayLimits | None:
    try:
        return replies.parse_array_limits(ask_config(controller))
    except Undiscoverable:
        return None


def submit_limit(options: Mapping[str, Any], controller: Controller) -> int | None:
    """How many jobs this user may have queued, where accounting tells."""
    try:
        inventory = discover(controller, not_before=time.monotonic())
    except Undiscoverable:
        return None
    seen = as_slurm_sees(dict(options), controller.host.facts().defaults)
    found = (
        limits.max_queued(inventory, each, seen) for each in inventory.partitions_for(seen.get("partition"))
    )
    return min((limit for limit in found if limit is not None), default=None)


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
