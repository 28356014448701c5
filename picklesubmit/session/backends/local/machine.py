"""This machine's cores and GPUs, and how many elements they can take at once."""

from __future__ import annotations

import os
from typing import NamedTuple

from ....errors import warn
from ....options.request import Request
from ....picklerunner.format.rank_info import gpu_variable, visible_gpus
from ...hosts import commands


class Capacity(NamedTuple):
    elements_at_once: int
    gpus: list[str]
    gpus_per_element: int


def capacity(request: Request) -> Capacity:
    """An element that asks for more than there is gets all there is, and a warning."""
    shape = request.shape
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores_wanted = shape.ranks * (shape.cpus_per_rank or 1)
    if cores_wanted > cores:
        warn(f"Each task asks for {cores_wanted} cores and this machine has {cores}. Running all the same.")
    at_once = max(
        1, min(cores // cores_wanted, request.array_parallelism or cores, request.max_queued or cores)
    )

    gpus_wanted = shape.gpus_per_node * (shape.nodes or 1)
    gpus = _gpus() if gpus_wanted else []
    if gpus_wanted > len(gpus):
        asked = "1 GPU" if gpus_wanted == 1 else f"{gpus_wanted} GPUs"
        warn(f"Each task asks for {asked} and this machine has {len(gpus)}. Running all the same.")
    return Capacity(at_once, gpus, min(gpus_wanted, len(gpus)))


def has_gpus_for(requests: list[Request]) -> bool:
    wanted = sum(request.shape.gpus_per_node * (request.shape.nodes or 1) for request in requests)
    return not wanted or wanted <= len(_gpus())


def _gpus() -> list[str]:
    if gpu_variable(os.environ) in os.environ:
        return visible_gpus(os.environ)
    reply = commands.run(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], os.environ)
    return [word for word in reply.stdout.split() if word.isdecimal()] if reply.ok else []
