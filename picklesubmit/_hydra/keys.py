"""The keys under ``hydra.launcher``, and how they become keywords of ``submit_array``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import picklesubmit as ps

# These are keywords of submit_array, but not options, so a later batch of the sweep cannot take them.
FIRST_BATCH_ONLY = ("folder", "backend", "dry_run")


def _flags(parameters: Mapping[str, object]) -> list[str]:
    named = {f"--{name.replace('_', '-')}": value for name, value in parameters.items()}
    given = {flag: value for flag, value in named.items() if value is not False and value is not None}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]


def _same(value: Any) -> Any:
    return value


# The keys of Hydra's submitit launcher that differ from ours: our option, and how to convert the value.
_TRANSLATED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "timeout_min": ("time", _same),
    "mem_gb": ("mem", "{}G".format),
    "tasks_per_node": ("ntasks_per_node", _same),
    "signal_delay_s": ("signal_delay", _same),
    "setup": ("setup_commands", _same),
    "srun_args": ("srun_flags", _same),
    "additional_parameters": ("sbatch_flags", _flags),
}
_REFUSED = {
    "submitit_folder": "Use hydra.launcher.folder, without %j: each sweep gets a folder of its own there",
    "stderr_to_stdout": "The streams stay apart: name them with hydra.launcher.output_file and error_file",
    "max_num_timeout": "A job that times out runs again with hydra.launcher.max_time; or it can requeue "
    "itself with ps.context().requeue(), up to hydra.launcher.max_requeues times",
}

# A key that is null is not given, so that a profile's value holds.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*FIRST_BATCH_ONLY, *ps.SlurmJobKwargs.__annotations__, *_TRANSLATED, *_REFUSED)),
    "wait": True,
}


def keywords(keys: Mapping[Any, Any]) -> dict[str, Any]:
    """``keys`` has plain values. It may have keys that the user has added, which ``submit_array`` refuses."""
    given = {
        key: value for key, value in keys.items() if value is not None and key not in ("_target_", "wait")
    }
    for key, advice in _REFUSED.items():
        if given.pop(key, None):
            raise ps.OptionError(f"hydra.launcher.{key} is a key of the submitit launcher. {advice}.")
    for key, (ours, convert) in _TRANSLATED.items():
        if (value := given.pop(key, None)) in (None, {}, []):
            continue
        if ours in given:
            raise ps.OptionError(
                f"hydra.launcher.{key} and hydra.launcher.{ours} set one option. Keep {ours}, with all of it."
            )
        given[ours] = convert(value)
    return given


def in_common(jobs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The keywords that all these jobs have, with equal values."""
    first = jobs[0] if jobs else {}
    return {name: value for name, value in first.items() if all(job.get(name) == value for job in jobs)}


def beyond(common: Mapping[str, Any], job: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that turn the common keywords into those of the job."""
    return {name: job.get(name) for name in {**common, **job} if job.get(name) != common.get(name)}
