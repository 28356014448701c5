"""Starting and watching one submission on this machine."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from .... import _script
from ....errors import SubmitError
from ....picklerunner.format import protocol
from ....picklerunner.format.layout import SweepFolder
from ....picklerunner.system.shared_disk import surely_exists
from ...hosts import commands, forks, inherited
from ...settings import settings
from ...state import ABSENT, ElementStatus
from ...store.descriptions import Manifest, Submission
from ...store.scheduler_log import Job, SchedulerLog
from ...store.shipping import PACKAGE
from ..base import Answer, Backend, StagedSubmission
from . import machine
from .config import SupervisorConfig, is_alive
from .gpu_locks import SCOPE_VARIABLE

_START_SUPERVISOR = (
    "import sys; sys.path[:] = sys.argv[1:]; from picklesubmit.session.supervisor.loop import main; main()"
)

# For each dry run that was started here, the id of the process that started it, which a fork does not share.
_dry_runs: dict[Path, int] = {}


def is_own_dry_run(sweep: SweepFolder) -> bool:
    return _dry_runs.get(sweep.path) == os.getpid()


class LocalBackend(Backend):
    def __init__(self, submission: Submission, scheduler_log: SchedulerLog) -> None:
        self._submission = submission
        self._scheduler_log = scheduler_log
        self._answer: Answer | None = None
        self._alive: bool | None = None

    def start(self, parts: Sequence[StagedSubmission]) -> None:
        group = [str(part.submission.folder.path) for part in parts if part.submission.roles]
        nodes = (",".join([os.uname().nodename] * (part.request.shape.nodes or 1)) for part in parts)
        variables = {protocol.ROLE_NODES_VARIABLE: " ".join(nodes)} if group else {}
        if slurm_job := os.environ.get("SLURM_JOB_ID"):  # Slurm may number each job's GPUs from 0.
            variables[SCOPE_VARIABLE] = slurm_job
        # Roles must run at the same time, so they share GPUs that do not go round.
        must_share = len(parts) > 1 and not machine.has_gpus_for([part.request for part in parts])
        for place, part in enumerate(parts):
            scope = {SCOPE_VARIABLE: f"{part.submission.local_job}_{place}"} if must_share else {}
            job = _supervise(part, group, variables | scope)
            (SchedulerLog(part.submission.folder) if place else self._scheduler_log).add_job(job)

    def take_back(self) -> None:
        """A supervisor ends its tasks by itself once it finds that its files are being removed."""

    def answer(self) -> Answer | None:
        return self._answer

    def ask(self, elements: Collection[int], since: float, patience: float) -> None:
        now = time.monotonic()
        alive = is_alive(self._submission.folder, settings.grace)
        if self._answer is None or alive != self._alive or self._answer.asked_at < since:
            self._alive = alive
            self._answer = Answer(now, self._supervised if alive else self._abandoned)

    def cancel(self, elements: Collection[int]) -> None:
        """The note that the caller then leaves is the request: the supervisor follows the notes."""

    def _supervised(self, element: int) -> ElementStatus:
        """The markers say whether the element waits or runs."""
        return ElementStatus("SUPERVISED", f"{self._submission.local_job}_{element}", "Resources")

    def _abandoned(self, element: int) -> ElementStatus:
        started = self._submission.folder.supervisor.exists()
        return ElementStatus(ABSENT, f"{self._submission.local_job}_{element}" if started else None)


def _supervise(part: StagedSubmission, group: list[str], variables: dict[str, str]) -> Job:
    (submission, request), shape = part, part.request.shape
    config = SupervisorConfig(
        folder=str(submission.folder.path),
        job=submission.local_job,
        elements=sorted(submission.tasks_by_element),
        command=_script.helper_command(request, submission.folder),
        ranks=shape.ranks,
        tasks_at_once=request.tasks_at_once,
        nodes=shape.nodes or 1,
        time_limit=request.time_limit,
        max_time=submission.options.get("max_time"),
        shares_machine=submission.asked_by_call is not None,
        signal=request.signal,
        signal_delay=request.signal_delay,
        may_requeue=request.may_requeue,
        max_requeues=request.max_requeues,
        requeue_exit_code=request.requeue_exit_code,
        retries=request.retries,
        max_failures=request.max_failures,
        counted_together=list(request.counted_together),
        working_directory=request.working_directory,
        after_sweeps=list(request.after_sweeps),
        allow_failed=request.allow_failed,
        waits_for_inputs=submission.waits_for_inputs,
        group=group,
        dry_run=Manifest.read(submission.folder.sweep).dry_run,
        **machine.capacity(request)._asdict(),
    )
    cores = str(shape.cpus_per_rank or 1)
    environment = inherited.environment(stays_here=True) | {"SLURM_CPUS_PER_TASK": cores, **variables}
    # macOS takes these from bash, so helper.sh gets them under other names, and puts them back.
    environment |= {f"PICKLESUBMIT_{name}": text for name, text in environment.items() if name[:5] == "DYLD_"}
    if (
        "OMP_NUM_THREADS" not in environment
    ):  # Programs in the set-up would start a thread for every core too.
        environment |= dict.fromkeys(["OMP_NUM_THREADS", protocol.THREADS_VARIABLE], cores)
    command = [sys.executable, "-c", _START_SUPERVISOR, *_supervisor_import_path()]
    if config.dry_run:
        _dry_runs[submission.folder.sweep.path] = os.getpid()
    run = _run_in_this_process_group if config.dry_run else commands.run
    reply = run(command, environment, json.dumps(config._asdict()))
    if not surely_exists(submission.folder.supervisor):
        raise SubmitError(f"The local supervisor did not start:\n{reply.words}")
    return Job(config.job, None, 0, config.elements[-1])


def _run_in_this_process_group(command: list[str], environment: dict[str, str], stdin: str) -> commands.Reply:
    """There Ctrl-C reaches it, whatever this process is doing, and we need no signal handler."""
    with tempfile.TemporaryFile() as source:
        source.write(stdin.encode())
        source.seek(0)
        with forks.start_process(
            command, env=environment, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            output, _ = process.communicate()
    return commands.Reply(process.returncode, output.decode(errors="replace"), "")


def _supervisor_import_path() -> list[str]:
    """The standard library comes first, so that a user's ``random.py`` cannot get in its way."""
    entries = [entry for entry in sys.path if isinstance(entry, str) and entry]
    return [*sorted(entries, key=lambda entry: not entry.startswith(sys.base_prefix)), str(PACKAGE.parent)]
