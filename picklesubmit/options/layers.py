"""One layer of keywords made normal, and layers merged."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Mapping
from typing import Any

from deepmerge.merger import Merger

from ..errors import OptionError, warn
from . import advice, checks, pasted, units, values
from .keywords import ALIASES, EITHER_OR, FEEDING_OPTIONS, GPU_OPTIONS, MEMORY_OPTIONS
from .sbatch_flags import Flag

Layer = dict[str, Any]

DEFAULTS: Layer = {"signal": "URG", "max_requeues": 5, "requeue_on_exit_code": 42}

FIXED_IN_A_GROUP: Layer = {
    "requeue": False,
    **dict.fromkeys(("workers", "tasks_at_once", "array_parallelism", "prune", *FEEDING_OPTIONS)),
    **dict.fromkeys(("max_failures", "task_time")),
}

# These decide where and how the alternatives are compared, so they cannot differ between them.
_NOT_IN_AN_ALTERNATIVE = (
    "profile",
    "host",
    "ssh_options",
    "remote_folder",
    "name",
    "dependency",
    "allow_failed",
    "prune",
    *FEEDING_OPTIONS,
)
_SUSPICIOUS_MEBIBYTES = {
    **dict.fromkeys((*MEMORY_OPTIONS, "max_mem"), 64),
    "gpu_memory": 1024,
    "mem_as_cpus": 64,
}
_MERGER = Merger([(dict, ["merge"])], ["override"], ["override"])
# A later layer's choice out of one of these replaces an earlier layer's.
_RIVALS = (GPU_OPTIONS, *EITHER_OR)


def normalise(keywords: Mapping[str, object], *, false_removes: bool = False) -> Layer:
    """Check each value, and bring names and values to their one normal form.

    A flag in ``sbatch_flags`` also sets its keyword. ``false_removes`` is for TOML, which has no ``None``.
    """
    layer: Layer = {}
    spellings: dict[str, str] = {}

    def add(options: Layer, value: object, spelling: str, *, is_flag: bool = False) -> None:
        for name in options:
            if name in spellings and not (is_flag and layer[name] == options[name]):
                raise OptionError(f"{spellings[name]} and {spelling} are the same option. Give only one.")
            spellings[name] = spelling
            if 0 < (values.as_integer(value) or 0) < _SUSPICIOUS_MEBIBYTES.get(name, 0):
                warn(f"{spelling} means {value} MiB. For gigabytes, write '{value}G'.")
        layer.update(options)

    for keyword, value in keywords.items():
        name, spelling = ALIASES.get(keyword, keyword), f"{keyword}={_shown(keyword, value)}"
        if name not in checks.CHECKS and name != "alternatives":
            raise OptionError(advice.on_unknown(keyword, value, spelling))
        try:
            if name == "alternatives":
                add({name: _alternatives(value, false_removes)}, value, spelling)
            else:
                add(checks.read(name, value), value, spelling)
        except values.Expected as expected:
            if not (false_removes and value is False):
                raise OptionError(f"{spelling} is not valid. Expected {expected}.") from None
            add({name: None}, value, spelling)
    if layer.get("sbatch_flags"):
        flags = pasted.last_of_each(layer["sbatch_flags"], layer.get("signal_delay"))
        for flag in flags:
            spelling = f"{flag} in sbatch_flags"
            try:
                add(pasted.checked_meaning(flag), flag.value, spelling, is_flag=True)
            except values.Expected as expected:
                raise OptionError(f"{spelling} is not valid. Expected {expected}.") from None
        layer["sbatch_flags"] = [flag for flag in flags if flag.name not in pasted.BECOME_KEYWORDS]
    return layer


def merge(lower: Layer, upper: Layer) -> Layer:
    """Mappings merge, lists replace and ``None`` removes."""
    # A default that a flag had replaced comes back if the flag goes.
    restored_defaults = {name: DEFAULTS[name] for name in _set_by_flags(lower) & DEFAULTS.keys()}
    return _without_none(restored_defaults | overlay(lower, upper))


def overlay(lower: Layer, upper: Layer) -> Layer:
    """Like ``merge``, but each ``None`` stays, to remove its option from a layer further down."""
    merged = copy.deepcopy(without_flags(lower) if "sbatch_flags" in upper else lower)
    chosen = {name for name, value in upper.items() if value is not None and value is not False}
    chosen.update(filter(None, (pasted.keyword_of(flag.name) for flag in pasted.flags_of(upper))))
    displaced = {name for rivals in _RIVALS if chosen.intersection(rivals) for name in rivals}
    if any(map(values.is_on_a_gpu, upper.get("gres") or ())):
        displaced.update(GPU_OPTIONS)
    elif chosen.intersection(GPU_OPTIONS):
        for layer in (merged, *(merged.get("alternatives") or ())):
            _drop_gpus_from_gres(layer)
    overruled = displaced | upper.keys()
    merged.update(dict.fromkeys(displaced))
    _drop_flags(merged, overruled)
    # An alternative beats the rest of its own layer, but not a later one.
    for entry in merged.get("alternatives") or ():
        _drop_flags(entry, overruled)
        for name in overruled & entry.keys():
            if not isinstance(upper.get(name), dict):
                del entry[name]
    result: Layer = _MERGER.merge(merged, copy.deepcopy(upper))
    return result


def without_flags(layer: Layer) -> Layer:
    """The layer without ``sbatch_flags`` and without the options that those flags set."""
    gone = {"sbatch_flags", *_set_by_flags(layer)}
    return {name: value for name, value in layer.items() if name not in gone}


def asking_for_requeues(options: Layer, *, is_count_given: bool) -> Layer:
    """An explicit ``max_requeues`` implies ``requeue=True``, since a site's default may forbid requeues."""
    if "requeue" in options:
        return options
    asking = dict(options)
    if is_count_given and options.get("max_requeues"):
        asking["requeue"] = True
    elif "alternatives" in options:
        asking["alternatives"] = [
            asking_for_requeues(entry, is_count_given=True) for entry in options["alternatives"]
        ]
    return asking


def check_for_group(layer: Layer) -> None:
    for name, value in layer.items():
        if name in (*FIXED_IN_A_GROUP, "resources") and value:
            raise OptionError(
                f"{name}={value!r} cannot be used in a group, whose roles run together. Leave it out."
            )


def readable(options: Layer) -> Layer:
    """Values in the forms that a user would write, where the normal form is not one of them."""
    shown = copy.deepcopy(options)
    for name, value in options.items():
        if name in ("time", "max_time", "task_time"):
            shown[name] = units.human_duration(value) if value else "UNLIMITED"
        elif name in (*MEMORY_OPTIONS, "max_mem", "gpu_memory"):
            shown[name] = units.slurm_size(value)
        elif name in GPU_OPTIONS:
            shown[name] = f"{value[0]}:{value[1]}" if value[0] else value[1]
        elif name == "sbatch_flags":
            shown[name] = [str(Flag(*flag)) for flag in value]
    return shown


def _alternatives(value: object, false_removes: bool) -> list[Layer] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(isinstance(entry, Mapping) for entry in value):
        raise values.Expected("a list of mappings, such as [{'gpus': 'a100:1'}, {'gpus': 'v100:2'}]")
    if any("alternatives" in entry for entry in value):  # It comes first, as they could nest without end.
        raise values.Expected("no alternatives inside them: give it beside alternatives")
    try:
        entries = [normalise(entry, false_removes=false_removes) for entry in value]
    except OptionError as error:
        raise OptionError(f"In alternatives, {error}") from None
    if misplaced := [name for name in _NOT_IN_AN_ALTERNATIVE if any(name in entry for entry in entries)]:
        raise values.Expected(f"no {misplaced[0]} inside them: give it beside alternatives")
    return entries or None


def _set_by_flags(layer: Layer) -> set[str]:
    return {name for flag in pasted.flags_of(layer) for name in pasted.meaning(flag)}


def _drop_flags(layer: Layer, overruled: set[str]) -> None:
    if flags := pasted.flags_of(layer):
        layer["sbatch_flags"] = [flag for flag in flags if overruled.isdisjoint(pasted.meaning(flag))]


def _drop_gpus_from_gres(layer: Layer) -> None:
    pasted_gres = ",".join(flag.value or "" for flag in pasted.flags_of(layer) if flag.name == "gres")
    if any(map(values.is_on_a_gpu, pasted_gres.replace("gres/", "").split(","))):
        _drop_flags(layer, {"gres"})
    if layer.get("gres"):
        layer["gres"] = [entry for entry in layer["gres"] if not values.is_on_a_gpu(entry)]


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
    try:
        return brief.repr(value)
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return "..."
