"""A user's accounts and QOS, parsed from sacctmgr's tables. ``None`` is no limit.

Slurm ignores the case of these names, so all of them are kept in lower case.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ...options import units
from . import fields

USER_COLUMNS = ("user", "defaultaccount")
ASSOCIATION_COLUMNS = (
    *("account", "partition", "qos", "defaultqos", "maxwall"),
    *("maxsubmit", "grpsubmit", "maxtres", "grptres"),
)
ACCOUNT_COLUMNS = ("account", "user", "parentname", "grpsubmit", "grptres")
LINEAGE_COLUMNS = ("account", "lineage")
QOS_COLUMNS = (
    *("name", "maxwall", "flags", "maxsubmitpu", "mintres"),
    *("maxtrespernode", "maxtres", "maxtrespu", "grptres"),
)

ROOT = "root"
# Whose resources a limit counts. A limit on all of a user's or group's jobs also binds a single job.
SCOPES = ("job", "user", "group")

Row = Mapping[str, str]
# By Slurm's names: cpu, node, gres/gpu, and mem in MiB.
Amounts = dict[str, int]


@dataclass(frozen=True)
class Qos:
    name: str
    max_time: int | None
    flags: tuple[str, ...]
    max_by_scope: dict[str, Amounts]
    max_per_node: Amounts
    min_per_job: Amounts
    max_queued: int | None


@dataclass(frozen=True)
class Association:
    """This user's right to one account. It shows what it inherits, except the limits on a group."""

    account: str
    partition: str | None
    qos: list[str]
    default_qos: str
    max_time: int | None
    max_queued: int | None
    max_by_scope: dict[str, Amounts]


@dataclass(frozen=True)
class Account:
    """An account, whose limits cover all the jobs in it and in its sub-accounts."""

    name: str
    parent: str | None
    max_queued: int | None = None
    max_for_group: Amounts = field(default_factory=dict)


@dataclass(frozen=True)
class Accounting:
    default_account: str | None = None
    associations: list[Association] = field(default_factory=list)
    qos: dict[str, Qos] = field(default_factory=dict)
    # The user's own and those above them, as far as the site shows them.
    accounts: dict[str, Account] = field(default_factory=dict)

    def associations_in(self, partition: str) -> list[Association]:
        """One for each account. Slurm prefers an association for this partition to the general one."""
        usable = (association for scope in (None, partition.lower()) for association in self._only_for(scope))
        return list({association.account: association for association in usable}.values())

    def lineage(self, name: str) -> list[Account]:
        """That account and its parents, as far up as they are known."""
        found: list[Account] = []
        account = self.accounts.get(name)
        while account and account not in found:
            found.append(account)
            account = self.accounts.get(account.parent or "")
        return found

    def knows_all_above(self, name: str) -> bool:
        return any(account.name == ROOT for account in self.lineage(name))

    def with_accounts(self, accounts: Iterable[Account]) -> Accounting:
        """What is known already stays, and accounts that do not concern the user are left out."""
        whole = dataclasses.replace(
            self, accounts={account.name: account for account in accounts} | self.accounts
        )
        kept = {
            above.name: above
            for association in self.associations
            for above in whole.lineage(association.account)
        }
        return dataclasses.replace(self, accounts=kept)

    def _only_for(self, partition: str | None) -> list[Association]:
        return [association for association in self.associations if association.partition == partition]


def max_per_job(holder: Qos | Association) -> Amounts:
    """The tightest of its limits on each resource."""
    limits = (pair for amounts in holder.max_by_scope.values() for pair in amounts.items())
    return dict(sorted(limits, key=lambda pair: -pair[1]))


def parse_association(row: Row) -> Association:
    allowed = fields.names(row["qos"].lower())
    queued = (fields.count(row[column]) for column in ("maxsubmit", "grpsubmit"))
    return Association(
        account=row["account"].lower(),
        partition=row["partition"].lower() or None,
        qos=allowed,
        default_qos=row["defaultqos"].lower() or (allowed[0] if len(allowed) == 1 else "normal"),
        max_time=units.parse_duration(row["maxwall"]),
        max_queued=min((most for most in queued if most is not None), default=None),
        max_by_scope={"job": fields.amounts(row["maxtres"]), "group": fields.amounts(row["grptres"])},
    )


def parse_account(row: Row) -> Account:
    parent = row["parentname"].lower() or None
    return Account(
        row["account"].lower(), parent, fields.count(row["grpsubmit"]), fields.amounts(row["grptres"])
    )


def parse_lineage(row: Row) -> list[Account]:
    """``/top/own/0-user/`` names the accounts above a user, even where their own rows are private."""
    path, own = [ROOT, *row["lineage"].lower().strip("/").split("/")], row["account"].lower()
    steps = itertools.pairwise(path[: path.index(own) + 1] if own in path else [])
    return [Account(ROOT, None), *(Account(name, parent) for parent, name in steps)]


def is_relative(row: Row) -> bool:
    return "Relative" in fields.names(row["flags"])


def parse_qos(row: Row, totals: Amounts) -> Qos:
    """The limits of a relative QOS are percentages of ``totals``. One whose total is unknown is left out."""

    def amounts(column: str) -> Amounts:
        given = fields.amounts(row[column])
        if not is_relative(row):
            return given
        return {name: totals[name] * percent // 100 for name, percent in given.items() if totals.get(name)}

    return Qos(
        name=row["name"].lower(),
        max_time=units.parse_duration(row["maxwall"]),
        flags=tuple(fields.names(row["flags"])),
        max_by_scope=dict(zip(SCOPES, map(amounts, ("maxtres", "maxtrespu", "grptres")), strict=True)),
        max_per_node=amounts("maxtrespernode"),
        min_per_job=amounts("mintres"),
        max_queued=fields.count(row["maxsubmitpu"]),
    )
