"""The runner's main program, which runs one rank of one element.

    inputs/<element>.rec + function.rec -> call -> attempts/<element>.<attempt>.<rank>.rec

A lone task runs in this very process, the one that gets srun's signals on every cluster.
Packed tasks run in its children: see packed/packer.py.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from . import context, shutdown
from .assignment import Assignment, NotedTasks
from .call_task import Caller
from .format import events, protocol, records
from .format.layout import SubmissionFolder
from .format.packed_inputs import PackedInputs
from .format.protocol import Ending, Marker
from .format.rank_info import GPU_VARIABLES, export_ranks_per_node, export_threads
from .format.records import DamagedRecord, Record
from .system.shared_disk import is_there, log
from .usercode import frozen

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


def _refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    """pdb would read the end of its input, and fail with a bare ``BdbQuit``."""
    raise RuntimeError(
        "breakpoint() needs a terminal, and a task has none. Call task.debug(), which makes this call in "
        "your own process and stops there."
    )


class Worker:
    def __init__(self, path: str) -> None:
        self._assignment = assignment = Assignment.from_environment(SubmissionFolder(Path(path)))
        self._folder, self._settings = assignment.folder, assignment.settings
        self._outcomes = assignment.outcomes(assignment.rank_info.rank)

    def main(self) -> NoReturn:
        assignment, settings = self._assignment, self._settings
        if settings.warning_signal:
            context.listen_for_warning(settings.warning_signal)
        if settings.in_container:
            self._set_up_in_container()
        if os.environ.pop(protocol.HELPER_STAYS_VARIABLE, None):
            from .system import processes  # It imports ctypes, which most tasks can do without.

            processes.die_with_parent()
        export_threads()
        if settings.ranks > 1:
            export_ranks_per_node()
        faulthandler.enable()
        if not (assignment.by_hand or os.environ.get("PYTHONBREAKPOINT")):
            sys.breakpointhook = _refuse_breakpoint
        if settings.print_environment_info:
            with contextlib.suppress(OSError):  # The disk may be full for a moment.
                self._print_environment_info()
        try:
            inputs = self._read_tasks_and_code()
        except DamagedRecord as error:
            log(f"picklesubmit: cannot start element {assignment.element}: {error}")
            sys.exit(protocol.EXIT_SETUP_FAILED)
        try:
            is_packed = settings.tasks_at_once
            status = self._run_packed(inputs) if is_packed else self._run_alone(inputs[assignment.element][0])
            if assignment.by_hand and status:
                marker = Marker(protocol.BY_HAND, status, Ending.FAILED, self._outcomes.stat().st_size)
                marker.write(self._folder.marker(assignment.element, assignment.attempt))
        except OSError as error:
            log(f"picklesubmit: cannot store the outcome: {error}")
            status = protocol.EXIT_CANNOT_WRITE
        if settings.tasks_at_once:
            shutdown.leave(status)
        tell = functools.partial(shutdown.note, self._outcomes, inputs[assignment.element][0].number)
        shutdown.leave(status, tell, has_returned=not status)

    def define_script(self, namespace: dict[str, Any]) -> None:
        """In a process that multiprocessing has spawned, stand in for importing the user's script."""
        inputs, assignment = self._read_tasks_and_code(), self._assignment
        alone = f"{assignment.element} 0 {assignment.attempt} {assignment.rank_info.rank}"
        input_file, position, attempt, writer = map(
            int, os.environ.get(protocol.CURRENT_TASK_VARIABLE, alone).split()
        )
        caller = Caller(assignment, writer)
        caller.script = namespace
        caller.load(inputs[input_file][position], attempt)

    def _set_up_in_container(self) -> None:
        from .system import container_init

        if not self._assignment.by_hand:
            where = self._assignment.element, self._assignment.rank_info.rank
            container_init.write_directly_to([self._folder.stdout(*where), self._folder.stderr(*where)])
        container_init.fork_task(self._settings.warning_signal)

    def _read_tasks_and_code(self) -> PackedInputs:
        """Reads the element's own tasks, and makes imports and tracebacks use the frozen code."""
        inputs = PackedInputs(self._folder)
        if not self._assignment.rerun:
            inputs.read(self._assignment.element)
        frozen.show_in_tracebacks(self._settings.sources)
        if self._settings.frozen_in is not None:
            frozen.install(frozen.Archive(self._folder.sweep.submission(self._settings.frozen_in)))
        return inputs

    def _restore_import_path(self) -> None:
        """Call this after the runner's last import, so that a user's module cannot shadow what it needs."""
        settings = self._settings
        before, last = settings.path_before[::-1], settings.path_last or []
        for entry in filter(before.__contains__, last):
            before.remove(entry)  # Only once, since the script's own folder may be on PYTHONPATH too.
        sys.path[:] = dict.fromkeys([*before[::-1], *sys.path, *last, *settings.path_after])

    def _run_packed(self, inputs: PackedInputs) -> int:
        from .packed.packer import Packer  # Imported here so that a lone task starts faster.

        self._restore_import_path()
        return Packer(self._assignment, inputs).run()

    def _run_alone(self, task: Record) -> int:
        self._restore_import_path()
        status = 0
        if self._finished_earlier():
            log(f"picklesubmit: task {task.number} has a result already; not run again")
        else:
            self._exit_if_cancelled(task.number)
            caller = Caller(self._assignment, self._assignment.rank_info.rank)
            caller.record_start(task)
            try:
                status = caller.run(task, self._assignment.attempt)
            except context.RequeueRequested:
                records.append(self._outcomes, [protocol.WANTS_REQUEUE])
                self._await_other_ranks()
                return self._settings.requeue_exit_code or protocol.EXIT_REQUEUE
        if status == 0:
            records.append(self._outcomes, [protocol.FINISHED])
        return status

    def _exit_if_cancelled(self, task: int) -> None:
        """Writes no outcome and avoids the requeue code, so that the launcher starts no further attempt."""
        if task in NotedTasks(self._folder, events.CANCEL).tasks:
            log(f"picklesubmit: task {task} was withdrawn from this job; not run")
            status = protocol.EXIT_SETUP_FAILED
            sys.exit(1 if status == self._settings.requeue_exit_code else status)

    def _finished_earlier(self) -> bool:
        def has_value(attempt: int, rank: int) -> bool:
            stored = self._assignment.earlier_outcomes(self._assignment.element, attempt, rank)
            return any(record.event == events.DONE and record.is_intact() for record in stored)

        # Slurm may start a job twice, so an attempt with a higher number may have finished first.
        own = self._assignment.attempt
        attempts = {
            *range(own),
            *range(own + 1, self._folder.next_attempt(self._assignment.element, own + 1)),
        }
        ranks = range(self._settings.ranks)
        return any(all(has_value(attempt, rank) for rank in ranks) for attempt in attempts)

    def _await_other_ranks(self) -> None:
        """The first rank to exit ends the rest, which may still be saving their checkpoints."""
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
        for rank in range(self._settings.ranks):
            reader = records.RecordReader(self._assignment.outcomes(rank))
            while time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    stored = reader.read_new() if is_there(reader.path) else []
                    if any(
                        record.event in (events.REQUEUE, events.FINISHED, events.ERROR) for record in stored
                    ):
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
            "working directory": self._assignment.directory,
            **{name: os.environ[name] for name in _ALLOCATION_VARIABLES if name in os.environ},
        }
        print(*(f"{name}: {value}" for name, value in facts.items()), sep="\n")
