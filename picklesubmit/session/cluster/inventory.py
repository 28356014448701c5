"""A cluster's partitions, nodes and limits, parsed from what Slurm prints. ``None`` is no limit."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ...options import units
from ...picklerunner.whereabouts import expand_hostlist
from ..slurm.replies import ArrayLimits

SINFO_FORMAT = "%R|%N|%c|%m|%f|%G|%T"
QOS_FORMAT = "name,maxwall,flags,maxtres,maxtrespu,maxsubmitpu"
ASSOCIATION_FORMAT = "account,partition,qos,defaultqos,maxwall,maxsubmit"

_SINFO_ROW = re.compile(r"^([^|\s]+)\|([^|\s]+)\|(\d+)\+?\|(\d+)\+?\|([^|\n]*)\|([^|\n]*)\|(\S+)\s*$", re.M)
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|inval|unknown|future|\*")
_MULTIPLES = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40, "P": 1 << 50}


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

    @property
    def gpus(self) -> dict[str, int]:
        return {kind: count for (name, kind), count in self.gres.items() if name == "gpu"}


@dataclass(frozen=True)
class Partition:
    name: str
    nodes: list[Nodes]
    is_default: bool
    state: str
    max_time: int | None
    min_nodes: int
    max_nodes: int | None
    max_cpus_per_node: int | None
    max_memory_per_node: int | None
    # What a job gets that asks for none.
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

    @property
    def tracks_memory(self) -> bool:
        return any(nodes.memory > 1 for nodes in self.nodes)

    def admits(self, account: str | None, qos: str | None) -> bool:
        rules = (
            (account, self.allowed_accounts, self.denied_accounts),
            (qos, self.allowed_qos, self.denied_qos),
        )
        return all(
            name is None or (name not in denied if allowed is None else name in allowed)
            for name, allowed, denied in rules
        )


@dataclass(frozen=True)
class Qos:
    name: str
    max_time: int | None = None
    flags: tuple[str, ...] = ()
    # The most that one job can have, by Slurm's names: cpu, node, gres/gpu.
    max_resources: dict[str, int] = field(default_factory=dict)
    max_queued: int | None = None


@dataclass(frozen=True)
class Association:
    """This user's right to one account."""

    account: str
    partition: str | None
    qos: list[str]
    default_qos: str
    max_time: int | None
    max_queued: int | None


@dataclass(frozen=True)
class Accounting:
    default_account: str | None = None
    associations: list[Association] = field(default_factory=list)
    qos: dict[str, Qos] = field(default_factory=dict)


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


def parse_config(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= (.*?)\s*$", text, re.MULTILINE))


def parse_nodes(text: str) -> dict[str, list[Nodes]]:
    """By partition."""
    found: dict[str, list[Nodes]] = {}
    for partition, names, cpus, memory, features, gres, state in _SINFO_ROW.findall(text):
        nodes = Nodes(
            names=tuple(expand_hostlist(names)),
            cpus=int(cpus),
            memory=int(memory),
            features=tuple(_names(features)),
            gres=parse_gres(gres),
            in_service=not _OUT_OF_SERVICE.search(state.lower()),
        )
        found.setdefault(partition, []).append(nodes)
    return found


def parse_gres(text: str) -> dict[tuple[str, str], int]:
    """``gpu:a100:4(S:0,1),nvme:2T``"""
    counts: dict[tuple[str, str], int] = {}
    for entry in _names(re.sub(r"\([^)]*\)", "", text)):
        name, *rest = (part for part in entry.split(":") if part != "no_consume")
        amount = re.fullmatch(r"(\d+)([KMGTP]?)", rest[-1].upper()) if rest else None
        key = name, ":".join(rest[:-1] if amount else rest)
        counts[key] = counts.get(key, 0) + (int(amount[1]) * _MULTIPLES[amount[2]] if amount else 1)
    return counts


def parse_partitions(
    text: str, nodes: dict[str, list[Nodes]], config: dict[str, str]
) -> dict[str, Partition]:
    partitions = {}
    for line in re.findall(r"^PartitionName=.*", text, re.MULTILINE):
        fields = dict(re.findall(r"(?:^| )(\w+)=(\S*)", line))
        name = fields["PartitionName"]
        per_cpu = (
            _count(each.get(key)) for each in (fields, config) for key in ("DefMemPerCPU", "MaxMemPerCPU")
        )
        partitions[name] = Partition(
            name=name,
            nodes=nodes.get(name, []),
            is_default=fields.get("Default") == "YES",
            state=fields.get("State", "UP"),
            max_time=units.parse_duration(fields.get("MaxTime", "")),
            min_nodes=_count(fields.get("MinNodes")) or 0,
            max_nodes=_count(fields.get("MaxNodes")),
            max_cpus_per_node=_count(fields.get("MaxCPUsPerNode")),
            max_memory_per_node=_count(fields.get("MaxMemPerNode")) or None,
            memory_per_node=_count(fields.get("DefMemPerNode")) or _count(config.get("DefMemPerNode")),
            memory_per_cpu=next(filter(None, per_cpu), None),
            tier=_count(fields.get("PriorityTier")) or 0,
            needs_reservation=fields.get("ReqResv") == "YES",
            qos=next(iter(_names(fields.get("QoS", ""))), None),
            allowed_accounts=_allowed(fields.get("AllowAccounts", "ALL")),
            allowed_qos=_allowed(fields.get("AllowQos", "ALL")),
            denied_accounts=_names(fields.get("DenyAccounts", "")),
            denied_qos=_names(fields.get("DenyQos", "")),
        )
    return partitions


def parse_accounting(default_account: str, associations: str, qos: str) -> Accounting:
    return Accounting(
        default_account=next((row[1] for row in _rows(default_account, 2)), None),
        associations=[
            Association(
                account,
                partition or None,
                _names(allowed),
                default or (allowed if len(_names(allowed)) == 1 else "normal"),
                units.parse_duration(wall),
                _count(queued),
            )
            for account, partition, allowed, default, wall, queued in _rows(associations, 6)
        ],
        qos={
            name: Qos(
                name, units.parse_duration(wall), tuple(_names(flags)), _least(job, user), _count(queued)
            )
            for name, wall, flags, job, user, queued in _rows(qos, 6)
        },
    )


def _rows(text: str, width: int) -> list[list[str]]:
    return [row for row in (line.strip().split("|") for line in text.splitlines()) if len(row) == width]


def _least(*limits: str) -> dict[str, int]:
    pairs = re.findall(r"([\w/:.-]+)=(\d+)(?:,|$)", ",".join(limits))
    return {name: int(count) for name, count in sorted(pairs, key=lambda pair: -int(pair[1]))}


def _names(text: str) -> list[str]:
    return [name for name in text.strip().split(",") if name not in ("", "(null)", "N/A")]


def _allowed(text: str) -> list[str] | None:
    return None if text == "ALL" else _names(text)


def _count(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
