"""The many ways in which options ask for GPUs, brought to one form."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from . import pasted, values
from .keywords import GPU_OPTIONS
from .layers import Layer


class Ask(NamedTuple):
    """``option`` tells what the amount is for: the element, each rank, or else each node."""

    option: str
    kind: str | None
    amount: int

    def __str__(self) -> str:
        return f"{self.option}={f'{self.kind}:' if self.kind else ''}{self.amount}"


def by_keywords(options: Layer) -> list[Ask]:
    asks = [Ask(name, *options[name]) for name in GPU_OPTIONS if name in options]
    return asks + [_of_gres(entry) for entry in options.get("gres", ()) if is_whole(entry)]


def by_flags(options: Layer) -> list[Ask]:
    """The GPU requests in ``sbatch_flags``, which reach sbatch as they were written."""
    asks = []
    for flag in pasted.flags_of(options):
        if (option := pasted.keyword_of(flag.name)) in GPU_OPTIONS:
            with contextlib.suppress(values.Expected):  # sbatch also takes a list of types.
                asks.append(Ask(option, *values.gpus(flag.value)))
    return asks


def in_parts(options: Layer) -> list[Ask]:
    """The requests for parts of a GPU, such as shards. Each counts as one GPU on each node."""
    parts = (_of_gres(entry) for entry in options.get("gres", ()) if is_part(entry))
    return [part._replace(amount=1) for part in parts if part.amount]


def is_whole(gres_entry: str) -> bool:
    return gres_entry.partition(":")[0] == "gpu"


def is_part(gres_entry: str) -> bool:
    return gres_entry.partition(":")[0] in values.PARTS_OF_A_GPU


def of_type(gres_entry: str, kind: str) -> str:
    return f"{gres_entry.partition(':')[0]}:{kind}:{_of_gres(gres_entry).amount}"


def _of_gres(entry: str) -> Ask:
    details = entry.split(":")[1:]
    count = int(details.pop()) if details and details[-1].isdecimal() else 1
    return Ask("gres", ":".join(details) or None, count)
