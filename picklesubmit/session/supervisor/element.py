"""One attempt at one element on this machine: what srun and the batch script do on a cluster."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time

from ...picklerunner.format import protocol, restart
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.format.protocol import Allocation, Ending, Marker
from ...picklerunner.format.rank_info import free_port, share_of, showing_only
from ...picklerunner.system import processes
from ..backends.local.config import SupervisorConfig
from ..backends.local.gpu_locks import SCOPE_VARIABLE
from ..tracking.joblog import RankExit

_SECONDS_BEFORE_KILL = 5.0


class RunningElement:
    def __init__(
        self,
        config: SupervisorConfig,
        folder: SubmissionFolder,
        element: int,
        gpus: list[str],
        time_limit: int | None,
    ) -> None:
        self.time_limit = time_limit
        self.element = element
        self.gpus = gpus
        self.attempt = folder.next_attempt(element)
        self.job = f"{config.job}_{element}"
        # Why the supervisor is ending it, as the name of a Slurm state.
        self.stopped_as: str | None = None
        self._config = config
        self._folder = folder
        self._first_failure: RankExit | None = None
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._rendezvous = (
            {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} if config.ranks > 1 else {}
        )
        self._started, self._allocation = time.monotonic(), Allocation(time.time())
        self._warned = False
        self._kill_at: float | None = None

    def start(self) -> bool:
        """Returns ``False`` if the sweep has halted. Raises ``OSError`` if nothing can be written."""
        marker = self._folder.marker(self.element, self.attempt)
        Marker(self.job, allocation=self._allocation).write(marker)
        # The marker comes first, as in launch.sh. Another supervisor may have just reached the limit.
        if not self.attempt and self._folder.halted.exists():
            Marker(self.job, 1, Ending.HALTED).write(marker)
            return False
        self._log(f"{protocol.ATTEMPT_HEADING} {self.attempt}")
        directory = self._config.working_directory
        with self._folder.job_log(self.job).open("ab") as log:
            for rank in range(self._config.ranks):
                try:
                    self._processes[rank] = subprocess.Popen(
                        self._config.command,
                        env={**os.environ, **self._variables(rank)},
                        cwd=directory if os.path.isdir(directory) else None,  # The helper will say so.
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                        preexec_fn=processes.die_with_parent,
                    )
                except OSError as error:
                    self._log(f"picklesubmit: cannot start the task: {error}")
                    self._fail(RankExit(rank, 127))
                    break
        return True

    def stop(self, state: str) -> None:
        self.stopped_as = self.stopped_as or state
        self._terminate()

    def advance(self) -> bool:
        """Reap, warn and enforce the time limit. Returns whether any rank still runs."""
        for rank, process in list(self._processes.items()):
            if (status := process.poll()) is not None:
                del self._processes[rank]
                processes.signal_group(process.pid, signal.SIGKILL)  # This ends its leftover subprocesses.
                if status:
                    self._fail(RankExit(rank, status))
        if self._processes and self.time_limit:
            self._keep_time(self.time_limit)
        if self._kill_at and time.monotonic() > self._kill_at:
            for process in self._processes.values():
                processes.signal_group(process.pid, signal.SIGKILL)
        return bool(self._processes)

    def conclude(self, earlier: list[Ending]) -> Marker:
        """The marker for this attempt. ``earlier`` has the endings of the attempts before it."""
        config = self._config
        status = self._first_failure.status if self._first_failure else 0
        status = status if status >= 0 else 128 - status  # A shell reports a signal in this way.
        attempt = restart.AttemptReport(status, *self._outcomes(), stopped=bool(self.stopped_as))
        limits = config.retries, config.max_requeues, config.may_requeue, config.requeue_exit_code
        rules = restart.Rules(bool(config.tasks_at_once), config.ranks, *limits)
        ending = restart.ending_of(attempt, earlier, rules)
        status = 0 if ending is Ending.DONE else status
        return Marker(self.job, status, ending, attempt.written, self._allocation, time.time())

    def _outcomes(self) -> tuple[int, list[bytes]]:
        written = 0
        last_lines: list[bytes] = []
        for rank in range(self._config.tasks_at_once or self._config.ranks):
            path = self._folder.outcomes(self.element, self.attempt, rank)
            with contextlib.suppress(OSError), path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - 64))
                tail = file.read()
                written += size
                last_lines += filter(tail.endswith, restart.LAST_LINES)
        return written, last_lines

    def _variables(self, rank: int) -> dict[str, str]:
        config = self._config
        ranks_by_node = [share_of(list(range(config.ranks)), n, config.nodes) for n in range(config.nodes)]
        node = next(node for node, ranks in enumerate(ranks_by_node) if rank in ranks)
        variables = {
            protocol.ELEMENT_VARIABLE: self.element,
            protocol.ATTEMPT_VARIABLE: self.attempt,
            "SLURM_ARRAY_TASK_ID": self.element,
            "SLURM_NTASKS": config.ranks,
            "SLURM_NNODES": config.nodes,
            "SLURM_PROCID": rank,
            "SLURM_NODEID": node,
            "SLURM_LOCALID": ranks_by_node[node].index(rank),
            "SLURM_STEP_NODELIST": ",".join([os.uname().nodename] * config.nodes),
            "SLURM_STEP_TASKS_PER_NODE": ",".join(str(len(ranks)) for ranks in ranks_by_node),
            **self._rendezvous,
            **({"SLURM_RESTART_COUNT": self.attempt} if self.attempt else {}),
        }
        if self.time_limit:
            variables[protocol.DEADLINE_VARIABLE] = time.time() + self.time_limit
        if self.gpus:
            variables.update(showing_only(share_of(self.gpus, node, config.nodes), os.environ))
            variables[SCOPE_VARIABLE] = self.job
        return {name: str(value) for name, value in variables.items()}

    def _keep_time(self, limit: int) -> None:
        elapsed = time.monotonic() - self._started
        # The warning is never sent at the very start, when the task has no handler for it yet.
        if (
            self._config.signal
            and not self._warned
            and elapsed >= max(limit - self._config.signal_delay, 0.5)
        ):
            self._warned = True
            for process in self._processes.values():
                process.send_signal(signal.Signals[f"SIG{self._config.signal}"])
        # A packed element keeps its own time where it can requeue, and needs a moment to wind up.
        leeway = _SECONDS_BEFORE_KILL if self._config.tasks_at_once and self._config.may_requeue else 0
        if elapsed >= limit + leeway and not self._kill_at:
            self.stop("TIMEOUT")

    def _fail(self, failure: RankExit) -> None:
        self._first_failure = self._first_failure or failure
        self._log(f"picklesubmit: {failure}")
        self._terminate()

    def _terminate(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + _SECONDS_BEFORE_KILL
            for process in self._processes.values():
                processes.signal_group(process.pid, signal.SIGTERM)

    def _log(self, line: str) -> None:
        with contextlib.suppress(OSError), self._folder.job_log(self.job).open("a") as log:
            print(line, file=log)
