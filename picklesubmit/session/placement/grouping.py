"""Fitting the roles of a group to the habits of Slurm's heterogeneous jobs.

Each component gets nodes of its own, chosen in order and never reconsidered. And sbatch hands some options on
from one component to the next.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

from ...errors import TooFewNodes, warn
from ...options import layers, units
from ...options.layers import Layer
from ..scheduler.inventory import Inventory, Partition
from . import fitting, limits, memory_rules
from .fitting import Misfit, Need


def in_one_partition(options: Layer, inventory: Inventory) -> Layer:
    """Keeps the first partition that suits, since components that each list several can wait for ever."""
    choices = [options | {"partition": name} for name in options.get("partition", "").split(",") if name]
    return next((choice for choice in choices if _suited(choice, inventory)[0]), options)


def in_order_of_choice(roles: Mapping[str, Layer], inventory: Inventory) -> list[str]:
    """The most particular role first, where an earlier one might take the only nodes that suit it.

    Raises:
        TooFewNodes: There are too few nodes for each role to have its own.
    """
    found = {name: _suited(options, inventory) for name, options in roles.items()}
    suited = {name: nodes for name, (nodes, _) in found.items()}
    known = {name: nodes for name, nodes in suited.items() if nodes}
    for pool in [*known.values(), set().union(*known.values())]:
        rivals = [name for name, nodes in known.items() if nodes <= pool]
        wanted = sum(found[name][1] for name in rivals)
        if wanted > len(pool) and all(roles[name].get("check", True) for name in rivals):
            refusal = TooFewNodes(
                f"This group can never start: Slurm gives each role nodes of its own, and "
                f"{', '.join(rivals)} need {wanted} out of {', '.join(sorted(pool))}. "
                "Give some role another partition, or merge roles. check=False skips this check."
            )
            refusal.rivals = rivals
            raise refusal
    names = list(roles)
    is_at_risk = any(
        suited[earlier] & suited[later] and len(suited[earlier]) > len(suited[later])
        for place, earlier in enumerate(names)
        for later in names[place + 1 :]
    )
    return sorted(names, key=lambda name: len(suited[name])) if is_at_risk else names


def without_inheritance(options: Layer, earlier: Sequence[Layer], inventory: Inventory) -> Layer:
    """Spells out what the role would get by itself, wherever an earlier role's choice would reach it."""
    inherited = {name for layer in earlier for name in layer} - options.keys()
    partition = next(iter(inventory.partitions_for(options.get("partition"))), None)
    usual: Layer = {"exclude": "", "signal": layers.DEFAULTS["signal"]}
    if partition:
        route = limits.routes(inventory, partition, options)[0]
        usual |= {"account": route.account, "qos": route.qos, "mem": _memory_per_node(options, partition)}
    return layers.merge(options, {name: value for name, value in usual.items() if name in inherited})


def _memory_per_node(options: Layer, partition: Partition) -> int:
    """Returns MiB. Zero means all of the node's memory."""
    need = Need(options)
    cpus = need.cpus_per_rank * -(-need.shape.ranks // need.nodes)
    if memory_rules.is_asked(options):
        return max(need.memory, int(options.get("mem_per_cpu", 0)) * cpus)
    return partition.memory_per_node or (partition.memory_per_cpu or 0) * cpus


def warn_of_early_end(roles: Mapping[str, Layer], inventory: Inventory) -> None:
    """The batch script, and with it every role, ends at the first component's limit."""
    seconds = {
        name: min(
            (
                partition.default_time or partition.max_time or math.inf
                for partition in inventory.partitions_for(options.get("partition"))
            ),
            default=0,
        )
        for name, options in roles.items()
        if "time" not in options
    }
    first = next(iter(seconds), "")
    if first and 0 < seconds[first] < max(seconds.values()):
        warn(
            f"The whole group ends after {units.human_duration(int(seconds[first]))}, the limit that role "
            f"{first!r} gets from its partition. Give time= to set one limit for all."
        )


def _suited(options: Layer, inventory: Inventory) -> tuple[set[str], int]:
    """Returns the nodes that suit the role, or none if that is unknown, and how many of them it needs."""
    names, counts, need = set[str](), [], Need(options)
    is_open = "partition" not in options and inventory.rewrites_jobs
    for partition in (
        inventory.partitions.values() if is_open else inventory.partitions_for(options.get("partition"))
    ):
        with contextlib.suppress(Misfit):
            groups = fitting.suitable_nodes(partition, need)
            names.update(name for nodes in groups for name in nodes.names)
            counts.append(fitting.fewest_nodes(partition, groups, need))
    return names, min(counts, default=0)
