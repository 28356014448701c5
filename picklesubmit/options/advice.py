"""What to say about a keyword that is not an option."""

from __future__ import annotations

import difflib

from . import pasted, sbatch_flags, sbatch_names
from .keywords import SlurmJobKwargs

_NOT_OPTIONS = ("backend", "dry_run", "folder", "resources", "resume")
# Other tools use these names, which are too unlike ours for a spelling suggestion to find.
_KNOWN_ELSEWHERE = {
    "timeout_min": "time",
    "timeout": "time",
    "time_limit": "time",
    "walltime": "time",
    "wall_clock": "time",
    "runtime": "time",
    "mem_gb": "mem",
    "memory": "mem",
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
_UNITS = "s sec secs seconds min mins minute minutes h hr hrs hour hours days mb mib gb gib"
_SIMILAR_ENOUGH = 0.72


def on_unknown(keyword: str, shown: str) -> str:
    """``shown`` is the keyword with its value."""
    flag = keyword.replace("_", "-")
    if flag in sbatch_flags.REFUSED:
        return f"{shown} cannot be used: {sbatch_flags.REFUSED[flag]}."
    if keyword in _NOT_OPTIONS:
        return f"{shown} cannot be given here: only submit_array takes it."
    if flag in sbatch_names.NAMES and not pasted.keyword_of(flag):
        ending = "=..." if flag in sbatch_names.NEEDS_A_VALUE else ""
        return f"{shown} is not an option. Pass sbatch_flags=['--{flag}{ending}']."
    close = _closest(keyword.lower().replace("-", "_").strip("_").removeprefix("slurm_"))
    advice = f"Did you mean {close}?" if close else f"If sbatch knows it, pass sbatch_flags=['--{flag}=...']."
    return f"{shown} is not an option. {advice}"


def _closest(word: str) -> str | None:
    ours = {name: name for name in (*SlurmJobKwargs.__annotations__, *_NOT_OPTIONS)}
    meant = ours | _KNOWN_ELSEWHERE
    # Other tools put the unit in the name, so time_minutes means time and not Slurm's time_min.
    stem, _, ending = word.rpartition("_")
    stem = stem if ending in _UNITS.split() else word
    if exact := meant.get(word) or meant.get(stem):
        return exact
    in_sbatch = sbatch_names.meanings(word.replace("_", "-"))
    if len(in_sbatch) == 1 and (keyword := pasted.keyword_of(in_sbatch[0])):
        return keyword
    similar = difflib.get_close_matches(stem, meant, 1, _SIMILAR_ENOUGH)
    return meant[similar[0]] if similar else None
