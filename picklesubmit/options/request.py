"""The merged options, checked against one another and frozen."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import OptionError, warn
from . import allowances, containers, logs, pasted, shape, units
from .keywords import EITHER_OR, MEMORY_OPTIONS, PlainSbatchKwargs
from .layers import Layer
from .sbatch_flags import Flag
from .shape import Shape

ARRAY_INDEX_VARIABLE = "SLURM_ARRAY_TASK_ID"

_SIGNAL_DELAY = 90
_HANDED_ON = (
    *("account", "partition", "qos", "constraint", "exclusive", "priority", "mail_user", "mail_type"),
    *PlainSbatchKwargs.__annotations__,
)
_MAY_ASK_FOR_GPUS = ("sbatch_flags", "tres_per_task", "gpus_per_socket")
_INCOMPATIBLE = (*EITHER_OR, ("gpus_per_task", "ntasks_per_gpu"))


@dataclass(frozen=True)
class Request:
    """Everything that a submission asks for. Times are in seconds, and ``None`` is "not asked"."""

    name: str
    comment: str | None
    # The first has Slurm's conditions. The second has the folders of the sweeps that only we can wait for.
    dependency: str | None
    after_sweeps: tuple[str, ...]
    allow_failed: bool
    time_limit: int | None
    shape: Shape
    array_parallelism: int | None
    max_queued: int | None
    # Both are None unless the tasks are packed.
    workers: int | None
    tasks_at_once: int | None
    fresh_process: bool
    task_time: int | None
    # Every directive that is the same for each array of the submission and holds no path of ours.
    flags: tuple[Flag, ...]

    signal: str | None
    signal_delay: int
    may_requeue: bool
    max_requeues: int
    requeue_exit_code: int | None
    retries: int
    max_failures: int | None
    may_get_more_time: bool
    # The fields of ``ASHA``.
    prune: Layer | None

    stdout: logs.LogName | None
    stderr: logs.LogName | None
    truncate_logs: bool

    working_directory: str
    environment: tuple[tuple[str, str], ...]
    setup_commands: tuple[str, ...]
    srun_flags: tuple[str, ...]
    command_prefix: tuple[str, ...]
    command_template: tuple[str, ...]
    python_command: tuple[str, ...]
    index_variable: str
    print_environment_info: bool
    container: containers.Container | None

    # The rest come from no option. In a group, these name all the roles and give this one's number.
    roles: tuple[str, ...] = ()
    role: int = 0
    # Elements of other sweeps that must have succeeded. Each is the path of its markers, up to the attempt.
    awaited: tuple[str, ...] = ()
    # The same for packed submissions: the folder of their claims, and how many tasks must have succeeded.
    awaited_success_counts: tuple[tuple[str, int], ...] = ()
    patience_for_awaited: int = 0
    # The submissions that share ``max_failures``, since one call makes them.
    counted_together: tuple[int, ...] = ()
    # A search may halt by itself.
    is_search: bool = False

    @property
    def component(self) -> int | None:
        """The role's component in a heterogeneous job, or None unless there are two roles or more."""
        return self.role if len(self.roles) > 1 else None


def check(options: Layer) -> Shape:
    """Raises ``OptionError`` for options that cannot go together."""
    _refuse_incompatible(options)
    layout = shape.resolve(options)
    may_have_gpus = layout.gpus_per_node or any(map(options.get, _MAY_ASK_FOR_GPUS))
    if "mem_per_gpu" in options and not may_have_gpus:
        size = units.slurm_size(options["mem_per_gpu"])
        raise OptionError(f"mem_per_gpu={size!r} needs GPUs. Add gpus=, or use mem= instead.")
    _check_packing(options, layout)
    allowances.check(options)
    return layout


def build(options: Layer, home: str | None = None) -> Request:
    """Paths must be absolute by now. ``home`` is given only for another host."""
    layout = check(options)
    directory = options.get("chdir") or os.getcwd()
    delay = _signal_delay(options)
    awaited = options.get("dependency", ())
    python = options.get("python", "python3" if "container" in options else sys.executable)

    def log_name(option: str) -> logs.LogName | None:
        pattern = options.get(option)
        return logs.resolve(option, pattern, directory, layout.ranks, home) if pattern else None

    return Request(
        name=options["name"],
        comment=options.get("comment"),
        dependency=",".join(part for part in awaited if not os.path.isabs(part)) or None,
        after_sweeps=tuple(filter(os.path.isabs, awaited)),
        allow_failed=options.get("allow_failed", False),
        time_limit=options.get("time") or None,
        shape=layout,
        array_parallelism=options.get("array_parallelism"),
        max_queued=options.get("max_queued"),
        workers=options.get("workers"),
        tasks_at_once=options.get("tasks_at_once", 1) if "workers" in options else None,
        fresh_process=options.get("fresh_process", False),
        task_time=options.get("task_time") or None,
        flags=tuple(_flags(options, layout, delay)),
        signal=options.get("signal"),
        signal_delay=delay,
        may_requeue=options.get("requeue", True),
        max_requeues=options.get("max_requeues", 0),
        requeue_exit_code=options.get("requeue_on_exit_code"),
        retries=options.get("retries", 0),
        max_failures=options.get("max_failures"),
        may_get_more_time="max_time" in options,
        prune=options.get("prune"),
        stdout=log_name("output_file"),
        stderr=log_name("error_file"),
        truncate_logs=options.get("open_mode") == "truncate",
        working_directory=directory,
        environment=tuple(options.get("environment", {}).items()),
        setup_commands=tuple(options.get("setup_commands", ())),
        srun_flags=tuple(options.get("srun_flags", ())),
        command_prefix=tuple(options.get("command_prefix", ())),
        command_template=tuple(options.get("command_template", ("bash", "{script}"))),
        python_command=(*options.get("python_command_prefix", ()), python),
        index_variable=options.get("job_index_variable", ARRAY_INDEX_VARIABLE),
        print_environment_info=options.get("print_environment_info", False),
        container=containers.resolve(options),
    )


def _refuse_incompatible(options: Layer) -> None:
    for group in _INCOMPATIBLE:
        given = [f"{name}={options[name]!r}" for name in group if options.get(name, False) is not False]
        if len(given) > 1:
            raise OptionError(f"Slurm cannot combine {' and '.join(given)}. Give only one of them.")


def _check_packing(options: Layer, layout: Shape) -> None:
    if "workers" not in options:
        if options.get("tasks_at_once", 1) > 1:
            raise OptionError(f"tasks_at_once={options['tasks_at_once']} needs packed tasks. Add workers=.")
        if options.get("task_time"):
            raise OptionError(
                "task_time= needs packed tasks. Add workers=, or limit each lone task with time=."
            )
        return
    ceiling = "max_time" if "max_time" in options else "time"
    if 0 < options.get(ceiling, 0) < options.get("task_time", 0):
        raise OptionError(
            f"task_time= is longer than {ceiling}=, which limits the whole element. Raise {ceiling}=."
        )
    packed = f"workers={options['workers']}"
    if layout.ranks > 1:
        raise OptionError(
            f"{packed} cannot pack tasks that have {layout.ranks} ranks each. "
            "Leave it out; or, to run tasks side by side, use cpus_per_task= and tasks_at_once=."
        )
    # Each task's output is a slice of its element's log, which must therefore outlast a requeue.
    if options.get("open_mode") == "truncate":
        raise OptionError(f"{packed} needs logs that are appended to. Leave out open_mode='truncate'.")
    for name in ("output_file", "error_file"):
        if name in options and logs.varies_by_attempt(name, options[name]):
            raise OptionError(f"{packed} needs one log an element. Leave %N, %r, %s and %J out of {name}=.")


def _signal_delay(options: Layer) -> int:
    limit: int = options.get("time", 0)
    delay: int | None = options.get("signal_delay")
    if delay is None:
        # Slurm may be 30 s early, so a long delay would spend a short limit on nothing but the warning.
        return min(_SIGNAL_DELAY, math.ceil(limit / 4)) if limit else _SIGNAL_DELAY
    if "signal" in options and 0 < limit < delay:
        warn(
            f"signal_delay={units.human_duration(delay)} is longer than time={units.human_duration(limit)}, "
            "so every attempt is warned as soon as it starts."
        )
    return delay


def _flags(options: Layer, layout: Shape, signal_delay: int) -> Iterator[Flag]:
    # A failed dependency would otherwise leave the tasks pending for ever.
    kill_on_invalid = options.get("kill_on_invalid_dep", True if "dependency" in options else None)
    if isinstance(kill_on_invalid, bool):
        kill_on_invalid = "yes" if kill_on_invalid else "no"
    memory: Layer = {name: units.slurm_size(options[name]) for name in MEMORY_OPTIONS if name in options}
    if layout.shares_a_gpu and "mem_per_gpu" in memory:
        memory = {"mem": memory["mem_per_gpu"]}  # Slurm refuses --mem-per-gpu without a whole GPU.
    wanted: Layer = {
        "job_name": options["name"],
        "time": units.slurm_duration(options["time"]) if "time" in options else None,
        "nodes": layout.nodes,
        "ntasks": layout.ranks,
        "ntasks_per_node": layout.ranks_per_node,
        "cpus_per_task": layout.cpus_per_rank,
        **memory,
        **_resources(layout, options.get("gpu_flag", "--gres")),
        "signal": f"{options['signal']}@{signal_delay}" if "signal" in options else None,
        "requeue": options.get("requeue"),
        "no_requeue": options.get("requeue") is False,
        **{name: options.get(name) for name in _HANDED_ON},
        **{name: units.slurm_moment(options[name]) for name in ("begin", "deadline") if name in options},
        "kill_on_invalid_dep": kill_on_invalid,
    }
    for name, value in wanted.items():
        if value is not None and value is not False:
            yield Flag(name.replace("_", "-"), None if value is True else str(value))
    yield from pasted.handed_on(options)


def _resources(layout: Shape, gpu_flag: str) -> dict[str, str | None]:
    others = {"gres": ",".join(layout.other_gres) or None}
    if not layout.needs_gpu_flag:
        return others
    if gpu_flag == "--gres":
        return {"gres": layout.gres}
    kind, per_node = f"{layout.gpu_type}:" if layout.gpu_type else "", layout.gpus_per_node
    nodes = 1 if layout.ranks == 1 else layout.nodes
    # Slurm gives every node at least one out of a total, but may spread the rest unevenly.
    is_total_enough = nodes is not None and 1 in (nodes, per_node)
    return others | {
        "gpus": f"{kind}{per_node * nodes}" if nodes else None,
        "gpus_per_node": None if is_total_enough else f"{kind}{per_node}",
    }
