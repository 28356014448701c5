"""Keeping a job off the GPUs that have too little memory, in terms that Slurm understands."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection

from ...errors import OptionError
from ...options import layers, units, values
from ...options.keywords import GPU_OPTIONS
from ...options.layers import Layer
from ..scheduler.inventory import Nodes
from . import gpu_memory
from .fitting import Need, has_gres


def to_gpu_memory(options: Layer, groups: list[Nodes], gres_types: Collection[str] = ()) -> Layer:
    """Narrows the request by the site's GRES, else by features, else by GPU type, else by excluding nodes.

    ``gres_types`` has the names of the GRES that Slurm accepts in a request.
    """
    need = Need(options)
    kind = need.shape.gpu_type
    within_reach = [nodes for nodes in groups if (kind in nodes.gpus if kind else nodes.gpus)]
    good = [n for n in within_reach if len(need.gpu_types(n)) == (1 if kind else len(n.gpus))]
    bad = [nodes for nodes in within_reach if nodes not in good]
    if entry := _telling_gres(good, bad, need, gres_types):
        return options | {"gres": [*options.get("gres", ()), entry]}
    if good and not bad:
        return options
    with contextlib.suppress(values.Expected):  # Slurm cannot nest it in the user's own constraint.
        if features := _telling_features(good, bad, options):
            terms = [*filter(None, [options.get("constraint")]), "|".join(features)]
            return options | {"constraint": values.constraint(terms)}
    kinds = {gpu_type for nodes in within_reach for gpu_type in need.gpu_types(nodes)}
    if not kinds:
        size = units.slurm_size(options["gpu_memory"])
        raise OptionError(
            f"No GPU in this partition is known to have gpu_memory={size!r}. "
            "Give their sizes in gpu_memory_by_type, or try partition='auto'."
        )
    if kind or "" in kinds or (good and len(kinds) > 1):
        return _excluding(options, bad)
    # Some nodes have GPUs of several types, or one type is all that will do.
    kind = max(sorted(kinds), key=lambda gpu_type: max(nodes.gpus.get(gpu_type, 0) for nodes in within_reach))
    typed = dataclasses.replace(need.shape, gpu_type=kind)
    shape = {"nodes": typed.nodes, "ntasks": typed.ranks, "gres": (typed.gres or "").split(",")}
    too_small = [nodes for nodes in within_reach if kind in nodes.gpus and kind not in need.gpu_types(nodes)]
    return _excluding(layers.merge(options, dict.fromkeys(GPU_OPTIONS) | shape), too_small)


def _telling_gres(good: list[Nodes], bad: list[Nodes], need: Need, gres_types: Collection[str]) -> str | None:
    """The request for a GRES that states a GPU's memory, if each good node meets it and no bad node does."""
    stated = (gpu_memory.published(nodes, kind) for nodes in good for kind in need.gpu_types(nodes))
    gres = next(filter(None, stated), None)
    taken = {entry.partition(":")[0] for entry in need.shape.other_gres}
    if not gres or gres.name not in gres_types or gres.name in taken:
        return None
    size = need.options["gpu_memory"]
    entry = f"{gres.name}:{units.slurm_size(size) if gres.unit == 1 else -(-(size << 20) // gres.unit)}"
    is_telling = all(has_gres(nodes, entry) for nodes in good) and not any(has_gres(n, entry) for n in bad)
    return entry if is_telling else None


def _telling_features(good: list[Nodes], bad: list[Nodes], options: Layer) -> list[str]:
    """The features that state a GPU's memory, if each good node has one that no bad node has."""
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
