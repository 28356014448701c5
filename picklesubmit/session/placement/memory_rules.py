"""Asking for memory as a partition wants it: as it is, as CPUs, or not at all."""

from __future__ import annotations

import math

from ...options import layers
from ...options.keywords import MEMORY_OPTIONS
from ...options.layers import Layer
from ..scheduler.inventory import Partition
from .fitting import Need


def is_asked(options: Layer) -> bool:
    return any(name in options for name in MEMORY_OPTIONS)


def apply(partition: Partition, options: Layer) -> Layer:
    if not partition.nodes or not is_asked(options):
        return options
    without, rate = layers.merge(options, dict.fromkeys(MEMORY_OPTIONS)), options.get("mem_as_cpus")
    if not rate or (rate is True and not partition.tracks_memory):
        return options if partition.tracks_memory else without
    if options.get("mem") == 0:
        return without | {"exclusive": True}
    if rate is True:
        rate = partition.memory_per_cpu or max(
            1, min(nodes.memory // nodes.cpus for nodes in partition.nodes)
        )
    need = Need(options)
    per_rank = options.get("mem_per_cpu", 0) * need.cpus_per_rank or need.memory / need.ranks_on_a_node
    return without | {"cpus_per_task": max(need.cpus_per_rank, math.ceil(per_rank / rate))}
