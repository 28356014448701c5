"""Whether a partition has the nodes for one element, and if not, why. When in doubt, the answer is yes.

It does not matter how busy the nodes are, or whether they are up today.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator

from ...errors import Reason
from ...options import shape, units
from ...options.layers import Layer
from ...picklerunner.format.rank_info import expand_hostlist
from ..scheduler.inventory import Nodes, Partition, parse_gres
from . import gpu_memory


class Misfit(Exception):
    """The argument says why, as the rest of a sentence that begins with the partition."""

    reason: Reason | None = None


class TimeMisfit(Misfit):
    reason = "time-too-long"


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
        """The types of GPU on these nodes that meet the request."""
        least = self.options.get("gpu_memory", 0)
        return [
            kind
            for kind in nodes.gpus
            if self.shape.gpu_type in (None, kind)
            and (not least or (gpu_memory.of(nodes, kind, self.options) or 0) >= least)
        ]


def suitable_nodes(partition: Partition, need: Need) -> list[Nodes]:
    """Raises ``Misfit`` at the first demand that leaves too few."""
    groups = [_allowed_part(nodes, need.options) for nodes in partition.nodes]
    groups = [nodes for nodes in groups if nodes.names]
    if (count := _count(groups)) < need.nodes:
        left = " left by nodelist and exclude" if count < _count(partition.nodes) else ""
        raise Misfit(f"has {count} node{'' if count == 1 else 's'}{left}, and {need.nodes} needed")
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
    """Yields each demand's description, a test for it, and a way to describe what nodes offer instead."""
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
            " ".join(filter(None, [str(count), layout.gpu_type, f"GPU{'s' if count > 1 else ''}{size}"])),
            lambda nodes: sum(nodes.gpus[kind] for kind in need.gpu_types(nodes)) >= count,
            lambda groups: (
                f"GPUs: {_listed(text for nodes in groups for text in describe_gpus(nodes, options))}"
            ),
        )
    for entry in layout.other_gres:
        yield (
            f"gres={entry!r}",
            lambda nodes, entry=entry: has_gres(nodes, entry),  # type: ignore[misc]
            lambda groups: (
                f"others: {_listed(f'{name}:{n}' for g in groups for (name, _), n in g.gres.items())}"
            ),
        )
    if "overcommit" not in options:
        yield (
            f"{need.cpus} CPUs{', counting mem_as_cpus' if options.get('mem_as_cpus') else ''}",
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
    lists = {name: str(options.get(name, "/")) for name in ("nodelist", "exclude")}
    wanted, excluded = (set() if "/" in text else set(expand_hostlist(text)) for text in lists.values())
    is_whole = len(wanted) >= (options.get("nodes") or options.get("ntasks") or 1)
    names = (name for name in nodes.names if name not in excluded and (name in wanted or not is_whole))
    return dataclasses.replace(nodes, names=tuple(names))


def has_gres(nodes: Nodes, entry: str) -> bool:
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
