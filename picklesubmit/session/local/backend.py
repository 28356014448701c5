"""Starting and watching one submission on this machine."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Collection
from pathlib import Path

from ... import _script
from ...errors import SubmitError
from ...options.request import Request
from .. import commands
from ..backend import Answer
from ..notes import Job, Notes
from ..settings import settings
from ..state import ABSENT, Listing
from ..stored import Submission
from . import machine
from .plan import Plan, is_alive

_START_SUPERVISOR = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.supervisor import main; main()"
)


class LocalBackend:
    def __init__(self, submission: Submission, notes: Notes) -> None:
        self._submission = submission
        self._notes = notes
        self._answer: Answer | None = None
        self._alive: bool | None = None

    def start(self, request: Request) -> None:
        submission, shape = self._submission, request.shape
        plan = Plan(
            folder=str(submission.folder.path),
            job=submission.local_job,
            elements=sorted(submission.tasks_by_element),
            command=_script.helper_command(request, submission.folder),
            ranks=shape.ranks,
            tasks_at_once=request.tasks_at_once,
            nodes=shape.nodes or 1,
            time_limit=request.time_limit,
            signal=request.signal,
            signal_delay=request.signal_delay,
            may_requeue=request.may_requeue,
            max_requeues=request.max_requeues,
            requeue_exit_code=request.requeue_exit_code,
            retries=request.retries,
            working_directory=request.working_directory,
            **machine.capacity(request)._asdict(),
        )
        cores = str(shape.cpus_per_rank or 1)
        # Numerical libraries would otherwise start a thread for every core, in every task.
        environment = {
            "OMP_NUM_THREADS": cores,
            **commands.environment_outside_job(),
            "SLURM_CPUS_PER_TASK": cores,
        }
        command = [sys.executable, "-c", _START_SUPERVISOR, *_supervisor_import_path()]
        reply = commands.run(command, environment, stdin=json.dumps(plan._asdict()))
        if not submission.folder.supervisor.exists():
            raise SubmitError(f"The local supervisor did not start, so nothing runs:\n{reply.words}")
        self._notes.add_job(Job(plan.job, None, 0, plan.elements[-1]))

    def answer(self) -> Answer | None:
        return self._answer

    def ask(self, elements: Collection[int], since: float, patience: float) -> None:
        now = time.monotonic()
        alive = is_alive(self._submission.folder, settings.grace)
        if self._answer is None or alive != self._alive or self._answer.asked_at < since:
            self._alive = alive
            self._answer = Answer(now, self._in_hand if alive else self._abandoned)

    def cancel(self, elements: Collection[int]) -> None:
        """The note that the caller then leaves is the request: the supervisor follows the notes."""

    def _in_hand(self, element: int) -> Listing:
        """The markers say whether the element waits or runs."""
        return Listing("SUPERVISED", f"{self._submission.local_job}_{element}", "Resources")

    def _abandoned(self, element: int) -> Listing:
        started = self._submission.folder.supervisor.exists()
        return Listing(ABSENT, f"{self._submission.local_job}_{element}" if started else None)


def _supervisor_import_path() -> list[str]:
    """Ours, with the standard library first, so that a user's ``random.py`` cannot get in its way."""
    package_parent = str(Path(_script.__file__).parents[1])
    entries = [entry for entry in sys.path if isinstance(entry, str) and entry]
    return [*sorted(entries, key=lambda entry: not entry.startswith(sys.base_prefix)), package_parent]
