"""Runs one rank of one element.

    inputs/<element>.rec + function.rec -> call -> attempts/<element>.<attempt>.<rank>.rec

The task runs in this very process, the one that srun started, so that signals reach it on every cluster.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from . import context, pickling, protocol, records, shutdown
from .layout import SubmissionFolder
from .placement import GPU_VARIABLE, Placement
from .protocol import Ending, Fault, Marker, RunnerSettings
from .records import Chunks, DamagedRecord, Record

_LONGEST_TEXT = 50_000
_SECONDS_FOR_OTHER_RANKS = 20.0
_ALLOCATION_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_NODELIST",
    "SLURM_CPUS_ON_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_MEM_PER_NODE",
    "SLURM_MEM_PER_CPU",
    GPU_VARIABLE,
)


class Worker:
    def __init__(self, path: str) -> None:
        self.folder = SubmissionFolder(Path(path))
        self.settings = RunnerSettings.read(self.folder.runner_settings)
        self.placement = Placement.from_environment(os.environ)
        self.element = int(os.environ[protocol.ELEMENT_VARIABLE])
        attempt = os.environ.get(protocol.ATTEMPT_VARIABLE)
        self.by_hand = attempt is None
        self.attempt = self.folder.next_attempt(self.element) if attempt is None else int(attempt)
        self.outcomes = self.folder.outcomes(self.element, self.attempt, self.placement.rank)
        self.pid = os.getpid()

    def main(self) -> NoReturn:
        if self.settings.warning_signal:
            context.listen_for_warning(self.settings.warning_signal)
        faulthandler.enable()
        if self.settings.print_environment_info:
            self._print_environment_info()
        try:
            inputs = records.read_all(self.folder.input(self.element))
            os.chdir(self.settings.working_directory)
        except (DamagedRecord, OSError) as error:
            _log(f"picklesubmit: cannot start element {self.element}: {error}")
            sys.exit(protocol.EXIT_SETUP_FAILED)
        self._restore_import_path()
        try:
            status = self._run_all(inputs)
        except OSError as error:
            _log(f"picklesubmit: cannot store the outcome: {error}")
            status = protocol.EXIT_CANNOT_WRITE
        shutdown.leave(status)

    def define_script(self, namespace: dict[str, Any]) -> None:
        """In a process that multiprocessing has spawned, stand in for importing the user's script."""
        for record in records.read_all(self.folder.input(self.element)):
            self._enter(record)
            self._load_call(record, namespace)

    def _restore_import_path(self) -> None:
        sys.path[:] = dict.fromkeys([*self.settings.path_before, *sys.path, *self.settings.path_after])

    def _run_all(self, inputs: list[Record]) -> int:
        finished = self._finished_earlier()
        status = 0
        try:
            for record in inputs:
                if record.header["task"] in finished:
                    _log(f"picklesubmit: task {record.header['task']} has a result already; not run again")
                else:
                    status = self._run(record) or status
        except context.RequeueRequested:
            records.append(self.outcomes, [protocol.WANTS_REQUEUE])
            self._await_other_ranks()
            return self.settings.requeue_exit_code or protocol.EXIT_REQUEUE
        if status == 0:
            records.append(self.outcomes, [protocol.FINISHED])
        elif self.by_hand:
            marker = Marker(protocol.BY_HAND, status, Ending.FAILED, self.outcomes.stat().st_size)
            marker.write(self.folder.marker(self.element, self.attempt))
        return status

    def _run(self, record: Record) -> int:
        """Run one task and store its outcome. Returns the exit status that it calls for."""
        task = record.header["task"]
        self._store("start", task, host=os.uname().nodename)
        self._enter(record)
        fault = Fault.UNLOADABLE_INPUT
        try:
            function, args, kwargs = self._load_call(record, vars(sys.modules["__main__"]))
            fault = Fault.RAISED
            try:
                value = function(*args, **kwargs)
            finally:
                self._end_if_forked()
            fault = Fault.UNPICKLABLE_VALUE
            payload = pickling.dump(value)
            fault = Fault.UNWRITABLE
            self._store("done", task, payload, peak_memory=_peak_memory())
        except context.RequeueRequested:
            raise
        except SystemExit as error:
            if error.code is not None and error.code == self.settings.requeue_exit_code:
                raise context.RequeueRequested from None
            self._store_error(task, Fault.EXITED, error)
            return _exit_status(error) or 1
        except BaseException as error:
            missing = fault is Fault.UNLOADABLE_INPUT and isinstance(error, ImportError)
            self._store_error(task, Fault.MISSING_MODULE if missing else fault, error)
            return 1
        return 0

    def _enter(self, record: Record) -> None:
        attempt = record.header["earlier_attempts"] + self.attempt
        task, ranks = record.header["task"], self.settings.ranks
        context.enter(context.TaskContext(self.folder.sweep, task, attempt, ranks, self.placement))

    def _load_call(self, record: Record, script: dict[str, Any]) -> tuple[Callable[..., Any], Any, Any]:
        def define(obj: Any) -> None:
            # Plain pickle, as process pools use it, looks for the script's definitions in __main__.
            if obj.__module__ == "__main__" and obj.__qualname__.isidentifier():
                script[obj.__qualname__] = obj

        function = pickling.load(records.read_all(self.folder.function)[0], define)
        args, kwargs = pickling.load(record, define)
        return function, args, kwargs

    def _end_if_forked(self) -> None:
        """A child of ``os.fork`` that unwinds to here must not store an outcome as if it were the task."""
        if os.getpid() == self.pid:
            return
        error = sys.exc_info()[1]
        if error and not isinstance(error, SystemExit):
            traceback.print_exc()
        os._exit(_exit_status(error) if error else 0)

    def _store(self, event: str, task: int, payload: Chunks = (), **facts: object) -> None:
        header = {"event": event, "task": task, "time": time.time(), **facts}
        records.append(self.outcomes, records.encode(header, payload))

    def _store_error(self, task: int, fault: Fault, error: BaseException) -> None:
        below_runner = error.__traceback__ and error.__traceback__.tb_next
        text = _shorten("".join(traceback.format_exception(type(error), error, below_runner)))
        _log(text.rstrip("\n"))
        facts: dict[str, object] = {
            "fault": fault.value,
            "type": type(error).__name__,
            "summary": _shorten("".join(traceback.format_exception_only(error)).strip()),
            "traceback": text,
            "peak_memory": _peak_memory(),
        }
        payload: Chunks = ()
        if fault is Fault.RAISED:
            try:
                payload = pickling.dump(error)
            except BaseException as problem:
                facts["unpicklable"] = _shorten(repr(problem))
        self._store("error", task, payload, **facts)

    def _finished_earlier(self) -> set[int]:
        finished: set[int] = set()
        for attempt in range(self.attempt):
            paths = [self.folder.outcomes(self.element, attempt, rank) for rank in range(self.settings.ranks)]
            finished |= set.intersection(*map(_tasks_with_intact_value, paths))
        return finished

    def _await_other_ranks(self) -> None:
        """The first rank to exit ends the rest, which may still be saving their checkpoints."""
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
        for rank in range(self.settings.ranks):
            reader = records.RecordReader(self.folder.outcomes(self.element, self.attempt, rank))
            while time.monotonic() < deadline:
                if any(r.header["event"] in ("requeue", "finished", "error") for r in reader.read_new()):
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


def _tasks_with_intact_value(path: Path) -> set[int]:
    tasks = set()
    for record in records.RecordReader(path).read_new():
        if record.header["event"] == "done":
            with contextlib.suppress(DamagedRecord), record.payload():
                tasks.add(record.header["task"])
    return tasks


def _exit_status(error: BaseException) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return code % 256 if isinstance(code, int) else int(code is not None)


def _peak_memory() -> int:
    """In bytes: the larger of this process's peak and its largest child's."""
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak if sys.platform == "darwin" else peak * 1024


def _shorten(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _log(text: str) -> None:
    """The task may have replaced ``sys.stderr``, or filled the disk; neither may cost the outcome."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
