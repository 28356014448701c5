"""Asking Slurm what the cluster offers. The answer is kept briefly, for a loop of submissions."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...errors import Undiscoverable, warn
from ..settings import settings
from . import accounts, fields, inventory, legibility, replies
from .accounts import Accounting, Amounts, Row
from .controller import Controller
from .inventory import Inventory, Partition
from .legibility import Illegible

_SECONDS_KEPT = 60.0
# A check must not hold a submission up for long.
_SECONDS_FOR_COMMAND = 10.0


class _Kept(NamedTuple):
    since: float
    inventory: Inventory


_kept: dict[tuple[object, ...], _Kept] = {}


def discover(controller: Controller, not_before: float | None = None) -> Inventory:
    """An answer from before the monotonic time ``not_before`` is not reused. Raises ``Undiscoverable``."""
    key, now = (os.environ.get("SLURM_CONF"), controller), time.monotonic()
    if key not in _kept or _kept[key].since < (now - _SECONDS_KEPT if not_before is None else not_before):
        _kept[key] = _Kept(now, _fetch(controller))
    return _kept[key].inventory


def ask_config(controller: Controller) -> str:
    """The text of ``scontrol show config``. Raises ``Undiscoverable``."""
    with _only_if_legible():
        legibility.check_config(text := _ask(controller, "scontrol", "show", "config"))
    return text


@contextlib.contextmanager
def _only_if_legible() -> Iterator[None]:
    try:
        yield
    except Illegible as error:
        warn(f"{error} Its reply counts as no answer. Check whether a wrapper changes that command's output.")
        raise Undiscoverable(f"Slurm did not describe the cluster: {error}") from None


def _ask(controller: Controller, *command: str) -> str:
    reply = controller.run(*command, timeout=min(_SECONDS_FOR_COMMAND, settings.command_timeout))
    if not reply.ok:
        raise Undiscoverable(f"Slurm did not describe the cluster: {reply.words}")
    return replies.without_colour(reply.stdout)


def _fetch(controller: Controller) -> Inventory:
    # Without --all, sinfo leaves out the partitions that are hidden or closed to this user's groups.
    node_text = _ask(controller, "sinfo", "--noheader", "--exact", f"--format={inventory.SINFO_FORMAT}")
    if not node_text.strip():
        raise Undiscoverable("Slurm did not describe the cluster: sinfo lists no nodes.")
    config_text = ask_config(controller)
    partition_text = _ask(controller, "scontrol", "--oneliner", "show", "partition")
    nodes, config = inventory.parse_nodes(node_text), inventory.parse_config(config_text)
    with _only_if_legible():
        legibility.check_nodes(node_text, nodes, legibility.check_partitions(partition_text, nodes))
    partitions = inventory.parse_partitions(partition_text, nodes, config)

    accounting: Accounting | None = Accounting()
    if "slurmdbd" in config.get("AccountingStorageType", ""):
        try:
            accounting = _Database(controller, config).accounting(partitions)
        except Undiscoverable:
            accounting = None
    return Inventory(
        name=config["ClusterName"],
        partitions=partitions,
        array_limits=replies.parse_array_limits(config_text),
        accounting=accounting,
        enforces_limits="limits" in config.get("AccountingStorageEnforce", ""),
        rewrites_jobs=config.get("JobSubmitPlugins", "(null)") != "(null)",
        covers_sub_accounts=inventory.covers_sub_accounts(config),
        gres_types=tuple(fields.names(config.get("GresTypes", ""))),
    )


class _Table(NamedTuple):
    command: str
    text: str
    rows: list[Row]

    def require(self, column: str, wanted: Iterable[str | None]) -> None:
        found = (row[column].lower() for row in self.rows)
        with _only_if_legible():
            legibility.require(self.command, self.text, filter(None, wanted), found)


class _Database:
    """What sacctmgr tells this user."""

    def __init__(self, controller: Controller, config: dict[str, str]) -> None:
        self._controller = controller
        self._user = controller.host.facts().user
        self._cluster = f"cluster={config['ClusterName']}"
        self._has_lineage = inventory.release(config) >= (23, 11)

    def accounting(self, partitions: dict[str, Partition]) -> Accounting:
        users = self._show(accounts.USER_COLUMNS, "user", f"name={self._user}", self._cluster)
        own = self._show(accounts.ASSOCIATION_COLUMNS, "assoc", f"user={self._user}", self._cluster)
        qos = self._show(accounts.QOS_COLUMNS, "qos")
        defaults = {row["user"].lower(): row["defaultaccount"].lower() for row in users.rows}
        default_account = defaults.get(self._user.lower()) or None
        associations = list(map(accounts.parse_association, own.rows))
        # Each table refers to rows of the others, so a row that went missing can be noticed.
        users.require("user", [self._user.lower()] if associations else [])
        own.require("account", [default_account])
        qos.require("name", (name for association in associations for name in association.qos))
        qos.require("name", (partition.qos for partition in partitions.values()))

        # A relative QOS's limits are shares of its partition, or of the cluster if it has none.
        totals = {partition.qos: partition.totals for partition in partitions.values()}
        whole = self._cluster_totals() if any(map(accounts.is_relative, qos.rows)) else {}
        limits = (accounts.parse_qos(row, totals.get(row["name"].lower(), whole)) for row in qos.rows)
        by_name = {qos_limits.name: qos_limits for qos_limits in limits}
        known = Accounting(default_account, associations, by_name)
        return self._with_accounts_above(known) if associations else known

    def _with_accounts_above(self, known: Accounting) -> Accounting:
        """Add the parent accounts. PrivateData may hide them, which is not an error."""
        rows = self._if_shown(accounts.ACCOUNT_COLUMNS, "assoc", "user=", self._cluster)
        known = known.with_accounts(accounts.parse_account(row) for row in rows if not row["user"])
        if self._has_lineage and not all(
            known.knows_all_above(association.account) for association in known.associations
        ):
            rows = self._if_shown(accounts.LINEAGE_COLUMNS, "assoc", f"user={self._user}", self._cluster)
            known = known.with_accounts(account for row in rows for account in accounts.parse_lineage(row))
        return known

    def _cluster_totals(self) -> Amounts:
        rows = self._if_shown(("cluster", "tres"), "cluster", self._cluster)
        return fields.amounts(",".join(row["tres"] for row in rows))

    def _if_shown(self, columns: Sequence[str], *what: str) -> list[Row]:
        try:
            return self._show(columns, *what).rows
        except Undiscoverable:
            return []

    def _show(self, columns: Sequence[str], *what: str) -> _Table:
        command = f"sacctmgr show {what[0]}"
        words = ("--noheader", "--parsable2", "show", *what, f"format={','.join(columns)}")
        text = _ask(self._controller, "sacctmgr", *words)
        with _only_if_legible():
            return _Table(command, text, legibility.table(command, text, columns))
