"""Keeping a job off the GPUs that have too little memory, in terms that Slurm understands."""

from __future__ import annotations

import contextlib
import dataclasses

from ...errors import OptionError
from ...options import layers, units, values
from ...options.layers import GPU_OPTIONS, Layer
from . import gpu_memory
from .fitting import Need
from .inventory import Nodes


def to_gpu_memory(options: Layer, groups: list[Nodes]) -> Layer:
    """By features where they tell the nodes apart, else by the GPUs' type, else by excluding nodes."""
    need = Need(options)
    kind = need.shape.gpu_type
    within_reach = [nodes for nodes in groups if (kind in nodes.gpus if kind else nodes.gpus)]
    good = [n for n in within_reach if len(need.gpu_types(n)) == (1 if kind else len(n.gpus))]
    bad = [nodes for nodes in within_reach if nodes not in good]
    if good and not bad:
        return options
    with contextlib.suppress(values.Expected):  # Slurm cannot nest it in the user's own constraint.
        if features := _telling_features(good, bad, options):
            terms = [*filter(None, [options.get("constraint")]), "|".join(features)]
            return options | {"constraint": values.constraint(terms)}
    kinds = {each for nodes in within_reach for each in need.gpu_types(nodes)}
    if not kinds:
        size = units.slurm_size(options["gpu_memory"])
        raise OptionError(
            f"No GPU in this partition is known to have gpu_memory={size!r}. "
            "Give their sizes in gpu_memory_by_type, or try partition='auto'."
        )
    if kind or "" in kinds or (good and len(kinds) > 1):
        return _excluding(options, bad)
    # Some nodes have GPUs of several types, or one type is all that will do.
    kind = max(sorted(kinds), key=lambda each: max(nodes.gpus.get(each, 0) for nodes in within_reach))
    typed = dataclasses.replace(need.shape, gpu_type=kind)
    shape = {"nodes": typed.nodes, "ntasks": typed.ranks, "gres": (typed.gres or "").split(",")}
    too_small = [nodes for nodes in within_reach if kind in nodes.gpus and kind not in need.gpu_types(nodes)]
    return _excluding(layers.merge(options, dict.fromkeys(GPU_OPTIONS) | shape), too_small)


def _telling_features(good: list[Nodes], bad: list[Nodes], options: Layer) -> list[str]:
    """Those that state a GPU's memory, if each good node has one and no bad node has it too."""
    taken = {feature for nodes in bad for feature in nodes.features}
    own = [
        [f for f in nodes.features if gpu_memory.gigabytes_in(f, options) and f not in taken]
        for nodes in good
    ]
    return sorted({features[0] for features in own}) if all(own) else []


def _excluding(options: Layer, groups: list[Nodes]) -> Layer:
    names = sorted({name for nodes in groups for name in nodes.names})
    return (
        options | {"exclude": ",".join([*filter(None, [options.get("exclude")]), *names])}
        if names
        else options
    )
