"""helper.sh, which prepares one rank and then starts its Python."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..options.containers import Container
from ..options.logs import LogName
from ..options.request import Request
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import RunnerFolder, SubmissionFolder
from ..picklerunner.format.rank_info import GPU_VARIABLES
from . import set_up
from .assembly import Script
from .quoting import quote

_SIGNALS_PASSED_ON = ("TERM", "INT", "HUP", "USR1", "USR2")
_FOR_TORCH = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE")
_PASSED_INTO_CONTAINERS = (*GPU_VARIABLES, "OMP_NUM_THREADS", "PYTHONHASHSEED", *_FOR_TORCH)


class Interpreter(NamedTuple):
    # The minor version that made the pickles.
    version: str
    flags: Sequence[str]
    hash_seed: str
    # Whether the set-up commands may choose another Python than the request's.
    may_be_replaced: bool


def helper_command(request: Request, folder: SubmissionFolder) -> list[str]:
    """The words that start one rank."""
    script = str(folder.helper_script)
    # A word with spaces in it is shell text for something like `bash -c`.
    filled = [w.replace("{script}", quote(script) if " " in w else script) for w in request.command_template]
    return [*request.command_prefix, *filled]


def helper_script(
    request: Request, folder: SubmissionFolder, runner: RunnerFolder, local_job: str, python: Interpreter
) -> str:
    """``local_job`` stands in for Slurm's job id in the names of logs where there is no Slurm."""
    *prefix, executable = request.python_command
    # uv's environment may be copied into the sweep's folder, beside the runners.
    is_copied = Path(executable).parent.is_relative_to(runner.path.parent)
    script = Script(
        "Prepares one rank of a picklesubmit task, then starts its Python.",
        f"To run a task here and now: {request.index_variable}=0 bash helper.sh",
        prefix="picklesubmit_",
    )
    script.define(
        folder=folder.path,
        prefix=prefix,
        python=executable,
        arguments=[*python.flags, "-u", runner.entry, python.version, folder.path],
        warning=request.signal,
        signals=list(dict.fromkeys(filter(None, [*_SIGNALS_PASSED_ON, request.signal]))),
        setup_failed=protocol.EXIT_SETUP_FAILED,
    )
    script.include("rank/start.sh", index_variable=request.index_variable)
    script.include(
        "rank/logs.sh",
        stdout=list(_log_parts(request.stdout, request.name)),
        stderr=list(_log_parts(request.stderr, request.name)),
        truncates_logs=request.truncate_logs,
        local_job=local_job,
    )
    script.include(
        "rank/environment.sh",
        working_directory=request.working_directory,
        hash_seed=python.hash_seed,
        copied_venv=Path(executable).parents[1] if is_copied else None,
        ranks=request.shape.ranks,
    )
    set_up.add_environment(script, request)
    if request.setup_commands:
        script.include("rank/before_set_up.sh")
        set_up.add_commands(script, request)
    script.include("rank/after_set_up.sh")
    if python.may_be_replaced:
        script.include("rank/interpreter.sh", python_name=f"python{python.version}")
    if request.container:
        _add_container(script, request, request.container, folder)
    else:
        script.include("rank/python.sh")
    if request.container or request.setup_commands:
        script.include("rank/staying.sh")
    return script.text()


def _log_parts(name: LogName | None, job_name: str) -> Iterator[str]:
    for part in name or ():
        if isinstance(part, str):
            yield f"text:{part}"
        else:
            yield f"text:{job_name}" if part.letter == "x" else f"{part.width}{part.letter}"


def _add_container(script: Script, request: Request, container: Container, folder: SubmissionFolder) -> None:
    taken = {mount.split(":")[1] for mount in container.mounts}
    needed = dict.fromkeys([request.working_directory, str(folder.sweep.path)])
    variables = [*_PASSED_INTO_CONTAINERS, request.index_variable, *dict(request.environment)]
    script.include(
        "rank/container.sh",
        image=container.image,
        runtimes=container.runtimes,
        no_runtime=f"no container runtime was found (looked for {', '.join(container.runtimes)}). "
        "Load one in setup_commands=, or give its path as container_runtime=.",
        container_flags=container.flags,
        mounts=[*container.mounts, *(f"{path}:{path}" for path in needed if path not in {*taken, os.sep})],
        passed_in=list(dict.fromkeys(variables)),
        has_gpus=request.shape.gpus_per_node > 0,
        # Ranks must reach one another, and share memory, as they do outside.
        host_namespaces=[
            f"--{name}=host"
            for name in ("network", "ipc", "uts")
            if not any(re.match(rf"--({name}|{name[:3]})\b", flag) for flag in container.flags)
        ],
    )
