"""What a site allows and how it is laid out. Asked only when a submission calls for it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import warn
from ..cluster.discovery import Undiscoverable, discover
from . import replies
from .controller import Controller

_NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def array_limits(controller: Controller) -> replies.ArrayLimits | None:
    return replies.parse_array_limits(controller.run("scontrol", "show", "config").stdout)


def submit_limit(options: Mapping[str, Any], controller: Controller) -> int | None:
    """How many jobs this user may have queued, where accounting tells."""
    try:
        accounting = discover(controller, not_before=time.monotonic()).accounting
    except Undiscoverable:
        return None
    if accounting is None:
        return None
    account = options.get("account", accounting.default_account)
    associations = [each for each in accounting.associations if account in (None, each.account)]
    names = {options["qos"]} if "qos" in options else {each.default_qos for each in associations}
    limits = [qos.max_queued for name, qos in accounting.qos.items() if name in names]
    limits += [each.max_queued for each in associations]
    return min((limit for limit in limits if limit is not None), default=None)


def warn_if_folder_is_local(folder: Path, controller: Controller, option: str) -> None:
    local = (*_NODE_LOCAL_FOLDERS, os.environ.get("SLURM_TMPDIR", "/tmp"))
    if not any(folder.resolve().is_relative_to(Path(place).resolve()) for place in local):
        return
    hosts = controller.run("sinfo", "--noheader", "--format=%n").stdout.split()
    here = controller.host.facts().name.partition(".")[0]
    if not {host.partition(".")[0] for host in hosts} <= {"localhost", here}:
        warn(
            f"{folder} is probably on {here}'s own disk, where other nodes cannot see it. "
            f"Pass {option}= on a shared file system."
        )
