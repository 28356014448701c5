"""One cluster's Slurm commands, wherever they run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..hosts.commands import Host, Reply
from ..hosts.connection import host_for

# A user's defaults for these commands can hide jobs and nodes, or make scancel skip jobs.
_FILTERS = r"(SQUEUE|SACCT|SCANCEL|SCONTROL|SINFO)_.*"


class Controller(NamedTuple):
    host: Host
    # The name to pass to --clusters, or None for the host's own cluster.
    cluster: str | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Controller:
        return cls(host_for(options), options.get("clusters"))

    def run(
        self, name: str, *arguments: str, timeout: float | None = None, in_background: bool = False
    ) -> Reply:
        which = [f"--clusters={self.cluster}"] if self.cluster and name != "sacctmgr" else []
        return self.host.run(
            [name, *which, *arguments],
            without=_FILTERS,
            adding={"SLURM_BITSTR_LEN": "0"},  # Otherwise long lists of indices are cut short.
            timeout=timeout,
            in_background=in_background,
        )
