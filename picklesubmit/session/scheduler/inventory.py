"""A cluster's partitions and nodes, parsed from what Slurm prints. ``None`` is no limit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ...options import units
from ...picklerunner.format.rank_info import expand_hostlist
from . import fields
from .accounts import Accounting, Amounts
from .replies import ArrayLimits

SINFO_FORMAT = "%R|%N|%c|%m|%f|%G|%T"

_SINFO_ROW = re.compile(
    r"^([^|\s]+)\|([^|\s]+)\|(\d+)\+?\|(\d+)\+?\|([^|\n]*)\|(\(null\)|[\w./+-]*(?:[:,(][^|\n]*)?)\|([^|\s]+)\s*$",
    re.MULTILINE,
)
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|unknown|future|\*")
_GRES_COUNT = re.compile(r"(\d+)(?:([KMGTP])(B|IB)?)?")


@dataclass(frozen=True)
class Nodes:
    """Some nodes that are alike."""

    names: tuple[str, ...]
    cpus: int
    memory: int
    features: tuple[str, ...]
    # Counts by name and type. The type is empty where there is none.
    gres: dict[tuple[str, str], int]
    in_service: bool
    # The names of GRES that describe a node, and that jobs do not use up.
    unconsumed: frozenset[str] = frozenset()

    @property
    def gpus(self) -> dict[str, int]:
        return {kind: count for (name, kind), count in self.gres.items() if name == "gpu"}


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: list[Nodes]
    is_default: bool
    state: str
    default_time: int | None
    max_time: int | None
    min_nodes: int
    max_nodes: int | None
    max_cpus_per_node: int | None
    max_memory_per_node: int | None
    # The memory that a job gets if it asks for none.
    memory_per_node: int | None
    memory_per_cpu: int | None
    tier: int
    needs_reservation: bool
    qos: str | None
    # Each is None where all are allowed.
    allowed_accounts: list[str] | None
    allowed_qos: list[str] | None
    denied_accounts: list[str]
    denied_qos: list[str]
    # The resources of all its nodes together.
    totals: Amounts
    # Both are Slurm's host lists. The second is None if any host may submit.
    node_names: str
    submit_hosts: str | None

    @property
    def tracks_memory(self) -> bool:
        return any(nodes.memory > 1 for nodes in self.nodes)

    def admits(self, account: str | None, qos: str | None, above: Iterable[str] = ()) -> bool:
        """``above`` has the accounts whose entries also cover this one."""
        return (
            account is None or _passes([account, *above], self.allowed_accounts, self.denied_accounts)
        ) and (qos is None or _passes([qos], self.allowed_qos, self.denied_qos))


@dataclass(frozen=True)
class Inventory:
    name: str
    partitions: dict[str, Partition]
    array_limits: ArrayLimits | None
    # It is empty on a cluster that has none, and None where it did not answer.
    accounting: Accounting | None
    enforces_limits: bool
    # A site's plug-in may change the partition or QOS of a job that names none.
    rewrites_jobs: bool
    # A partition that allows or denies an account does the same to those below it.
    covers_sub_accounts: bool
    # The GRES that a job may ask for.
    gres_types: tuple[str, ...]

    def partitions_for(self, names: str | None) -> list[Partition]:
        """The partitions in a comma-separated list, or the default partition if there is no list."""
        named = names.split(",") if names else None
        return [
            partition
            for partition in self.partitions.values()
            if (partition.name in named if named else partition.is_default)
        ]


def parse_config(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= (.*?)\s*$", text, re.MULTILINE))


def release(config: dict[str, str]) -> tuple[int, ...]:
    """The controller's Slurm release, such as ``(24, 11)``."""
    return tuple(map(int, re.findall(r"\d+", config.get("SLURM_VERSION", ""))[:2]))


def covers_sub_accounts(config: dict[str, str]) -> bool:
    return release(config) >= (23, 2)


def parse_nodes(text: str) -> dict[str, list[Nodes]]:
    """The nodes of each partition."""
    found: dict[str, list[Nodes]] = {}
    for partition, names, cpus, memory, features, gres, state in _SINFO_ROW.findall(text):
        nodes = Nodes(
            names=tuple(expand_hostlist(names)),
            cpus=int(cpus),
            memory=int(memory),
            features=tuple(fields.names(features)),
            gres=parse_gres(gres),
            in_service=not _OUT_OF_SERVICE.search(state.lower()),
            unconsumed=frozenset(re.findall(r"([^,:]+)(?::[^,:]+)?:no_consume", gres)),
        )
        found.setdefault(partition, []).append(nodes)
    return found


def parse_gres(text: str) -> dict[tuple[str, str], int]:
    """``gpu:a100:4(S:0,1),nvme:2T``. As in Slurm, G and GiB are powers of 1024, and GB of 1000."""
    counts: dict[tuple[str, str], int] = {}
    for entry in fields.names(re.sub(r"\([^)]*\)", "", text)):
        name, *rest = (part for part in entry.split(":") if part != "no_consume")
        amount = _GRES_COUNT.fullmatch(rest[-1].upper()) if rest else None
        key = name, ":".join(rest[:-1] if amount else rest)
        counts[key] = counts.get(key, 0) + (_gres_count(*amount.groups()) if amount else 1)
    return counts


def parse_partitions(
    text: str, nodes: dict[str, list[Nodes]], config: dict[str, str]
) -> dict[str, Partition]:
    def accounts(text: str) -> str:
        """Older releases compare letter by letter with an account's name, which has no capitals."""
        exact = (name for name in text.split(",") if name in ("ALL", name.lower()))
        return text if covers_sub_accounts(config) else ",".join(exact)

    partitions = {}
    for line in re.findall(r"^PartitionName=.*", text, re.MULTILINE):
        pairs = fields.pairs(line)
        name = pairs["PartitionName"]
        per_cpu = (
            fields.count(source.get(key))
            for source in (pairs, config)
            for key in ("DefMemPerCPU", "MaxMemPerCPU")
        )
        partitions[name] = Partition(
            name=name,
            nodes=nodes.get(name, []),
            is_default=pairs.get("Default") == "YES",
            state=pairs.get("State", "UP"),
            default_time=units.parse_duration(pairs.get("DefaultTime", "")),
            max_time=units.parse_duration(pairs.get("MaxTime", "")),
            min_nodes=fields.count(pairs.get("MinNodes")) or 0,
            max_nodes=fields.count(pairs.get("MaxNodes")),
            max_cpus_per_node=fields.count(pairs.get("MaxCPUsPerNode")),
            max_memory_per_node=fields.count(pairs.get("MaxMemPerNode")) or None,
            memory_per_node=fields.count(pairs.get("DefMemPerNode"))
            or fields.count(config.get("DefMemPerNode")),
            memory_per_cpu=next(filter(None, per_cpu), None),
            tier=fields.count(pairs.get("PriorityTier")) or 0,
            needs_reservation=pairs.get("ReqResv") == "YES",
            qos=next((name.lower() for name in fields.names(pairs.get("QoS", ""))), None),
            allowed_accounts=_allowed(accounts(pairs.get("AllowAccounts", "ALL"))),
            allowed_qos=_allowed(pairs.get("AllowQos", "ALL")),
            denied_accounts=fields.names(accounts(pairs.get("DenyAccounts", ""))),
            denied_qos=fields.names(pairs.get("DenyQos", "")),
            totals=fields.amounts(pairs.get("TRES", "")),
            node_names=pairs.get("Nodes", ""),
            submit_hosts=None if pairs.get("AllocNodes", "ALL") == "ALL" else pairs["AllocNodes"],
        )
    return partitions


def _gres_count(digits: str, prefix: str | None, ending: str | None) -> int:
    power = "KMGTP".index(prefix) + 1 if prefix else 0
    return int(int(digits) * (1000 if ending == "B" else 1024) ** power)


def _passes(names: list[str], allowed: list[str] | None, denied: list[str]) -> bool:
    listed = {name.lower() for name in (denied if allowed is None else allowed)}
    is_listed = any(name.lower() in listed for name in names)
    return not is_listed if allowed is None else is_listed


def _allowed(text: str) -> list[str] | None:
    return None if text == "ALL" else fields.names(text)
