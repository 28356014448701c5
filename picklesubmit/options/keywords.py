"""Every option's name and type. docs/reference/options.md gives the rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from os import PathLike
from pathlib import Path
from signal import Signals
from typing import Literal, Protocol

from typing_extensions import TypedDict

from .pruning import ASHA

Duration = timedelta | int | str | None
Size = int | str | None
Gpus = int | str | None
Words = str | Sequence[str] | None
PathName = str | PathLike[str] | None
Text = str | None
Count = int | None
Switch = bool | None


class SweepLike(Protocol):
    """A ``Sweep``, which this layer does not import."""

    @property
    def folder(self) -> Path: ...
    @property
    def job_ids(self) -> list[str]: ...


class PlainSbatchKwargs(TypedDict, total=False):
    """sbatch's long options that are handed on as they are. ``True`` is a bare flag."""

    acctg_freq: int | Text
    batch: Text
    bb: Text
    bbf: PathName
    begin: datetime | timedelta | Text
    cluster_constraint: Words
    clusters: Words
    contiguous: Switch
    core_spec: Count
    cores_per_socket: Count
    cpu_freq: int | Text
    cpus_per_gpu: Count
    deadline: datetime | timedelta | Text
    delay_boot: Count
    distribution: Text
    exclude: Words
    export: Words
    export_file: PathName
    extra: Text
    extra_node_info: Text
    get_user_env: bool | Text
    gid: int | Text
    gpu_bind: Text
    gpu_freq: Text
    gpus_per_socket: Gpus
    gres_flags: Words
    hint: Text
    hold: Switch
    ignore_pbs: Switch
    input: PathName
    kill_on_invalid_dep: bool | Literal["yes", "no"] | None
    licenses: Words
    mcs_label: Text
    mem_bind: Text
    mincpus: Count
    network: Text
    nice: int | None
    no_kill: bool | Text
    nodefile: PathName
    nodelist: Words
    ntasks_per_core: Count
    ntasks_per_gpu: Count
    ntasks_per_socket: Count
    oom_kill_step: Count
    overcommit: Switch
    oversubscribe: Switch
    power: Words
    prefer: Text
    propagate: bool | Words
    reboot: Switch
    reservation: Words
    resv_ports: Count
    segment: Count
    sockets_per_node: Count
    spread_job: Switch
    stepmgr: Switch
    switches: int | Text
    thread_spec: Count
    threads_per_core: Count
    time_min: Duration
    tmp: Size
    tres_bind: Text
    tres_per_task: Words
    use_min_nodes: Switch
    verbose: Switch
    wait_all_nodes: Count
    wckey: Text


class SlurmJobKwargs(PlainSbatchKwargs, total=False):
    """The options of ``submit_array``. Each is per element, and ``None`` removes it."""

    profile: Text

    # Placement
    name: Text
    job_name: Text
    account: Text
    partition: Words
    qos: Text
    constraint: Words
    exclusive: bool | Literal["user", "mcs", "topo"] | None
    dependency: Text | SweepLike | Sequence[str | SweepLike]
    allow_failed: Switch
    priority: int | Literal["TOP"] | None
    comment: Text

    # Placement by requirement
    check: Switch
    alternatives: Sequence[SlurmJobKwargs] | None
    gpu_memory: Size
    gpu_memory_by_type: Mapping[str, Size] | None
    gpu_memory_pattern: Text
    preferred_partitions: Words
    disabled_partitions: Words
    preferred_qos: Words
    disabled_qos: Words
    mem_as_cpus: bool | Size

    time: Duration
    max_time: Duration
    task_time: Duration

    # Memory
    mem: Size
    mem_per_cpu: Size
    mem_per_gpu: Size
    memory_mb: Size
    memory_per_cpu_mb: Size
    memory_per_gpu_mb: Size
    max_mem: Size

    # Shape
    nodes: Count
    ntasks: Count
    ntasks_per_node: Count
    cpus_per_task: Count

    # GPUs
    gpus: Gpus
    gpus_per_node: Gpus
    gpus_per_task: Gpus
    gres: int | Words
    gpu_flag: Literal["--gres", "--gpus"] | None

    # The warning before the time limit
    signal: Signals | int | Text
    signal_delay: Duration

    # Logs
    output_file: PathName
    error_file: PathName
    output: PathName
    error: PathName
    open_mode: Literal["append", "truncate"] | None

    # Mail
    mail_user: Words
    mail_type: Words

    # Restarts
    requeue: Switch
    max_requeues: Count
    requeue_on_exit_code: Count
    retries: Count
    max_failures: Count

    # Array
    array_parallelism: Count
    max_queued: Count
    keeper_flags: Words
    workers: Count
    tasks_at_once: Count
    fresh_process: Switch

    # Early stopping
    prune: ASHA | Mapping[str, str | int] | None

    # Script
    environment: Mapping[str, str | int | float | PathLike[str] | None] | None
    setup_commands: Words
    srun_flags: Words
    command_prefix: Words
    command_template: Words
    python: PathName
    python_command_prefix: Words
    job_index_variable: Text
    print_environment_info: Switch
    chdir: PathName
    snapshot: bool | PathName | Sequence[str | PathLike[str]]
    sbatch_flags: Words

    # SSH
    host: Text
    remote_folder: PathName
    ssh_options: Words

    # Containers
    container: PathName
    container_runtime: PathName
    container_mounts: PathName | Sequence[str | PathLike[str]]
    container_flags: Words


MEMORY_OPTIONS = ("mem", "mem_per_cpu", "mem_per_gpu")
# With any of these, a sweep goes on queueing jobs after it has been submitted.
FEEDING_OPTIONS = ("max_queued", "max_mem", "max_time")
GPU_OPTIONS = ("gpus", "gpus_per_node", "gpus_per_task")
# Ways of saying one thing, of which Slurm takes only one at a time.
EITHER_OR = (
    MEMORY_OPTIONS,
    ("exclusive", "oversubscribe"),
    ("cpus_per_task", "cpus_per_gpu"),
    ("core_spec", "thread_spec"),
    ("ntasks_per_node", "ntasks_per_gpu"),
)
ALIASES = {
    "job_name": "name",
    "memory_mb": "mem",
    "memory_per_cpu_mb": "mem_per_cpu",
    "memory_per_gpu_mb": "mem_per_gpu",
    "output": "output_file",
    "error": "error_file",
}
