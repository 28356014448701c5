"""Whether a partition's rules, and those of an account and a QOS, allow one element. In doubt, they do."""

from __future__ import annotations

from typing import NamedTuple

from ...options import units
from ...options.layers import Layer
from .fitting import Misfit, Need
from .inventory import Association, Inventory, Partition, Qos


class Route(NamedTuple):
    """An account and a QOS under which a job could run."""

    account: str | None
    qos: str | None
    # None where accounting does not know of this way in.
    association: Association | None = None
    is_default_account: bool = True
    is_default_qos: bool = True


def routes(inventory: Inventory, partition: Partition, options: Layer) -> list[Route]:
    """Those that the options leave open, the one that Slurm would take first."""
    account, qos, accounting = options.get("account"), options.get("qos"), inventory.accounting
    found = [
        Route(
            each.account,
            name,
            each,
            each.account == (account or accounting.default_account),
            name == (qos or each.default_qos),
        )
        for each in (accounting.associations if accounting else ())
        if accounting and each.partition in (None, partition.name) and account in (None, each.account)
        for name in ([qos] if qos else each.qos or [each.default_qos])
        if not qos or qos in each.qos
    ]
    found.sort(key=lambda route: (not route.is_default_account, not route.is_default_qos))
    return found or [Route(account, qos)]


def check_access(inventory: Inventory, partition: Partition, route: Route, options: Layer) -> None:
    """Not sure enough for a refusal, since a site may admit an account through its parent."""
    if partition.state != "UP":
        raise Misfit(f"is {partition.state.lower()}")
    if partition.needs_reservation and "reservation" not in options:
        raise Misfit("needs a reservation")
    knows_user = inventory.enforces_limits and inventory.accounting and inventory.accounting.associations
    if knows_user and not route.association:
        named = [f"{name}={options[name]!r}" for name in ("account", "qos") if name in options]
        raise Misfit(f"is not open to you with {' and '.join(named) or 'any account'}")
    if not partition.admits(route.account, None):
        raise Misfit(f"is closed to account {route.account!r}")
    if not partition.admits(None, route.qos):
        raise Misfit(f"is closed to QOS {route.qos!r}")


def check_limits(inventory: Inventory, partition: Partition, route: Route, need: Need) -> None:
    if inventory.accounting is None:  # Any QOS might lift them.
        return
    known = inventory.accounting.qos
    ranked = [known[name] for name in (partition.qos, route.qos) if name and name in known]
    if ranked and "OverPartQOS" in ranked[-1].flags:
        ranked.reverse()
    lifted = {flag for qos in ranked for flag in qos.flags}

    if "PartitionTimeLimit" not in lifted:
        _check_time(partition.max_time, "", partition, need)
    if partition.max_nodes and need.nodes > partition.max_nodes and "PartitionMaxNodes" not in lifted:
        raise Misfit(f"allows at most {partition.max_nodes} nodes a job, not {need.nodes}")
    if (need.shape.nodes or need.shape.ranks) < partition.min_nodes and "PartitionMinNodes" not in lifted:
        raise Misfit(f"takes only jobs of {partition.min_nodes} nodes or more")
    if inventory.enforces_limits:
        if qos := next((qos for qos in ranked if qos.max_time), None):
            _check_time(qos.max_time, f" under QOS {qos.name!r}", partition, need)
        elif route.association:
            _check_time(route.association.max_time, f" under account {route.account!r}", partition, need)
        _check_resources(ranked, route.association, need)


def _check_time(limit: int | None, under: str, partition: Partition, need: Need) -> None:
    """A reservation lifts the limit, and time_min lets Slurm cut the request."""
    options = need.options
    wanted = options.get("time", partition.default_time)
    if "time_min" in options:
        wanted = units.parse_duration(options["time_min"])
    if limit and wanted is not None and "reservation" not in options and not 0 < wanted <= limit:
        asked = units.human_duration(wanted) if wanted else "UNLIMITED"
        whose = "" if "time" in options else ", its default"
        raise Misfit(f"allows at most {units.human_duration(limit)}{under}, not time={asked}{whose}")


def _check_resources(ranked: list[Qos], association: Association | None, need: Need) -> None:
    """Of several limits on one resource, the first counts."""
    per_node = {"cpu": need.cpus, "gres/gpu": need.shape.gpus_per_node, "mem": need.memory}
    per_job = {name: amount * need.nodes for name, amount in per_node.items()}
    per_job |= {"cpu": need.shape.ranks * need.cpus_per_rank, "node": need.nodes}
    own = [(association.max_per_job, f"account {association.account!r}")] if association else []
    for what, asked, limits in (
        ("job", per_job, [(qos.max_per_job, f"QOS {qos.name!r}") for qos in ranked] + own),
        ("node", per_node, [(qos.max_per_node, f"QOS {qos.name!r}") for qos in ranked]),
    ):
        for name, amount in asked.items():
            most, under = next(((most[name], under) for most, under in limits if name in most), (amount, ""))
            if amount > most:
                show = units.slurm_size if name == "mem" else str
                raise Misfit(f"allows at most {name}={show(most)} a {what} under {under}, not {show(amount)}")
    # Slurm may round the others up, and sbatch_flags may ask for GPUs.
    qos = next((qos for qos in ranked if "gres/gpu" in qos.min_per_job), None)
    if qos and not (
        per_job["gres/gpu"] or {"exclusive", "sbatch_flags", "tres_per_task"} & need.options.keys()
    ):
        raise Misfit(f"takes only jobs with GPUs under QOS {qos.name!r}")
