"""Runs one rank of one element.

    inputs/<element>.rec + function.rec -> call -> attempts/<element>.<attempt>.<rank>.rec

A lone task runs in this very process, the one that srun started, so that signals reach it on every cluster.
Packed tasks run in its children: see packing.py.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from . import context, frozen, protocol, records, shutdown
from .calling import Caller, log
from .layout import SubmissionFolder
from .protocol import Ending, Marker, RunnerSettings
from .rank_info import GPU_VARIABLES, RankInfo
from .records import DamagedRecord, Record
from .shared_disk import is_there, patiently

_SECONDS_FOR_OTHER_RANKS = 20.0
_ALLOCATION_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_NODELIST",
    "SLURM_CPUS_ON_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_MEM_PER_NODE",
    "SLURM_MEM_PER_CPU",
    *GPU_VARIABLES,
)


class Worker:
    def __init__(self, path: str) -> None:
        self.folder = SubmissionFolder(Path(path))
        self.settings = RunnerSettings.read(self.folder.runner_settings)
        self.rank_info = RankInfo.from_environment(os.environ)
        self.element = int(os.environ[protocol.ELEMENT_VARIABLE])
        attempt = os.environ.get(protocol.ATTEMPT_VARIABLE)
        self.by_hand = attempt is None
        self.attempt = self.folder.next_attempt(self.element) if attempt is None else int(attempt)
        self.outcomes = self.folder.outcomes(self.element, self.attempt, self.rank_info.rank)

    def main(self) -> NoReturn:
        if self.settings.warning_signal:
            context.listen_for_warning(self.settings.warning_signal)
        if self.settings.in_container:
            self._settle_in_container()
        faulthandler.enable()
        if self.settings.print_environment_info:
            self._print_environment_info()
        try:
            tasks = records.read_all(self.folder.input(self.element))
            self._use_frozen_code()
        except DamagedRecord as error:
            log(f"picklesubmit: cannot start element {self.element}: {error}")
            sys.exit(protocol.EXIT_SETUP_FAILED)
        try:
            status = self._run_packed(tasks) if self.settings.tasks_at_once else self._run_alone(tasks[0])
            if self.by_hand and status:
                marker = Marker(protocol.BY_HAND, status, Ending.FAILED, self.outcomes.stat().st_size)
                marker.write(self.folder.marker(self.element, self.attempt))
        except OSError as error:
            log(f"picklesubmit: cannot store the outcome: {error}")
            status = protocol.EXIT_CANNOT_WRITE
        shutdown.leave(status)

    def define_script(self, namespace: dict[str, Any]) -> None:
        """In a process that multiprocessing has spawned, stand in for importing the user's script."""
        tasks = records.read_all(self.folder.input(self.element))
        self._use_frozen_code()
        position, attempt = map(int, os.environ.get(protocol.TURN_VARIABLE, f"0 {self.attempt}").split())
        caller = Caller(self.folder, self.settings, self.rank_info, self.outcomes)
        caller.script = namespace
        caller.load(tasks[position], attempt)

    def earlier_outcomes(self, attempt: int, rank: int) -> list[Record]:
        """To miss a file would be to run its tasks again, so a folder that is away is waited for."""
        path = self.folder.outcomes(self.element, attempt, rank)

        def read_once() -> list[Record]:
            if is_there(path):
                return records.RecordReader(path).read_existing(past_damage=True)
            path.parent.stat()
            return []

        return patiently(read_once, self.folder.path)

    def _settle_in_container(self) -> None:
        from . import lifeline

        if not self.by_hand:
            logs = (self.folder.stdout, self.folder.stderr)
            lifeline.write_directly_to([name(self.element, self.rank_info.rank) for name in logs])
        lifeline.fork_task(self.settings.warning_signal)

    def _use_frozen_code(self) -> None:
        frozen.show_in_tracebacks(self.settings.sources)
        if self.settings.frozen_in is not None:
            frozen.install(frozen.Archive(self.folder.sweep.submission(self.settings.frozen_in)))

    def _restore_import_path(self) -> None:
        """Last of all, so that a user's module cannot shadow one that the runner needs."""
        sys.path[:] = dict.fromkeys([*self.settings.path_before, *sys.path, *self.settings.path_after])

    def _run_packed(self, tasks: list[Record]) -> int:
        from .packing import Packer  # A lone task has no need of it.

        self._restore_import_path()
        return Packer(self, tasks).run()

    def _run_alone(self, task: Record) -> int:
        self._restore_import_path()
        status = 0
        if self._finished_earlier():
            log(f"picklesubmit: task {task.number} has a result already; not run again")
        else:
            try:
                status = Caller(self.folder, self.settings, self.rank_info, self.outcomes).run(
                    task, self.attempt
                )
            except context.RequeueRequested:
                records.append(self.outcomes, [protocol.WANTS_REQUEUE])
                self._await_other_ranks()
                return self.settings.requeue_exit_code or protocol.EXIT_REQUEUE
        if status == 0:
            records.append(self.outcomes, [protocol.FINISHED])
        return status

    def _finished_earlier(self) -> bool:
        def has_value(attempt: int, rank: int) -> bool:
            stored = self.earlier_outcomes(attempt, rank)
            return any(record.event == "done" and record.is_intact() for record in stored)

        ranks = range(self.settings.ranks)
        return any(all(has_value(attempt, rank) for rank in ranks) for attempt in range(self.attempt))

    def _await_other_ranks(self) -> None:
        """The first rank to exit ends the rest, which may still be saving their checkpoints."""
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
        for rank in range(self.settings.ranks):
            reader = records.RecordReader(self.folder.outcomes(self.element, self.attempt, rank))
            while time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    stored = reader.read_new() if is_there(reader.path) else []
                    if any(record.event in ("requeue", "finished", "error") for record in stored):
                        break
                time.sleep(0.05)

    def _print_environment_info(self) -> None:
        import cloudpickle

        from .. import __version__

        facts = {
            "host": os.uname().nodename,
            "python": f"{sys.executable} ({sys.version.split()[0]})",
            "picklesubmit": __version__,
            "cloudpickle": cloudpickle.__version__,
            "working directory": self.settings.working_directory,
            **{name: os.environ[name] for name in _ALLOCATION_VARIABLES if name in os.environ},
        }
        print(*(f"{name}: {value}" for name, value in facts.items()), sep="\n")
