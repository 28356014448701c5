"""Whether one element can ever run in one partition, and if not, why. In doubt, it can.

How busy the nodes are plays no part, nor whether they are up today.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...options import shape, units
from ...options.layers import Layer
from ...picklerunner.whereabouts import expand_hostlist
from . import gpu_memory
from .inventory import Association, Inventory, Nodes, Partition, Qos, parse_gres


class Misfit(Exception):
    """The argument says why, as the rest of a sentence that begins with the partition."""


class Route(NamedTuple):
    """An account and a QOS under which a job could run."""

    account: str | None
    qos: str | None
    # None where accounting does not know of this way in.
    association: Association | None = None
    is_default_account: bool = True
    is_default_qos: bool = True


class Need:
    """The least that the options ask of each node, and of them all."""

    def __init__(self, options: Layer) -> None:
        self.options = options
        self.shape = layout = shape.resolve(options)
        self.nodes = layout.nodes or 1
        self.ranks_on_a_node = -(-layout.ranks // layout.nodes) if layout.nodes else 1
        self.cpus_per_rank = layout.cpus_per_rank or 1
        # Some node may get fewer ranks than the others.
        fewest = layout.ranks_per_node if layout.ranks == self.nodes * (layout.ranks_per_node or 0) else 1
        self.cpus = (layout.ranks if layout.nodes == 1 else fewest or 1) * self.cpus_per_rank
        self.memory: int = max(
            options.get("mem", 0),
            options.get("mem_per_cpu", 0) * self.cpus,
            options.get("mem_per_gpu", 0) * layout.gpus_per_node,
        )

    def gpu_types(self, nodes: Nodes) -> list[str]:
        """Those on these nodes that would do."""
        least = self.options.get("gpu_memory", 0)
        return [
            kind
            for kind in nodes.gpus
            if self.shape.gpu_type in (None, kind)
            and (not least or (gpu_memory.of(nodes, kind, self.options) or 0) >= least)
        ]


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
    if (
        inventory.enforces_limits
        and inventory.accounting
        and inventory.accounting.associations
        and not route.association
    ):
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
    enforced = ranked if inventory.enforces_limits else []

    association = route.association if inventory.enforces_limits else None
    wanted = _least_time(need.options, partition)
    walls = [(qos.max_time, f" under QOS {qos.name!r}") for qos in enforced if qos.max_time]
    walls += (
        [(association.max_time, f" under account {route.account!r}")]
        if association and association.max_time
        else []
    )
    own = [(partition.max_time, "")] if partition.max_time and "PartitionTimeLimit" not in lifted else []
    for limit, under in own + walls[:1]:
        if wanted is not None and not 0 < wanted <= limit:
            asked = units.human_duration(wanted) if wanted else "UNLIMITED"
            asked += "" if "time" in need.options else ", its default"
            raise Misfit(f"allows at most {units.human_duration(limit)}{under}, not time={asked}")

    if partition.max_nodes and need.nodes > partition.max_nodes and "PartitionMaxNodes" not in lifted:
        raise Misfit(f"allows at most {partition.max_nodes} nodes a job, not {need.nodes}")
    if (need.shape.nodes or need.shape.ranks) < partition.min_nodes and "PartitionMinNodes" not in lifted:
        raise Misfit(f"takes only jobs of {partition.min_nodes} nodes or more")
    _check_resources(enforced, association, need)


def suitable_nodes(partition: Partition, need: Need) -> list[Nodes]:
    """Raises ``Misfit`` at the first demand that leaves too few."""
    groups = [_allowed_part(nodes, need.options) for nodes in partition.nodes]
    groups = [nodes for nodes in groups if nodes.names]
    if (count := _count(groups)) < need.nodes:
        left = " left by nodelist and exclude" if count < _count(partition.nodes) else ""
        raise Misfit(f"has {count} node{'s' * (count != 1)}{left}, and {need.nodes} needed")
    for demand, holds, on_offer in _demands(partition, need):
        kept = [nodes for nodes in groups if holds(nodes)]
        if (count := _count(kept)) < need.nodes:
            amount = f"only {count} of the {need.nodes} nodes needed" if count else "no node"
            others = " that meets the rest" if _count(groups) < _count(partition.nodes) and not count else ""
            raise Misfit(f"has {amount}{others} with {demand} ({on_offer(groups)})")
        groups = kept
    room = _room(partition, groups, need)
    if (most := sum(room[: need.shape.nodes])) < need.shape.ranks and "overcommit" not in need.options:
        raise Misfit(f"has room for {most} such ranks, not {need.shape.ranks}")
    return groups


def fewest_nodes(partition: Partition, groups: list[Nodes], need: Need) -> int:
    totals = itertools.accumulate(_room(partition, groups, need))
    enough = (count for count, total in enumerate(totals, start=1) if total >= need.shape.ranks)
    return need.nodes if "overcommit" in need.options else max(need.nodes, next(enough, 0))


def satisfies(features: tuple[str, ...], constraint: str, *, is_only_node: bool = False) -> bool:
    """Slurm reads left to right. Counts and brackets concern the whole job, so one node of many passes."""
    if re.search(r"[\[*]", constraint):
        plain = re.sub(r"\*\d+", "", constraint).replace("[", "(").replace("]", ")")
        is_nested = bool(re.search(r"\([^)]*\(", plain))
        return not is_only_node or is_nested or satisfies(features, plain)
    value, operator = True, "&"
    for token in re.findall(r"\([^()]*\)|[&,|]|[^&,|()\s]+", constraint):
        if token in ("&", ",", "|"):
            operator = token
        else:
            term = satisfies(features, token[1:-1]) if token.startswith("(") else token in features
            value = (value or term) if operator == "|" else (value and term)
    return value


_Demand = tuple[str, Callable[[Nodes], bool], Callable[[list[Nodes]], str]]


def _demands(partition: Partition, need: Need) -> Iterator[_Demand]:
    """Each in words, as a test of nodes, and with words for what some nodes have instead."""
    options, layout = need.options, need.shape

    def memory(nodes: Nodes) -> int:
        return min(nodes.memory, partition.max_memory_per_node or nodes.memory)

    if constraint := options.get("constraint"):
        yield (
            f"constraint={constraint!r}",
            lambda nodes: satisfies(
                nodes.features, constraint, is_only_node=1 in (layout.nodes, layout.ranks)
            ),
            lambda groups: f"features: {_listed(name for nodes in groups for name in nodes.features)}",
        )
    if count := layout.gpus_per_node:
        size = f" of {units.slurm_size(options['gpu_memory'])}" if "gpu_memory" in options else ""
        yield (
            " ".join(filter(None, [str(count), layout.gpu_type, f"GPU{'s' * (count > 1)}{size}"])),
            lambda nodes: sum(nodes.gpus[kind] for kind in need.gpu_types(nodes)) >= count,
            lambda groups: (
                f"GPUs: {_listed(text for nodes in groups for text in describe_gpus(nodes, options))}"
            ),
        )
    for entry in layout.other_gres:
        yield (
            f"gres={entry!r}",
            lambda nodes, entry=entry: _has_gres(nodes, entry),  # type: ignore[misc]
            lambda groups: (
                f"others: {_listed(f'{name}:{n}' for g in groups for (name, _), n in g.gres.items())}"
            ),
        )
    if "overcommit" not in options:
        yield (
            f"{need.cpus} CPUs" + ", counting mem_as_cpus" * bool(options.get("mem_as_cpus")),
            lambda nodes: _cpus(partition, nodes) >= need.cpus,
            lambda groups: f"the most is {max(_cpus(partition, nodes) for nodes in groups)}",
        )
    yield (
        f"{units.slurm_size(need.memory)} of memory",
        lambda nodes: memory(nodes) >= need.memory,
        lambda groups: f"the most is {units.slurm_size(max(map(memory, groups)))}",
    )


def describe_gpus(nodes: Nodes, options: Layer) -> Iterator[str]:
    for kind, count in nodes.gpus.items():
        size = gpu_memory.of(nodes, kind, options)
        unknown = " of unknown memory, which gpu_memory_by_type can give" if "gpu_memory" in options else ""
        yield f"{kind or 'gpu'}:{count}{f' of {units.slurm_size(size)}' if size else unknown}"


def _least_time(options: Layer, partition: Partition) -> int | None:
    """A reservation lifts the limit, and time_min lets Slurm cut the request."""
    if "reservation" in options:
        return None
    if "time_min" in options:
        return units.parse_duration(options["time_min"])
    seconds: int | None = options.get("time", partition.default_time)
    return seconds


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


def _room(partition: Partition, groups: list[Nodes], need: Need) -> list[int]:
    """How many ranks each node can hold, the most first."""
    per_cpu = need.options.get("mem_per_cpu")
    return sorted(
        (
            min(_cpus(partition, nodes), nodes.memory // per_cpu if per_cpu else nodes.cpus)
            // need.cpus_per_rank
            for nodes in groups
            for _ in nodes.names
        ),
        reverse=True,
    )


def _allowed_part(nodes: Nodes, options: Layer) -> Nodes:
    """A list with a slash in it is a file's name. Slurm adds nodes to a nodelist that is too short."""
    lists = {name: options.get(name, "/") for name in ("nodelist", "exclude")}
    wanted, excluded = (set() if "/" in text else set(expand_hostlist(text)) for text in lists.values())
    is_whole = len(wanted) >= (options.get("nodes") or options.get("ntasks") or 1)
    names = (name for name in nodes.names if name not in excluded and (name in wanted or not is_whole))
    return dataclasses.replace(nodes, names=tuple(names))


def _has_gres(nodes: Nodes, entry: str) -> bool:
    return all(
        sum(count for key, count in nodes.gres.items() if key[0] == name and kind in ("", key[1])) >= wanted
        for (name, kind), wanted in parse_gres(entry).items()
    )


def _cpus(partition: Partition, nodes: Nodes) -> int:
    return min(nodes.cpus, partition.max_cpus_per_node or nodes.cpus)


def _count(groups: list[Nodes]) -> int:
    return sum(len(nodes.names) for nodes in groups)


def _listed(names: Iterator[str]) -> str:
    return ", ".join(dict.fromkeys(names)) or "none"
