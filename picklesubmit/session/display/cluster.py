"""What a cluster offers, as tables for people and as data for JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...errors import OptionError
from ...options import units
from ...options.layers import Layer
from ..placement import fitting, gpu_memory
from ..scheduler import accounts
from ..scheduler.accounts import Accounting, Association, Qos
from ..scheduler.controller import Controller
from ..scheduler.discovery import discover
from ..scheduler.inventory import Inventory, Nodes, Partition

# The first row has the headings.
Table = list[list[str]]


class Description(NamedTuple):
    data: dict[str, Any]
    tables: list[Table]
    # Why the tables of accounts and QOS are missing, if they are.
    remark: str | None = None


def describe(options: Layer) -> Description:
    controller = Controller.of(options)
    if not controller.host.facts().has_slurm:
        raise OptionError("sbatch is not on PATH. Run this on a login node, or name one with --host.")
    inventory = discover(controller)
    data, accounting = _as_data(inventory, options), inventory.accounting
    partitions = [["partition", "time", "nodes", "CPUs", "memory", "GPUs", "features"]]
    partitions += (row for partition in inventory.partitions.values() for row in _rows(partition, options))
    if accounting and accounting.qos:
        return Description(data, [partitions, _account_table(accounting), _qos_table(accounting)])
    why = "did not answer" if accounting is None else "is not set up"
    return Description(data, [partitions], f"Accounting {why}, so there are no accounts or QOS to show.")


def _rows(partition: Partition, options: Layer) -> Iterator[list[str]]:
    state = "" if partition.state == "UP" else f" ({partition.state.lower()})"
    first = [_marked(partition.name, partition.is_default) + state, _time(partition.max_time)]
    kinds: dict[tuple[str, ...], list[Nodes]] = {}
    for nodes in partition.nodes:
        memory = units.slurm_size(nodes.memory) if partition.tracks_memory else "not tracked"
        gpus = ", ".join(fitting.describe_gpus(nodes, options))
        kinds.setdefault((str(nodes.cpus), memory, gpus, ",".join(nodes.features)), []).append(nodes)
    for kind, groups in kinds.items():
        down = sum(len(nodes.names) for nodes in groups if not nodes.in_service)
        count = sum(len(nodes.names) for nodes in groups)
        yield [*first, f"{count} ({down} down)" if down else str(count), *kind]
        first = ["", ""]


def _account_table(accounting: Accounting) -> Table:
    rows = (
        [
            _marked(association.account, association.account == accounting.default_account),
            association.partition or "any",
            ", ".join(_marked(name, name == association.default_qos) for name in association.qos),
        ]
        for association in accounting.associations
    )
    return [["account", "partition", "QOS"], *rows]


def _qos_table(accounting: Accounting) -> Table:
    usable = {name for association in accounting.associations for name in association.qos}
    rows = (
        [
            name,
            _time(qos.max_time),
            "no limit" if qos.max_queued is None else str(qos.max_queued),
            ",".join(f"{resource}={most}" for resource, most in accounts.max_per_job(qos).items()),
            ",".join(qos.flags),
        ]
        for name, qos in accounting.qos.items()
        if name in usable or not usable
    )
    return [["QOS", "time", "queued jobs", "per job", "flags"], *rows]


def _marked(name: str, is_default: bool) -> str:
    return f"{name} (default)" if is_default else name


def _time(seconds: int | None) -> str:
    return units.human_duration(seconds) if seconds else "no limit"


def _as_data(inventory: Inventory, options: Layer) -> dict[str, Any]:
    def nodes_as_json(nodes: Nodes) -> dict[str, Any]:
        gpus = [
            {"type": kind or None, "count": count, "memory": gpu_memory.of(nodes, kind, options)}
            for kind, count in nodes.gpus.items()
        ]
        shown = {name: value for name, value in vars(nodes).items() if name not in ("gres", "unconsumed")}
        return shown | {"gpus": gpus}

    return {
        "name": inventory.name,
        "max_array_elements": min(inventory.array_limits) if inventory.array_limits else None,
        "partitions": [
            vars(partition) | {"nodes": list(map(nodes_as_json, partition.nodes))}
            for partition in inventory.partitions.values()
        ],
        "accounting": inventory.accounting and _accounting_as_data(inventory.accounting),
    }


def _accounting_as_data(accounting: Accounting) -> dict[str, Any]:
    def with_limits(holder: Qos | Association) -> dict[str, Any]:
        return vars(holder) | {"max_per_job": accounts.max_per_job(holder)}

    return dataclasses.asdict(accounting) | {
        "associations": list(map(with_limits, accounting.associations)),
        "qos": {name: with_limits(qos) for name, qos in accounting.qos.items()},
    }
