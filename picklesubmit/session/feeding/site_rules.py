"""What can be known at submission of whether a keeper will work at this site."""

from __future__ import annotations

import contextlib

from ..._script import KEEPER_PYTHONS
from ...errors import Undiscoverable
from ..placement import limits, placer
from ..scheduler.controller import Controller
from ..scheduler.discovery import discover
from ..scheduler.inventory import Inventory, Partition
from ..store.descriptions import Submission
from .keeper_job import is_placed_apart

_ANY_PYTHON_WILL_DO = (
    'for python; do "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" && exit; done; exit 3'
)


def bars_small_jobs(submission: Submission) -> bool:
    """Slurm accepts a job below a QOS's or a partition's minimum, and then never starts it."""
    if is_placed_apart(submission):
        return False
    with contextlib.suppress(Undiscoverable):
        inventory, seen, partitions = _placement(submission)
        return bool(partitions) and all(limits.has_minimum(inventory, part, seen) for part in partitions)
    return False


def obstacle_on_nodes(submission: Submission) -> str | None:
    """Why no keeper could queue jobs, if Slurm or the login node shows that already."""
    options, controller = submission.options, Controller.of(submission.options)
    # The tasks' own Python is in their container, and the submitter's is on another machine.
    if "host" in options and "container" in options and not options.get("setup_commands"):
        reply = controller.host.run(["sh", "-c", _ANY_PYTHON_WILL_DO, "sh", *KEEPER_PYTHONS])
        if reply.status == 3:
            return f"{options['host']} has no Python 3.10 or later outside the container"
    with contextlib.suppress(Undiscoverable):
        partitions = _placement(submission)[2]
        if (
            partitions
            and not is_placed_apart(submission)
            and all(_bars_own_nodes(controller, part) for part in partitions)
        ):
            return f"Partition {partitions[0].name!r} takes no jobs from its nodes (AllocNodes)"
    return None


def _placement(submission: Submission) -> tuple[Inventory, dict[str, object], list[Partition]]:
    inventory = discover(controller := Controller.of(submission.options))
    seen = placer.as_slurm_sees(submission.options, controller.host.facts().defaults)
    return inventory, seen, inventory.partitions_for(seen.get("partition"))


def _bars_own_nodes(controller: Controller, partition: Partition) -> bool:
    if partition.submit_hosts is None:
        return False
    allowed, own = (
        controller.run("scontrol", "show", "hostnames", hosts)
        for hosts in (partition.submit_hosts, partition.node_names)
    )
    return allowed.ok and own.ok and set(allowed.stdout.split()).isdisjoint(own.stdout.split())
