"""The keeper: a small job that waits in the queue until there is something to feed, and then feeds it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ...errors import SubmitError
from ...options import units
from ...options.keywords import MEMORY_OPTIONS
from ...options.sbatch_flags import Flag
from ..backends.slurm.submit import reason_for
from ..scheduler import replies
from ..scheduler.controller import Controller
from ..store.descriptions import Submission

MOST_SECONDS = 300
# A keeper starts after this long unless it is told what to wait for, so it outlives a feeder that is killed.
_SECONDS_AS_BACKSTOP = 120
_SECONDS_WITH_NOTHING_TO_AWAIT = 30
_MOST_CONDITIONS = 100
# It is charged and placed as the tasks are, but takes none of their resources.
_INHERITED = ("account", "partition", "qos", "reservation", "wckey", "clusters")
_INHERITED_VARIABLES = "ACCOUNT|PARTITION|QOS|RESERVATION|WCKEY|CLUSTERS"


class KeeperJob:
    def __init__(self, job_id: str, submission: Submission) -> None:
        self.id = job_id
        self._controller = Controller.of(submission.options)

    @classmethod
    def queue(cls, submission: Submission) -> KeeperJob:
        """Raises ``SubmitError`` if Slurm does not take it."""
        options, folder = submission.options, submission.node_folder
        seconds = min(MOST_SECONDS, options.get("time") or math.inf)
        flags = [
            *(Flag(name, str(options[name])) for name in _INHERITED if name in options),
            *([Flag("mem", "1G")] if any(name in options for name in MEMORY_OPTIONS) else []),
            Flag("job-name", folder.sweep.keeper_name),
            Flag("comment", folder.sweep.keeper_name),
            Flag("time", units.slurm_duration(int(seconds))),
            Flag("begin", f"now+{_SECONDS_AS_BACKSTOP}"),
            Flag("chdir", str(folder.path)),
            Flag("output", str(folder.keeper_log).replace("%", "%%")),
            Flag("open-mode", "append"),
            Flag("requeue", None),
        ]
        reply = Controller.of(options).host.run(
            ["sbatch", "--parsable", *map(str, flags), str(folder.keeper_script)],
            without=f"SBATCH_(?!({_INHERITED_VARIABLES})$).*",
        )
        if not (reply.ok and (parsed := replies.parse_sbatch(reply.stdout))):
            raise SubmitError(reply.words)._because(reason_for(reply))
        return cls(parsed[0], submission)

    def wake_on(self, conditions: Sequence[str], *, not_within: float) -> None:
        """It starts once any of the conditions holds."""
        for dependency in dict.fromkeys(["?".join(conditions), ""]):  # Slurm may have forgotten a job since.
            seconds = int(not_within) if dependency else _SECONDS_WITH_NOTHING_TO_AWAIT
            changes = f"Dependency={dependency}", f"StartTime=now+{seconds}"
            if self._controller.run("scontrol", "update", f"JobId={self.id}", *changes).ok:
                return

    def dismiss(self) -> None:
        self._controller.run("scancel", self.id)


def dismiss_all(submission: Submission) -> None:
    """A keeper would leave by itself, but only once it has had its turn on a node."""
    name = submission.node_folder.sweep.keeper_name
    Controller.of(submission.options).run("scancel", f"--name={name}")


def on_any(kind: str, job_ids: Iterable[str]) -> list[str]:
    """Of many jobs it takes some that are spread over the later half, so that the keeper wakes less often."""
    ids = list(dict.fromkeys(job_ids))
    if len(ids) > _MOST_CONDITIONS:
        ids = ids[len(ids) // 2 :: math.ceil(len(ids) / 2 / _MOST_CONDITIONS)]
    return [f"{kind}:{job_id}" for job_id in ids]
