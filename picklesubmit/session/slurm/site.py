"""What a site allows and how it is laid out. Asked only when a submission calls for it."""

from __future__ import annotations

import getpass
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import warn
from . import queue, replies

_NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run")


def array_limits(cluster: str | None) -> replies.ArrayLimits | None:
    return replies.parse_array_limits(queue.run("scontrol", "show", "config", cluster=cluster).stdout)


def submit_limit(options: Mapping[str, Any], cluster: str | None) -> int | None:
    """How many jobs this user may have queued, where accounting tells."""
    filters = [f"user={getpass.getuser()}", *([f"cluster={cluster}"] if cluster else [])]
    filters += [f"account={options['account']}"] if "account" in options else []
    associations = _table("assoc", "maxsubmit,defaultqos", *filters)
    names = {options["qos"]} if "qos" in options else {qos or "normal" for _, qos in associations}
    limits = [limit for limit, name in _table("qos", "maxsubmitpu,name") if name in names]
    limits += [limit for limit, _ in associations]
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def warn_if_folder_is_local(folder: Path, cluster: str | None) -> None:
    local = (*_NODE_LOCAL_FOLDERS, os.environ.get("SLURM_TMPDIR", "/tmp"))
    if not any(folder.resolve().is_relative_to(Path(place).resolve()) for place in local):
        return
    hosts = queue.run("sinfo", "--noheader", "--format=%n", cluster=cluster).stdout.split()
    if not {host.partition(".")[0] for host in hosts} <= {"localhost", os.uname().nodename.partition(".")[0]}:
        warn(
            f"{folder} is probably on this machine's own disk, where other nodes cannot see it. "
            "Pass folder= on a shared file system."
        )


def _table(entity: str, two_fields: str, *filters: str) -> list[list[str]]:
    reply = queue.run(
        "sacctmgr", "--noheader", "--parsable2", "show", entity, *filters, f"format={two_fields}"
    )
    return [line.split("|") for line in reply.stdout.splitlines() if line.count("|") == 1]
