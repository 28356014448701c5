"""A cluster's partitions, nodes and limits, parsed from what Slurm prints. ``None`` is no limit."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ...options import units
from ...picklerunner.whereabouts import expand_hostlist
from ..slurm.replies import ArrayLimits

SINFO_FORMAT = "%R|%N|%c|%m|%f|%G|%T"
QOS_FORMAT = "name,maxwall,flags,maxsubmitpu,mintres,maxtrespernode,maxtres,maxtrespu,grptres"
ASSOCIATION_FORMAT = "account,partition,qos,defaultqos,maxwall,maxsubmit,maxtres,grptres"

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
    default_time: int | None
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
    # By Slurm's names: cpu, node, gres/gpu, and mem in MiB. A limit on all of a user's jobs also limits one.
    max_per_job: dict[str, int] = field(default_factory=dict)
    max_per_node: dict[str, int] = field(default_factory=dict)
    min_per_job: dict[str, int] = field(default_factory=dict)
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
    max_per_job: dict[str, int]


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
            default_time=units.parse_duration(fields.get("DefaultTime", "")),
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
                _least(*most),
            )
            for account, partition, allowed, default, wall, queued, *most in _rows(associations, 8)
        ],
        qos={
            name: Qos(
                name=name,
                max_time=units.parse_duration(wall),
                flags=tuple(_names(flags)),
                max_per_job=_least(*most),
                max_per_node=_least(per_node),
                min_per_job=_least(least),
                max_queued=_count(queued),
            )
            for name, wall, flags, queued, least, per_node, *most in _rows(qos, 9)
        },
    )


def _rows(text: str, width: int) -> list[list[str]]:
    return [row for row in (line.strip().split("|") for line in text.splitlines()) if len(row) == width]


def _least(*limits: str) -> dict[str, int]:
    least: dict[str, int] = {}
    for name, text in re.findall(r"([\w/:.-]+)=([^,]+)", ",".join(limits)):
        if (amount := _count(text) if text.isdecimal() else units.parse_size(text)) is not None:
            least[name] = min(amount, least.get(name, amount))
    return least


def _names(text: str) -> list[str]:
    return [name for name in text.strip().split(",") if name not in ("", "(null)", "N/A")]


def _allowed(text: str) -> list[str] | None:
    return None if text == "ALL" else _names(text)


def _count(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
