"""``picklesubmit cluster``: what Slurm has to offer."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

from rich.table import Table

import picklesubmit as ps

from ..options import layers, profiles, units
from ..options.layers import Layer
from ..session.placement import fitting, gpu_memory
from ..session.scheduler import accounts
from ..session.scheduler.accounts import Accounting, Association, Qos
from ..session.scheduler.controller import Controller
from ..session.scheduler.discovery import discover
from ..session.scheduler.inventory import Inventory, Nodes, Partition
from .common import AsJson, Host, Others, Profile, console, keywords, plain


def cluster(
    profile: Profile = None, host: Host = None, others: Others = None, as_json: AsJson = False
) -> None:
    """Show the partitions, nodes, GPUs, limits, accounts and QOS."""
    options = profiles.merge_with_files(
        layers.normalise(keywords(others, profile=profile, host=host))
    ).options
    controller = Controller.of(options)
    if not controller.host.facts().has_slurm:
        raise ps.OptionError("sbatch is not on PATH. Run this on a login node, or name one with --host.")
    inventory = discover(controller)
    if as_json:
        print(json.dumps(_describe(inventory, options), indent=2))
        return
    limits = inventory.array_limits
    arrays = f": arrays of at most {min(limits):,} elements" if limits else ""
    console().print(plain(f"Cluster {inventory.name}", "bold"), arrays, "\n", sep="")
    headings = ("partition", "time", "nodes", "CPUs", "memory", "GPUs", "features")
    _print_table(headings, (row for each in inventory.partitions.values() for row in _rows(each, options)))
    _print_accounting(inventory.accounting)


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


def _print_accounting(accounting: Accounting | None) -> None:
    if not (accounting and accounting.qos):
        why = "did not answer" if accounting is None else "is not set up"
        console().print(f"\nAccounting {why}, so there are no accounts or QOS to show.")
        return
    console().print()
    _print_table(
        ("account", "partition", "QOS"),
        (
            [
                _marked(each.account, each.account == accounting.default_account),
                each.partition or "any",
                ", ".join(_marked(name, name == each.default_qos) for name in each.qos),
            ]
            for each in accounting.associations
        ),
    )
    console().print()
    usable = {name for each in accounting.associations for name in each.qos}
    _print_table(
        ("QOS", "time", "queued jobs", "per job", "flags"),
        (
            [
                name,
                _time(qos.max_time),
                "no limit" if qos.max_queued is None else str(qos.max_queued),
                ",".join(f"{resource}={most}" for resource, most in accounts.max_per_job(qos).items()),
                ",".join(qos.flags),
            ]
            for name, qos in accounting.qos.items()
            if name in usable or not usable
        ),
    )


def _print_table(headings: Iterable[str], rows: Iterable[list[str]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    table.columns[-1].overflow = "fold"
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)


def _marked(name: str, is_default: bool) -> str:
    return f"{name} (default)" if is_default else name


def _time(seconds: int | None) -> str:
    return units.human_duration(seconds) if seconds else "no limit"


def _describe(inventory: Inventory, options: Layer) -> dict[str, Any]:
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
            vars(each) | {"nodes": list(map(nodes_as_json, each.nodes))}
            for each in inventory.partitions.values()
        ],
        "accounting": inventory.accounting and _describe_accounting(inventory.accounting),
    }


def _describe_accounting(accounting: Accounting) -> dict[str, Any]:
    def with_limits(holder: Qos | Association) -> dict[str, Any]:
        return vars(holder) | {"max_per_job": accounts.max_per_job(holder)}

    return dataclasses.asdict(accounting) | {
        "associations": list(map(with_limits, accounting.associations)),
        "qos": {name: with_limits(qos) for name, qos in accounting.qos.items()},
    }
