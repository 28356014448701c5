"""Asking Slurm what the cluster offers. The answer is kept briefly, for a loop of submissions."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from ...errors import SubmitError
from ..settings import settings
from ..slurm import replies
from ..slurm.controller import Controller
from . import inventory
from .inventory import Accounting, Inventory

_SECONDS_KEPT = 60.0
# A check must not hold a submission up for long.
_SECONDS_FOR_COMMAND = 10.0


class Undiscoverable(SubmitError):
    """Slurm did not tell what it has."""


class _Kept(NamedTuple):
    since: float
    inventory: Inventory


_kept: dict[tuple[object, ...], _Kept] = {}


def discover(controller: Controller, not_before: float | None = None) -> Inventory:
    """``not_before`` is a time on the monotonic clock. Raises ``Undiscoverable``."""
    key, now = (os.environ.get("SLURM_CONF"), controller), time.monotonic()
    if key not in _kept or _kept[key].since < (now - _SECONDS_KEPT if not_before is None else not_before):
        _kept[key] = _Kept(now, _fetch(controller))
    return _kept[key].inventory


def _fetch(controller: Controller) -> Inventory:
    def ask(*command: str) -> str:
        reply = controller.run(*command, timeout=min(_SECONDS_FOR_COMMAND, settings.command_timeout))
        if not reply.ok:
            raise Undiscoverable(f"Slurm did not describe the cluster: {reply.words}")
        return reply.stdout

    # Without --all, sinfo leaves out the partitions that are hidden or closed to this user's groups.
    nodes = inventory.parse_nodes(ask("sinfo", "--noheader", "--exact", f"--format={inventory.SINFO_FORMAT}"))
    if not nodes:
        raise Undiscoverable("Slurm did not describe the cluster: sinfo lists no nodes.")
    config_text = ask("scontrol", "show", "config")
    config = inventory.parse_config(config_text)
    partitions = inventory.parse_partitions(ask("scontrol", "--oneliner", "show", "partition"), nodes, config)

    def table(*words: str) -> str:
        return ask("sacctmgr", "--noheader", "--parsable2", "show", *words)

    accounting: Accounting | None = Accounting()
    if "slurmdbd" in config.get("AccountingStorageType", ""):
        user, cluster = controller.host.facts().user, f"cluster={config.get('ClusterName')}"
        try:
            accounting = inventory.parse_accounting(
                table("user", f"name={user}", cluster, "format=user,defaultaccount"),
                table("assoc", f"user={user}", cluster, f"format={inventory.ASSOCIATION_FORMAT}"),
                table("qos", f"format={inventory.QOS_FORMAT}"),
            )
        except Undiscoverable:
            accounting = None
    return Inventory(
        name=config.get("ClusterName", ""),
        partitions=partitions,
        array_limits=replies.parse_array_limits(config_text),
        accounting=accounting,
        enforces_limits="limits" in config.get("AccountingStorageEnforce", ""),
        rewrites_jobs=config.get("JobSubmitPlugins", "(null)") != "(null)",
    )
