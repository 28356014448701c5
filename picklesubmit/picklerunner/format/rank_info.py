"""This rank's number, nodes and GPUs, read from the variables that srun and the local supervisor set."""

from __future__ import annotations

import errno
import itertools
import os
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from .protocol import MASTER_PORTS, ROLE_ADDRESSES_VARIABLE, ROLE_NODES_VARIABLE, THREADS_VARIABLE

T = TypeVar("T")

# AMD's HIP reads the first of these two that is set, and NVIDIA's CUDA reads only the second.
_SYNONYMS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# Slurm sets all but HIP's, or only that of the GPUs' maker: NVIDIA, AMD, Intel, or any through OpenCL.
GPU_VARIABLES = (*_SYNONYMS, "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL")


class RankInfo(NamedTuple):
    rank: int
    local_rank: int
    hostnames: list[str]
    gpus: list[str]

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> RankInfo:
        local_rank = int(environment.get("SLURM_LOCALID", 0))
        gpus = visible_gpus(environment)
        # With --gpus-per-task, Slurm shows each rank only its own.
        is_shared_out = "gpu:per_task:" in environment.get("SLURMD_TRES_BIND", "")
        return cls(
            rank=int(environment.get("SLURM_PROCID", 0)),
            local_rank=local_rank,
            hostnames=expand_hostlist(environment.get("SLURM_STEP_NODELIST", os.uname().nodename)),
            gpus=gpus if is_shared_out else share_of(gpus, local_rank, _ranks_here(environment)),
        )


def _ranks_here(environment: Mapping[str, str]) -> int:
    ranks_by_node = expand_counts(environment.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    return ranks_by_node[int(environment.get("SLURM_NODEID", 0)) % len(ranks_by_node)]


def find_roles(
    names: list[str], own_nodes: list[str], environment: Mapping[str, str]
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Each role's nodes and address. Where the variables are missing, every role gets this role's own."""
    if not names:
        return {}, {}
    nodes = [expand_hostlist(word) for word in environment.get(ROLE_NODES_VARIABLE, "").split()]
    addresses = environment.get(ROLE_ADDRESSES_VARIABLE, "").split()
    return (
        dict(zip(names, nodes or itertools.repeat(own_nodes), strict=False)),
        dict(
            zip(
                names,
                addresses or itertools.repeat(environment.get("MASTER_ADDR", "127.0.0.1")),
                strict=False,
            )
        ),
    )


def export_ranks_per_node() -> None:
    """Lightning needs this variable, which Slurm sets only for ``ntasks_per_node``. Uneven nodes get none."""
    counts = set(expand_counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")))
    if len(counts) == 1:
        os.environ["SLURM_NTASKS_PER_NODE"] = str(*counts)


def export_threads() -> None:
    """Keeps libraries from using every core of the node. OpenBLAS, MKL and BLIS heed this variable too."""
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")
    if not cpus and (on_node := os.environ.get("SLURM_CPUS_ON_NODE")):
        cpus = str(max(1, int(on_node) // _ranks_here(os.environ)))
    if cpus and not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = os.environ[THREADS_VARIABLE] = cpus


def free_port() -> int:
    import random  # Most tasks can do without these two.
    import socket

    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port := random.SystemRandom().choice(MASTER_PORTS)))
                return port
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise


def gpu_variable(environment: Mapping[str, str]) -> str:
    """The variable that lists this process's GPUs.

    An empty HIP_VISIBLE_DEVICES is skipped, as a set-up may have copied it from a variable that was not set.
    """
    names = [name for name in GPU_VARIABLES if name in environment]
    if len(names) > 1 and names[0] == "HIP_VISIBLE_DEVICES" and not environment[names[0]]:
        return names[1]
    return names[0] if names else "CUDA_VISIBLE_DEVICES"


def showing_only(gpus: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that show only ``gpus``. The others must stay as they are: AMD's drivers combine them."""
    own = gpu_variable(environment)
    synonyms = [name for name in _SYNONYMS if own in _SYNONYMS and environment.get(name)]
    return dict.fromkeys([own, *synonyms], ",".join(gpus))


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    names = environment.get(gpu_variable(environment), "").replace(" ", "").split(",")
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


def share_of(things: list[T], index: int, among: int) -> list[T]:
    """An even part of ``things``. Where there are too few to go round, neighbours get the same one."""
    start = index * len(things) // among
    return things[start : max(start + 1, (index + 1) * len(things) // among)]


def expand_counts(text: str) -> list[int]:
    """``2(x3),1`` is ``[2, 2, 2, 1]``."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def expand_hostlist(text: str) -> list[str]:
    """``a[08-10],b`` is ``["a08", "a09", "a10", "b"]``."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if bracketed % 2 else [part] for bracketed, part in enumerate(parts)]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    ]
