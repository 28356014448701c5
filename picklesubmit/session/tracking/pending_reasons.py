"""Warning of Slurm's reasons for a pending job, where they mean that it may never start."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import warn
from ...picklerunner.format.protocol import UNFIT_REQUEST

_NEVER_STARTS = re.compile(
    f"{UNFIT_REQUEST}|Partition(Inactive|Down)|DependencyNeverSatisfied|launch.failed|JobHeldAdmin"
)
# Under PrivateData a parent account's limits are hidden, so the check cannot refuse a task that exceeds one.
_ACCOUNT_LIMIT = re.compile(r"AssocGrp(CpuLimit|MemLimit|NodeLimit|GRES)$")
# Slurm may yet cut the time, or try the next partition.
_OF_ONE_PARTITION = {"PartitionConfig", "PartitionTimeLimit", "PartitionNodeLimit", "BadConstraints"}


class PendingReasons:
    """Each reason is warned of once for a submission."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        has_choice = "time_min" in options or (
            "," in options.get("partition", "") and options.get("check", True)
        )
        self._not_to_warn_of = set(_OF_ONE_PARTITION) if has_choice else set()

    def warn_of(self, reasons: set[str], job_ids: Iterable[str], *, any_has_started: bool) -> None:
        for reason in reasons - self._not_to_warn_of:
            self._not_to_warn_of.add(reason)
            if _NEVER_STARTS.search(reason):
                warn(
                    f"Slurm accepted job {', '.join(job_ids)} but will not start it as it stands: "
                    f"{reason}. Cancel the sweep, and change the request or the partition."
                )
            elif _ACCOUNT_LIMIT.match(reason) and not any_has_started:
                warn(
                    f"Job {', '.join(job_ids)} waits on a limit of its account, or of one above that: "
                    f"{reason}. It starts as the account's other jobs end; but never, if one task alone "
                    "exceeds the limit."
                )
