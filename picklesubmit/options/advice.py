"""What to say about a keyword that is not an option."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from typing import NamedTuple

from . import pasted, sbatch_flags, sbatch_names, units
from .keywords import ALIASES, MEMORY_OPTIONS, SlurmJobKwargs

_NOT_OPTIONS = ("backend", "dry_run", "folder", "resources", "resume")
# Other tools use these names, which are too unlike ours for a spelling suggestion to find.
_KNOWN_ELSEWHERE = {
    "timeout": "time",
    "time_limit": "time",
    "walltime": "time",
    "wall_clock": "time",
    "runtime": "time",
    "duration": "time",
    "memory": "mem",
    "ram": "mem",
    "mem_per_node": "mem",
    "gpu_mem": "gpu_memory",
    "vram": "gpu_memory",
    "disk": "tmp",
    "cpus": "cpus_per_task",
    "cores": "cpus_per_task",
    "queue": "partition",
    "setup": "setup_commands",
    "env": "environment",
    "srun_args": "srun_flags",
    "additional_parameters": "sbatch_flags",
    "max_workers": "array_parallelism",
    "max_num_timeout": "max_requeues",
}
_SIMILAR_ENOUGH = 0.72


class _Quantity(NamedTuple):
    """Sizes or durations. Amounts are in MiB or in seconds."""

    # By the pattern of a unit's names, its amount.
    units: dict[str, Fraction | int]
    # For each option, how to write an amount. The first is meant where a name has nothing but the unit.
    options: dict[str, Callable[[int], str | int]]


_QUANTITIES = (
    _Quantity(
        {
            "b|bytes?": Fraction(1, 2**20),
            "k|ki?b|kilobytes?": Fraction(1, 2**10),
            "m|mi?b|megs|megabytes?": 1,
            "g|gi?b|gigs|gigabytes?": 2**10,
            "t|ti?b|terabytes?": 2**20,
        },
        dict.fromkeys((*MEMORY_OPTIONS, "max_mem", "gpu_memory", "tmp", "mem_as_cpus"), units.slurm_size),
    ),
    _Quantity(
        {
            "ms|millis|milliseconds?": Fraction(1, 1000),
            "s|secs?|seconds?": 1,
            "m|mins?|minutes?": units.MINUTE,
            "h|hrs?|hours?": units.HOUR,
            "d|days?": units.DAY,
            "weeks?": 7 * units.DAY,
        },
        {
            **dict.fromkeys(("time", "max_time", "time_min", "signal_delay"), units.human_duration),
            **dict.fromkeys(("begin", "deadline"), "now+{}".format),
            "delay_boot": lambda seconds: -(-seconds // units.MINUTE),
        },
    ),
)


def on_unknown(keyword: str, value: object, shown: str) -> str:
    """``shown`` is the keyword with its value."""
    flag = keyword.replace("_", "-")
    if flag in sbatch_flags.REFUSED:
        return f"{shown} cannot be used: {sbatch_flags.REFUSED[flag]}."
    if keyword in _NOT_OPTIONS:
        return f"{shown} cannot be given here: only submit_array takes it."
    if flag in sbatch_names.NAMES and not pasted.keyword_of(flag):
        ending = "=..." if flag in sbatch_names.NEEDS_A_VALUE else ""
        return f"{shown} is not an option. Pass sbatch_flags=['--{flag}{ending}']."
    word = keyword.replace("-", "_").strip("_").lower().removeprefix("slurm_")
    for name, unit, write in _readings_with_a_unit(word):
        return f"{shown} is not an option. Did you mean {name}? {_same_amount(name, value, unit, write)}"
    close = _closest(word)
    advice = f"Did you mean {close}?" if close else f"If sbatch knows it, pass sbatch_flags=['--{flag}=...']."
    return f"{shown} is not an option. {advice}"


def _readings_with_a_unit(word: str) -> Iterator[tuple[str, Fraction | int, Callable[[int], str | int]]]:
    """Other tools put the unit in the name, so time_minutes means time and not Slurm's time_min."""
    if word.replace("_", "") == "timemin":
        return
    for quantity in _QUANTITIES:
        for pattern, unit in quantity.units.items():
            # A unit is the last word, or stands before "per". A long one needs no underscore.
            if match := re.fullmatch(
                rf"(.*?)(?:^|_|(?=[a-z]{{2}})(?!ms))(?:in_)?(?:{pattern})(_per_.*)?", word
            ):
                stem = (match[1] or next(iter(quantity.options))) + (match[2] or "")
                if name := _most_similar(stem, quantity.options):
                    yield name, unit, quantity.options[name]


def _same_amount(name: str, value: object, unit: Fraction | int, write: Callable[[int], str | int]) -> str:
    try:
        amount = math.ceil(Fraction(str(value)) * unit)
    except (ValueError, ZeroDivisionError):
        amount = -1
    if amount < 0:
        return "Put the unit in its value, as in '4G' or '90m'."
    return f"For that amount, write {name}={amount and write(amount)!r}."


def _closest(word: str) -> str | None:
    names = (*SlurmJobKwargs.__annotations__, *_NOT_OPTIONS)
    if word not in (*names, *_KNOWN_ELSEWHERE):
        in_sbatch = sbatch_names.meanings(word.replace("_", "-"))
        if len(in_sbatch) == 1 and (keyword := pasted.keyword_of(in_sbatch[0])):
            return keyword
    return _most_similar(word, names)


def _most_similar(word: str, names: Collection[str]) -> str | None:
    others = {other: name for other, name in (ALIASES | _KNOWN_ELSEWHERE).items() if name in names}
    meant = others | {name: name for name in names}
    similar = difflib.get_close_matches(word, meant, 1, _SIMILAR_ENOUGH)
    return meant[similar[0]] if similar else None
