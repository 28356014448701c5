"""Which check each option's value must pass."""

from __future__ import annotations

from typing import Any

from . import pruning, sbatch_flags, units, values
from .keywords import GPU_OPTIONS, MEMORY_OPTIONS, PlainSbatchKwargs

CHECKS: dict[str, values.Check] = {
    **dict.fromkeys(PlainSbatchKwargs.__annotations__, values.plain),
    **dict.fromkeys(("name", "account", "qos", "comment", "profile"), values.label),
    **dict.fromkeys(("partition", "mail_user"), values.comma_list),
    **dict.fromkeys(("nodes", "ntasks", "cpus_per_task"), values.integer(1)),
    **dict.fromkeys(("ntasks_per_node", "ntasks_per_gpu"), values.integer(1)),
    **dict.fromkeys(("max_requeues", "retries"), values.integer(0)),
    **dict.fromkeys(("requeue", "print_environment_info", "check", "fresh_process"), values.switch),
    "allow_failed": values.switch,
    **dict.fromkeys(("hold", "contiguous", "overcommit", "oversubscribe", "reboot"), values.switch),
    **dict.fromkeys(("command_prefix", "python_command_prefix"), values.words),
    **dict.fromkeys(("output_file", "error_file"), values.line),
    **dict.fromkeys(("begin", "deadline"), values.moment),
    **dict.fromkeys((*MEMORY_OPTIONS, "max_mem"), values.size),
    **dict.fromkeys(GPU_OPTIONS, values.gpus),
    **dict.fromkeys(("array_parallelism", "max_queued", "workers", "max_failures"), values.integer(1)),
    # Each is a process on one node, with files of its own that every client looks for.
    "tasks_at_once": values.integer(1, 10_000),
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
    "gpu_flag": values.gpu_flag,
    "gpu_memory": values.size,
    "gpu_memory_by_type": values.sizes_by_name,
    "gpu_memory_pattern": values.pattern_with_a_group,
    "gres": values.gres,
    "host": values.host,
    "job_index_variable": values.variable_name,
    "keeper_flags": lambda value: [str(flag) for flag in sbatch_flags.parse(value)],
    "kill_on_invalid_dep": values.one_of(True, False, "yes", "no"),
    "mail_type": values.mail_type,
    "max_time": values.time_limit,
    "mem_as_cpus": values.switch_or_size,
    "open_mode": values.one_of("append", "truncate"),
    "priority": values.priority,
    "prune": pruning.rule,
    "requeue_on_exit_code": values.integer(2, 125),
    "sbatch_flags": sbatch_flags.parse,
    "setup_commands": values.commands,
    "signal": values.warning_signal,
    "signal_delay": values.signal_delay,
    "snapshot": values.snapshot,
    "task_time": values.time_limit,
    "time": values.time_limit,
    "time_min": lambda value: units.slurm_duration(values.time_limit(value)),
    "tmp": values.size,
}


def read(name: str, value: object) -> dict[str, Any]:
    """The options that one keyword sets, in their normal form. Raises ``values.Expected``."""
    if name == "signal" and isinstance(value, str):
        # B: is for a program that the batch script starts by itself. Here the task is that program.
        which, has_delay, delay = values.without_batch_prefix(value).partition("@")
        signal = {name: values.warning_signal(which)}
        return signal | {"signal_delay": values.signal_delay(delay)} if has_delay else signal
    return {name: None if value is None else CHECKS[name](value)}
