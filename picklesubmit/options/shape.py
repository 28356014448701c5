"""How an element's ranks and GPUs lie over its nodes."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import OptionError
from .layers import GPU_OPTIONS, Layer


@dataclass(frozen=True)
class Shape:
    """``nodes`` and ``ranks_per_node`` are ``None`` where Slurm is free to choose."""

    ranks: int
    nodes: int | None
    ranks_per_node: int | None
    cpus_per_rank: int | None
    gpus_per_node: int
    gpu_type: str | None
    other_gres: tuple[str, ...]

    @property
    def gres(self) -> str | None:
        kind = f"{self.gpu_type}:" if self.gpu_type else ""
        gpus = [f"gpu:{kind}{self.gpus_per_node}"] if self.gpus_per_node else []
        return ",".join([*gpus, *self.other_gres]) or None


def resolve(options: Layer) -> Shape:
    ranks, nodes, ranks_per_node = _ranks(options)
    asked: list[tuple[str, str | None, int]] = [
        (name, options[name][0], options[name][1]) for name in GPU_OPTIONS if name in options
    ]
    other_gres = []
    for entry in options.get("gres", ()):
        name, *details = entry.split(":")
        if name == "gpu":
            count = int(details.pop()) if details and details[-1].isdecimal() else 1
            asked.append(("gres", ":".join(details) or None, count))
        else:
            other_gres.append(entry)

    if "gpu_memory" in options and not asked:
        asked.append(("gpus_per_node", None, 1))
    if any(count and name in ("gpus", "gpus_per_task") for name, _, count in asked):
        nodes = nodes or 1  # A count per node follows from these only once the nodes are fixed.
    if options.get("gpus_per_task", (None, 0))[1]:
        ranks_per_node = _divide(ranks, nodes or 1, f"gpus_per_task needs even nodes, but ntasks={ranks}")

    def per_node(name: str, count: int) -> int:
        if name == "gpus":
            return _divide(count, nodes or 1, f"gpus={count}")
        return count * (ranks_per_node or 1) if name == "gpus_per_task" else count

    counts = {per_node(name, count) for name, _, count in asked}
    kinds = {kind for _, kind, _ in asked if kind}
    if len(counts) > 1 or len(kinds) > 1:
        given = " and ".join(f"{name}={f'{kind}:' if kind else ''}{count}" for name, kind, count in asked)
        raise OptionError(f"{given} disagree about the GPUs on each node. Give only one of them.")
    return Shape(
        ranks=ranks,
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        cpus_per_rank=options.get("cpus_per_task"),
        gpus_per_node=max(counts, default=0),
        gpu_type=max(kinds, default=None),
        other_gres=tuple(other_gres),
    )


def _ranks(options: Layer) -> tuple[int, int | None, int | None]:
    nodes, per_node = options.get("nodes"), options.get("ntasks_per_node")
    ranks = options.get("ntasks") or (nodes or 1) * (per_node or 1)
    if per_node:
        needed = -(-ranks // per_node)
        if nodes not in (None, needed):
            raise OptionError(
                f"ntasks={ranks} at ntasks_per_node={per_node} takes {needed} nodes, not nodes={nodes}. "
                "Give only two of the three."
            )
        nodes = needed
    if nodes and nodes > ranks:
        raise OptionError(f"ntasks={ranks} cannot fill nodes={nodes}. Ask for at least one task a node.")
    return ranks, nodes, per_node


def _divide(count: int, nodes: int, what: str) -> int:
    if count % nodes:
        raise OptionError(f"{what} does not divide over nodes={nodes}. Expected a multiple of {nodes}.")
    return count // nodes
