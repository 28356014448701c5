"""How an element's ranks and GPUs lie over its nodes."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import OptionError
from . import gpus
from .gpus import Ask
from .layers import Layer


@dataclass(frozen=True)
class Shape:
    """``nodes`` and ``ranks_per_node`` are ``None`` where Slurm is free to choose."""

    ranks: int
    nodes: int | None
    ranks_per_node: int | None
    cpus_per_rank: int | None
    # Where Slurm is free to spread them, this is the fewest that a node gets. A shared GPU counts as one.
    gpus_per_node: int
    gpu_type: str | None
    other_gres: tuple[str, ...]
    shares_a_gpu: bool
    # False where there are no GPUs, or where a pasted flag, a shard or ntasks_per_gpu already asks for them.
    needs_gpu_flag: bool

    @property
    def gres(self) -> str | None:
        """All that the element needs on each node."""
        kind = self.gpu_type
        if self.shares_a_gpu:
            return ",".join(gpus.of_type(e, kind) if kind and gpus.is_part(e) else e for e in self.other_gres)
        whole = [f"gpu:{f'{kind}:' if kind else ''}{self.gpus_per_node}"] if self.gpus_per_node else []
        return ",".join([*whole, *self.other_gres]) or None


def resolve(options: Layer) -> Shape:
    own, parts = gpus.by_keywords(options), gpus.in_parts(options)
    others = [] if own else gpus.by_flags(options)
    if parts:
        _check_sharing(options, [*own, *others])
        own, others = [], parts
    if "ntasks_per_gpu" in options:
        options = options | _ranks_for_gpus(options, own or others)
        if not own and not others:
            others = [Ask("gpus", None, options["ntasks"] // int(options["ntasks_per_gpu"]))]
    if "gpu_memory" in options and not own and not others:
        own = [Ask("gpus_per_node", None, 1)]

    ranks, nodes, ranks_per_node = _ranks(options)
    # Narrowing to a GPU's memory may have to restate the request, so that too needs an exact count.
    if exact := own or (others if "gpu_memory" in options else []):
        nodes, ranks_per_node, count = _evenly(exact, ranks, nodes, ranks_per_node)
    else:
        count = max((_fewest_on_a_node(ask, ranks, nodes) for ask in others), default=0)
    return Shape(
        ranks=ranks,
        nodes=nodes,
        ranks_per_node=ranks_per_node,
        cpus_per_rank=options.get("cpus_per_task"),
        gpus_per_node=count,
        gpu_type=max((ask.kind for ask in own or others if ask.kind), default=None),
        other_gres=tuple(entry for entry in options.get("gres", ()) if not gpus.is_whole(entry)),
        shares_a_gpu=bool(parts),
        needs_gpu_flag=bool(own and count),
    )


def _check_sharing(options: Layer, asks: list[Ask]) -> None:
    whole = [str(ask) for ask in asks if ask.amount]
    if "ntasks_per_gpu" in options:
        whole.append(f"ntasks_per_gpu={options['ntasks_per_gpu']}")
    if whole:
        part = next(filter(gpus.is_part, options["gres"]))
        raise OptionError(
            f"Slurm cannot combine {part!r}, which is a part of a GPU, and whole GPUs ({whole[0]}). "
            "Give only one of them."
        )


def _ranks_for_gpus(options: Layer, asks: list[Ask]) -> Layer:
    """Derives the ranks from ``ntasks_per_gpu``. sbatch would not, since we always pass it ``--ntasks``."""
    per_gpu, nodes, ranks = int(options["ntasks_per_gpu"]), options.get("nodes"), options.get("ntasks")
    if not asks:
        if ranks and ranks % per_gpu:
            raise OptionError(
                f"ntasks={ranks} is no multiple of ntasks_per_gpu={per_gpu}. Change one of them."
            )
        return {"ntasks": ranks or (nodes or 1) * per_gpu}
    ask = asks[0]
    if ask.option == "gpus_per_task" or not ask.amount:
        raise OptionError(f"Slurm cannot combine {ask} and ntasks_per_gpu={per_gpu}. Give only one of them.")
    wanted = ask.amount * per_gpu
    if ask.option != "gpus":
        nodes = nodes or max(1, (ranks or 0) // wanted)
        wanted *= nodes
    if ranks not in (None, wanted):
        raise OptionError(
            f"{ask} at ntasks_per_gpu={per_gpu} makes {wanted} ranks, not ntasks={ranks}. Leave ntasks out."
        )
    return {"ntasks": wanted, "nodes": nodes}


def _evenly(
    asks: list[Ask], ranks: int, nodes: int | None, ranks_per_node: int | None
) -> tuple[int | None, int | None, int]:
    """Returns the number of nodes, and the number of ranks and of GPUs on each."""
    needed = {ask.option for ask in asks if ask.amount}
    if needed & {"gpus", "gpus_per_task"}:
        nodes = nodes or 1  # A count per node follows from these only once the nodes are fixed.
    if "gpus_per_task" in needed:
        ranks_per_node = _divide(ranks, nodes or 1, f"gpus_per_task needs even nodes, but ntasks={ranks}")

    def per_node(ask: Ask) -> int:
        if ask.option == "gpus":
            return _divide(ask.amount, nodes or 1, f"gpus={ask.amount}")
        return ask.amount * (ranks_per_node or 1) if ask.option == "gpus_per_task" else ask.amount

    counts = set(map(per_node, asks))
    if len(counts) > 1 or len({ask.kind for ask in asks if ask.kind}) > 1:
        given = " and ".join(map(str, asks))
        raise OptionError(f"{given} disagree about the GPUs on each node. Give only one of them.")
    return nodes, ranks_per_node, counts.pop()


def _fewest_on_a_node(ask: Ask, ranks: int, nodes: int | None) -> int:
    is_one_node = 1 in (ranks, nodes)
    if ask.option == "gpus":
        return ask.amount if is_one_node else min(ask.amount, 1)
    return ask.amount * ranks if ask.option == "gpus_per_task" and is_one_node else ask.amount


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
