"""Whether a partition's rules, and those of an account and a QOS, allow one element.

When in doubt, the answer is yes.
"""

from __future__ import annotations

from typing import NamedTuple

from ...options import units
from ...options.layers import Layer
from ..scheduler.accounts import SCOPES, Account, Accounting, Amounts, Association, Qos
from ..scheduler.inventory import Inventory, Partition
from .fitting import Misfit, Need, TimeMisfit

# Some limits, and the name of the QOS or account that sets them.
_Limits = tuple[Amounts, str]


class Route(NamedTuple):
    """An account and a QOS under which a job could run."""

    account: str | None
    qos: str | None
    # This is None if accounting has no association for the route.
    association: Association | None = None
    is_default_account: bool = True
    is_default_qos: bool = True


def routes(inventory: Inventory, partition: Partition, options: Layer) -> list[Route]:
    """The routes that the options allow. The first is the one that Slurm would take."""
    account, qos = (options[name].lower() if name in options else None for name in ("account", "qos"))
    accounting = inventory.accounting
    found = [
        Route(
            association.account,
            name,
            association,
            association.account == (account or accounting.default_account),
            name == (qos or association.default_qos),
        )
        for association in (accounting.associations_in(partition.name) if accounting else ())
        if accounting and account in (None, association.account)
        for name in ([qos] if qos else association.qos or [association.default_qos])
        if not qos or qos in association.qos
    ]
    found.sort(key=lambda route: (not route.is_default_account, not route.is_default_qos))
    return found or [Route(account, qos)]


def check_access(inventory: Inventory, partition: Partition, route: Route, options: Layer) -> None:
    """Use this only to choose a partition. One that the user names is left to Slurm, as it may open."""
    if partition.state != "UP":
        raise Misfit(f"is {partition.state.lower()}")
    if partition.needs_reservation and "reservation" not in options:
        raise Misfit("needs a reservation")
    knows_user = inventory.enforces_limits and inventory.accounting and inventory.accounting.associations
    if knows_user and not route.association:
        named = [f"{name}={options[name]!r}" for name in ("account", "qos") if name in options]
        raise Misfit(f"is not open to you with {' and '.join(named) or 'any account'}")
    above = _accounts_above(inventory, route)
    may_be_let_in = above is None and partition.allowed_accounts
    if not (may_be_let_in or partition.admits(route.account, None, above or ())):
        raise Misfit(f"is closed to account {route.account!r}")
    if not partition.admits(None, route.qos):
        raise Misfit(f"is closed to QOS {route.qos!r}")


def is_in_doubt(inventory: Inventory, partition: Partition, route: Route, need: Need) -> bool:
    """Whether it passed the checks only because of what could not be seen."""
    if inventory.accounting is None:
        try:
            _check_partition(partition, set(), need)
        except Misfit:
            return True
        if route.qos is None and (partition.allowed_qos is not None or partition.denied_qos):
            return True
    if partition.allowed_accounts is None and not partition.denied_accounts:
        return False
    is_named = partition.allowed_accounts and route.account and partition.admits(route.account, None)
    return not is_named and (route.account is None or _accounts_above(inventory, route) is None)


def check_limits(inventory: Inventory, partition: Partition, route: Route, need: Need) -> None:
    if inventory.accounting is None:  # Any QOS might lift them.
        return
    ranked = _ranked_qos(inventory.accounting, partition, route)
    _check_partition(partition, {flag for qos in ranked for flag in qos.flags}, need)
    if inventory.enforces_limits:
        if qos := next((qos for qos in ranked if qos.max_time), None):
            _check_time(qos.max_time, f" under QOS {qos.name!r}", partition, need)
        elif route.association:
            _check_time(route.association.max_time, f" under account {route.account!r}", partition, need)
        _check_resources(ranked, route.association, inventory.accounting.lineage(route.account or ""), need)


def max_queued(inventory: Inventory, partition: Partition, options: Layer) -> int | None:
    """The tightest limit on the count of jobs, where accounting tells."""
    if (accounting := inventory.accounting) is None:
        return None
    route = routes(inventory, partition, options)[0]
    found = [qos.max_queued for qos in _ranked_qos(accounting, partition, route)]
    found += [account.max_queued for account in accounting.lineage(route.account or "")]
    found += [route.association.max_queued] if route.association else []
    return min((most for most in found if most is not None), default=None)


def has_minimum(inventory: Inventory, partition: Partition, options: Layer) -> bool:
    """Whether a job must have more than one CPU and one GiB on one node."""
    least = {"cpu": 1, "node": 1, "mem": 1024}
    route = routes(inventory, partition, options)[0]
    ranked = _ranked_qos(inventory.accounting, partition, route) if inventory.accounting else []
    return partition.min_nodes > 1 or any(
        amount > least.get(name, 0) for qos in ranked for name, amount in qos.min_per_job.items()
    )


def _ranked_qos(accounting: Accounting, partition: Partition, route: Route) -> list[Qos]:
    """The partition's QOS and the job's. The one that overrules the other comes first."""
    ranked = [accounting.qos[name] for name in (partition.qos, route.qos) if name and name in accounting.qos]
    return ranked[::-1] if ranked and "OverPartQOS" in ranked[-1].flags else ranked


def _accounts_above(inventory: Inventory, route: Route) -> list[str] | None:
    """The parent accounts by which a partition can allow or deny this one, or None if they are hidden."""
    accounting = inventory.accounting
    if not inventory.covers_sub_accounts or route.account is None or (accounting and not accounting.qos):
        return []
    if accounting and accounting.knows_all_above(route.account):
        return [account.name for account in accounting.lineage(route.account)]
    return None


def _check_partition(partition: Partition, lifted: set[str], need: Need) -> None:
    """``lifted`` has the flags of the job's QOS."""
    if "PartitionTimeLimit" not in lifted:
        _check_time(partition.max_time, "", partition, need)
    if partition.max_nodes and need.nodes > partition.max_nodes and "PartitionMaxNodes" not in lifted:
        raise Misfit(f"allows at most {partition.max_nodes} nodes a job, not {need.nodes}")
    if (need.shape.nodes or need.shape.ranks) < partition.min_nodes and "PartitionMinNodes" not in lifted:
        raise Misfit(f"takes only jobs of {partition.min_nodes} nodes or more")


def _check_time(limit: int | None, under: str, partition: Partition, need: Need) -> None:
    """A reservation lifts the limit, and time_min lets Slurm cut the request."""
    options = need.options
    wanted = options.get("time", partition.default_time)
    if "time_min" in options:
        wanted = units.parse_duration(options["time_min"])
    if limit and wanted is not None and "reservation" not in options and not 0 < wanted <= limit:
        asked = units.human_duration(wanted) if wanted else "UNLIMITED"
        whose = "" if "time" in options else ", its default"
        raise TimeMisfit(f"allows at most {units.human_duration(limit)}{under}, not time={asked}{whose}")


def _check_resources(
    ranked: list[Qos], association: Association | None, lineage: list[Account], need: Need
) -> None:
    per_node = {
        "cpu": need.cpus,
        "gres/gpu": 0 if need.shape.shares_a_gpu else need.shape.gpus_per_node,
        "mem": need.memory,
    }
    per_job = {name: amount * need.nodes for name, amount in per_node.items()}
    per_job |= {"cpu": need.shape.ranks * need.cpus_per_rank, "node": need.nodes}
    own = [association] if association else []
    above = [(account.max_for_group, f"account {account.name!r}") for account in lineage]
    for scope in SCOPES:
        by_qos = [(qos.max_by_scope[scope], f"QOS {qos.name!r}") for qos in ranked]
        by_user = [(entry.max_by_scope.get(scope, {}), f"account {entry.account!r}") for entry in own]
        _check_amounts(per_job, "job", by_qos, by_user + above if scope == "group" else by_user)
    _check_amounts(per_node, "node", [(qos.max_per_node, f"QOS {qos.name!r}") for qos in ranked], [])
    # Slurm may round the others up, and sbatch_flags may ask for GPUs.
    qos = next((qos for qos in ranked if "gres/gpu" in qos.min_per_job), None)
    if (
        qos
        and qos.min_per_job["gres/gpu"]
        and not (per_job["gres/gpu"] or {"exclusive", "sbatch_flags", "tres_per_task"} & need.options.keys())
    ):
        raise Misfit(f"takes only jobs with GPUs under QOS {qos.name!r}")


def _check_amounts(asked: Amounts, what: str, by_qos: list[_Limits], by_accounts: list[_Limits]) -> None:
    """The first QOS that limits a resource overrules the rest. Without one, every account's limit binds."""
    for name, amount in asked.items():
        binding = [limits for limits in by_qos if name in limits[0]][:1] or by_accounts
        most, under = min(((caps.get(name, amount), under) for caps, under in binding), default=(amount, ""))
        if amount > most:
            show = units.slurm_size if name == "mem" else str
            raise Misfit(f"allows at most {name}={show(most)} a {what} under {under}, not {show(amount)}")
