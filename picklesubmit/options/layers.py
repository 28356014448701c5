"""One layer of keywords made normal, and layers merged."""

from __future__ import annotations

import copy
import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

from deepmerge.merger import Merger

from ..errors import OptionError, warn
from . import sbatch_flags, units, values
from .keywords import ALIASES, PlainSbatchKwargs, SlurmJobKwargs

Layer = dict[str, Any]

DEFAULTS: Layer = {"signal": "URG", "max_requeues": 5, "requeue_on_exit_code": 42}
MEMORY_OPTIONS = ("mem", "mem_per_cpu", "mem_per_gpu")
GPU_OPTIONS = ("gpus", "gpus_per_node", "gpus_per_task")

FIXED_IN_A_GROUP: Layer = {
    "requeue": False,
    **dict.fromkeys(("workers", "tasks_at_once", "array_parallelism")),
}

_NOT_OPTIONS = ("backend", "dry_run", "folder", "resume")
# These decide where and how the alternatives are weighed.
_NOT_IN_AN_ALTERNATIVE = (
    "alternatives",
    "profile",
    "host",
    "ssh_options",
    "remote_folder",
    "name",
    "dependency",
)
_SUSPICIOUS_MEBIBYTES = {**dict.fromkeys(MEMORY_OPTIONS, 64), "gpu_memory": 1024, "mem_as_cpus": 64}
_MERGER = Merger([(dict, ["merge"])], ["override"], ["override"])
_CHECKS: dict[str, values.Check] = {
    **dict.fromkeys(PlainSbatchKwargs.__annotations__, values.plain),
    **dict.fromkeys(("name", "account", "qos", "comment", "profile"), values.label),
    **dict.fromkeys(("partition", "mail_user"), values.comma_list),
    **dict.fromkeys(("nodes", "ntasks", "ntasks_per_node", "cpus_per_task"), values.integer(1)),
    **dict.fromkeys(("max_requeues", "retries"), values.integer(0)),
    **dict.fromkeys(("requeue", "print_environment_info", "check"), values.switch),
    **dict.fromkeys(("hold", "contiguous", "overcommit", "oversubscribe", "reboot"), values.switch),
    **dict.fromkeys(("command_prefix", "python_command_prefix"), values.words),
    **dict.fromkeys(("output_file", "error_file"), values.line),
    **dict.fromkeys(("begin", "deadline"), values.moment),
    **dict.fromkeys(MEMORY_OPTIONS, values.size),
    **dict.fromkeys(GPU_OPTIONS, values.gpus),
    **dict.fromkeys(("array_parallelism", "workers", "tasks_at_once"), values.integer(1)),
    **dict.fromkeys(("chdir", "python", "remote_folder", "container"), values.line),
    **dict.fromkeys(("preferred_partitions", "disabled_partitions"), values.names),
    **dict.fromkeys(("preferred_qos", "disabled_qos"), values.names),
    **dict.fromkeys(("srun_flags", "ssh_options", "container_flags"), values.flags),
    "command_template": values.command_template,
    "constraint": values.constraint,
    "container_mounts": values.mounts,
    "container_runtime": values.container_runtime,
    "dependency": values.dependency,
    "environment": values.environment,
    "exclusive": values.one_of(True, False, "user", "mcs", "topo"),
    "gpu_memory": values.size,
    "gpu_memory_by_type": values.sizes_by_name,
    "gpu_memory_pattern": values.pattern_with_a_group,
    "gres": values.gres,
    "host": values.host,
    "job_index_variable": values.variable_name,
    "kill_on_invalid_dep": values.one_of(True, False, "yes", "no"),
    "mail_type": values.mail_type,
    "mem_as_cpus": values.switch_or_size,
    "open_mode": values.one_of("append", "truncate"),
    "priority": values.priority,
    "requeue_on_exit_code": values.integer(2, 125),
    "sbatch_flags": sbatch_flags.parse,
    "setup_commands": values.commands,
    "signal": values.warning_signal,
    "signal_delay": values.signal_delay,
    "snapshot": values.snapshot,
    "time": values.time_limit,
    "time_min": lambda value: units.slurm_duration(values.time_limit(value)),
    "tmp": values.size,
}
# Names that other tools use, which spelling alone would not lead to ours.
_KNOWN_ELSEWHERE = {
    "timeout_min": "time",
    "timeout": "time",
    "time_limit": "time",
    "walltime": "time",
    "mem_gb": "mem",
    "memory": "mem",
    "cpus": "cpus_per_task",
    "tasks_per_node": "ntasks_per_node",
    "setup": "setup_commands",
    "env": "environment",
    "srun_args": "srun_flags",
    "no_requeue": "requeue",
    "additional_parameters": "sbatch_flags",
    "max_workers": "array_parallelism",
    "max_num_timeout": "max_requeues",
}


def normalise(keywords: Mapping[str, object], *, false_removes: bool = False) -> Layer:
    """Check each value, and bring names and values to their one normal form.

    ``false_removes`` is for TOML, which has no ``None``.
    """
    layer: Layer = {}
    spellings: dict[str, str] = {}
    checks = _CHECKS | {"alternatives": lambda value: _alternatives(value, false_removes)}

    def add(keyword: str, value: object, spelling: str) -> None:
        name = ALIASES.get(keyword, keyword)
        if name not in checks:
            raise OptionError(_unknown(keyword, value))
        if name in spellings:
            raise OptionError(f"{spellings[name]} and {spelling} are the same option. Give only one.")
        spellings[name] = spelling
        try:
            layer[name] = None if value is None else checks[name](value)
        except values.Expected as expected:
            if not (false_removes and value is False):
                raise OptionError(f"{spelling} is not valid. Expected {expected}.") from None
            layer[name] = None
        if 0 < (values.as_integer(value) or 0) < _SUSPICIOUS_MEBIBYTES.get(name, 0):
            warn(f"{spelling} means {value} MiB. For gigabytes, write '{value}G'.")

    for keyword, value in keywords.items():
        add(keyword, value, f"{keyword}={_shown(keyword, value)}")
    for flag in list(layer.get("sbatch_flags") or ()):
        keyword = flag.name.replace("-", "_")
        if flag.name in sbatch_flags.ADOPTED or ALIASES.get(keyword, keyword) in spellings:
            layer["sbatch_flags"].remove(flag)
            add(keyword, flag.value or "", f"{flag} in sbatch_flags")
    return layer


def merge(lower: Layer, upper: Layer) -> Layer:
    """Mappings merge, lists replace and ``None`` removes."""
    return _without_none(overlay(lower, upper))


def overlay(lower: Layer, upper: Layer) -> Layer:
    """Like ``merge``, but each ``None`` stays, to remove its option from a layer further down."""
    merged = copy.deepcopy(lower)
    overruled = set(upper)
    for rivals in (MEMORY_OPTIONS, GPU_OPTIONS):
        if any(upper.get(name) is not None for name in rivals):
            merged.update(dict.fromkeys(rivals))
            overruled.update(rivals)
    if any(map(_is_gpu, upper.get("gres") or ())):
        merged.update(dict.fromkeys(GPU_OPTIONS))
    elif merged.get("gres") and any(upper.get(name) for name in GPU_OPTIONS):
        merged["gres"] = [entry for entry in merged["gres"] if not _is_gpu(entry)]
    # An alternative beats the rest of its own layer, but not a later one.
    for entry in merged.get("alternatives") or ():
        for name in overruled & entry.keys():
            if not isinstance(upper.get(name), dict):
                del entry[name]
    result: Layer = _MERGER.merge(merged, copy.deepcopy(upper))
    return result


def check_for_group(layer: Layer) -> None:
    for name, value in layer.items():
        if name in FIXED_IN_A_GROUP and value:
            raise OptionError(
                f"{name}={value!r} cannot be used in a group, whose roles run together. Leave it out."
            )


def readable(options: Layer) -> Layer:
    """Values in the forms that a user would write, where the normal form is not one of them."""
    shown = copy.deepcopy(options)
    for name, value in options.items():
        if name == "time":
            shown[name] = units.human_duration(value) if value else "UNLIMITED"
        elif name in (*MEMORY_OPTIONS, "gpu_memory"):
            shown[name] = units.slurm_size(value)
        elif name in GPU_OPTIONS:
            shown[name] = f"{value[0]}:{value[1]}" if value[0] else value[1]
        elif name == "sbatch_flags":
            shown[name] = [str(sbatch_flags.Flag(*flag)) for flag in value]
    return shown


def _alternatives(value: object, false_removes: bool) -> list[Layer] | None:
    if not isinstance(value, list | tuple) or not all(isinstance(entry, Mapping) for entry in value):
        raise values.Expected("a list of mappings, such as [{'gpus': 'a100:1'}, {'gpus': 'v100:2'}]")
    try:
        entries = [normalise(entry, false_removes=false_removes) for entry in value]
    except OptionError as error:
        raise OptionError(f"In alternatives, {error}") from None
    if misplaced := [name for name in _NOT_IN_AN_ALTERNATIVE if any(name in entry for entry in entries)]:
        raise values.Expected(f"no {misplaced[0]} inside them: give it beside alternatives")
    return entries or None


def _is_gpu(gres: str) -> bool:
    return gres.partition(":")[0] == "gpu"


def _without_none(mapping: Layer) -> Layer:
    return {
        name: _without_none(value) if isinstance(value, dict) else value
        for name, value in mapping.items()
        if value is not None
    }


def _shown(keyword: str, value: object) -> str:
    if keyword == "environment" and isinstance(value, Mapping):
        return "{...}"  # It may hold secrets; the check names the variable at fault.
    if keyword == "dependency" and not isinstance(value, str | int):
        return "..."  # Showing a sweep would ask the scheduler.
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 120
    return brief.repr(value)


def _unknown(keyword: str, value: object) -> str:
    flag = keyword.replace("_", "-")
    if flag in sbatch_flags.REFUSED:
        return f"{keyword}={value!r} cannot be used: {sbatch_flags.REFUSED[flag]}."
    if keyword in _NOT_OPTIONS:
        return f"{keyword}={value!r} cannot be given here: only submit_array takes it."
    bare = keyword.lower().replace("-", "_").removeprefix("slurm_")
    names = [*SlurmJobKwargs.__annotations__, *_NOT_OPTIONS]
    close = _KNOWN_ELSEWHERE.get(bare) or next(iter(difflib.get_close_matches(bare, names, 1, 0.72)), None)
    advice = f"Did you mean {close}?" if close else f"If sbatch knows it, pass sbatch_flags=['--{flag}=...']."
    return f"{keyword}={_shown(keyword, value)} is not an option. {advice}"
