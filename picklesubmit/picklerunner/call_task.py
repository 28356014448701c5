"""Calling the user's function for one task, and storing its value or its error."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
import traceback
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import context, earlier_runs
from .adapters.submitit import checkpoints
from .assignment import Assignment, PruneNotes
from .dependencies import hooks, loky, recorder
from .format import events, records
from .format.protocol import Fault, node_name
from .format.records import Chunks, Record
from .metrics.reporter import Reporter
from .pickling import load_errors, pickles
from .script_state.restore import ScriptStateRestore
from .system import callers, import_hook, shared_disk
from .system.meter import Meter
from .system.shared_disk import log
from .usercode import used_files

if TYPE_CHECKING:
    from .adapters.nvml import GpuMeter
    from .search.searcher import Searcher

_LONGEST_TEXT = 50_000


class Caller:
    """Runs tasks in one process, and appends to that process's file of outcomes."""

    def __init__(self, assignment: Assignment, writer: int) -> None:
        """``writer`` is the process's rank, or in a packed element the number of its task process."""
        self._assignment = assignment
        self._folder = assignment.folder
        self._sweep = assignment.folder.sweep
        self._settings = assignment.settings
        self._rank_info = assignment.rank_info
        self._writer, self._outcomes = writer, assignment.outcomes(writer)
        self._start = -1
        self._function: Record | None = None
        self._script_state: ScriptStateRestore | None = None
        self._searcher: Searcher | None = None
        self._loader = self._new_loader()
        self.script = vars(sys.modules["__main__"])
        self._defined: set[str] = set()
        self._pid, self._host = os.getpid(), node_name()
        # A number for the type of the last error, and for the place where it was raised.
        self.kind_of_error = 0
        self._meters: list[Meter | GpuMeter] = []
        self._imports = used_files.Watch()
        self._prune_notes = PruneNotes(assignment)
        used = self._folder.used_by(assignment.element, assignment.attempt, writer)
        self._recorder = recorder.current = recorder.Recorder(
            used, self._sweep, self._settings.working_directory
        )
        callers.task_callers.add(self.run.__code__)
        hooks.install(self._recorder)
        import_hook.on_import(
            {
                checkpoints.PACKAGE: self._adapt_submitit,
                "lightning.pytorch": self._adapt_lightning,
                "pytorch_lightning": self._adapt_lightning,
                "lightning.fabric": self._adapt_lightning,
                "lightning_fabric": self._adapt_lightning,
                "optuna": self._adapt_optuna,
                loky.MODULE: functools.partial(loky.adapt, self._recorder),
            }
        )

    def record_start(self, task: Record, **facts: object) -> int:
        """Returns the record's offset in the file."""
        record = records.encode(events.START, task.number, (), time=time.time(), host=self._host, **facts)
        self._start = records.append(self._outcomes, record)
        return self._start

    def run(self, task: Record, attempt: int) -> int:
        """Call it after ``record_start``. Returns the exit status that the outcome calls for.

        Raises:
            RequeueRequested: The task wants another attempt.
            OSError: Not even an error could be stored.
        """
        fault, value = Fault.UNLOADABLE_INPUT, None
        self._begin_measuring()
        reporter = Reporter(
            self._assignment,
            self._outcomes,
            self._prune_notes,
            self._recorder.files,
            task.number,
            is_first_start=not attempt,
        )
        try:
            with contextlib.closing(reporter):
                earlier_runs.await_end(self._folder, self._settings, task.number)
                call = checkpoints.Call(*self.load(task, attempt, reporter))
                fault = Fault.RAISED
                if self._settings.is_search:
                    call = self._with_chosen_keywords(call, task.number, attempt)
                self._recorder.note_call(*call)
                try:
                    with self._resumed(call) as (function, args, kwargs):
                        value = function(*args, **kwargs)
                except SystemExit as stop:
                    from .system import exits

                    if not exits.is_success(stop):
                        raise
                finally:
                    self._end_if_forked()
                    self._recorder.end_task()
            reporter.explain_missing_metric()
            objective = self._tell_objective(value, reporter)
            fault = Fault.UNPICKLABLE_VALUE
            payload = pickles.dump(value)
            fault = Fault.UNWRITABLE
            self._recorder.log.flush()
            shared_disk.flush_logs()
            self._store(events.DONE, task.number, payload, **self._used(), **objective)
        except context.RequeueRequested:
            raise
        except SystemExit as error:
            if error.code is not None and error.code == self._settings.requeue_exit_code:
                raise context.RequeueRequested from None
            self._store_error(task.number, Fault.EXITED, error)
            return _exit_status(error) or 1
        except BaseException as error:
            fault, facts = self._diagnose(task, fault, error, value)
            self._store_error(task.number, fault, error, **facts)
            return 1
        return 0

    def load(
        self, task: Record, attempt: int, reporter: Reporter | None = None
    ) -> tuple[Callable[..., Any], Any, Any]:
        """Enters the task's context, and returns its own copies of the function and the arguments."""
        shared_disk.retry_io(lambda: os.chdir(self._assignment.directory), self._sweep.path)
        facts = task.facts
        attempt += facts.get("earlier_attempts", 0)
        # The roles of a group have their ids in Slurm's order, and their rows never move.
        index = facts.get("index", task.number) if self._settings.roles else task.number
        context.enter(
            context.TaskContext(
                self._folder, task.number, index, attempt, self._settings, self._rank_info, reporter
            )
        )
        self._recorder.begin_task(task.number, self._start)
        if self._function is None:
            self._function, *rest = records.read_all(
                self._folder.function, events.FUNCTION, events.SCRIPT_STATE, events.CHANGES
            )
            is_packed = bool(self._settings.tasks_at_once)
            self._script_state = ScriptStateRestore(rest, self._loader, is_packed=is_packed) if rest else None
        while self._defined:  # The last task's definitions hold its data.
            self.script.pop(self._defined.pop(), None)
        self._loader.forget()
        if self._script_state is None:
            return self._loader.load(self._function), *self._loader.load(task)
        call = self._script_state.load(self._function, task)
        if reporter:  # A spawned process has no reporter, and must not repeat the task's random numbers.
            self._script_state.streams.begin(
                task.number, attempt, self._rank_info.rank, self._loader.generators
            )
        return call

    def _begin_measuring(self) -> None:
        if not self._meters:
            self._describe_node()
            self._meters = [Meter()]
            if self._settings.has_gpus and (devices := os.environ.get("CUDA_VISIBLE_DEVICES")):
                from .adapters.nvml import GpuMeter

                self._meters += filter(None, [GpuMeter.start(devices)])
        for meter in self._meters:
            meter.begin_task()

    def _used(self) -> dict[str, object]:
        return {name: fact for meter in self._meters for name, fact in meter.end_task().items()}

    def _describe_node(self) -> None:
        """The first process of a submission does it, for the sweep's provenance."""
        from .. import __version__

        with contextlib.suppress(OSError):
            if not (path := self._folder.node_note).exists():
                versions = {"python": sys.version.split()[0], "picklesubmit": __version__}
                facts = {"node": self._host, "installed": self._recorder.packages.installed(), **versions}
                records.publish(path, records.encode(events.NODE, 0, (), **facts))

    def _with_chosen_keywords(self, call: checkpoints.Call, task: int, attempt: int) -> checkpoints.Call:
        from .search.searcher import Searcher  # Other tasks start faster without it.

        function, (item,), _ = call
        self._searcher = self._searcher or Searcher(self._assignment, self._outcomes, item.definition)
        return checkpoints.Call(function, (), self._searcher.begin(item, task, attempt, self._loader.load))

    def _tell_objective(self, value: object, reporter: Reporter) -> dict[str, object]:
        """Tells the search, and returns the facts by which a display ranks the task without its pickle."""
        if not (metric := self._settings.objective):
            return {}
        from .metrics import objective

        found = objective.of(metric, value, reporter)
        if self._searcher:
            self._searcher.end(found)
        return {} if found.value is None else {"objective": {metric: found.value}}

    def _resumed(self, call: checkpoints.Call) -> contextlib.AbstractContextManager[checkpoints.Call]:
        current = context.context()
        if checkpoints.checkpoint_method(call) and isinstance(current, context.TaskContext):
            return checkpoints.resumed(call, current, self._settings)
        return contextlib.nullcontext(call)

    def _adapt_submitit(self, submitit: ModuleType) -> None:
        from .adapters.submitit import environment  # It imports socket, which most tasks can do without.

        environment.adapt(submitit, self._assignment, self._writer)

    def _adapt_lightning(self, package: ModuleType) -> None:
        from .adapters.lightning import adapting

        adapting.adapt(package, self._settings)

    def _adapt_optuna(self, optuna: ModuleType) -> None:
        from .adapters import optuna as optuna_adapter

        optuna_adapter.adapt(optuna)

    def _new_loader(self) -> pickles.Loader:
        if not self._settings.tasks_at_once:
            return pickles.Loader(self._sweep, self._define)
        # A lone task loads only once, and starts faster without this.
        from .pickling.packed_loader import PackedLoader

        return PackedLoader(self._sweep, self._define)

    def _define(self, obj: Any, named_by_annotations: dict[str, Any]) -> None:
        """Plain pickle, as process pools use it, looks for the script's definitions in ``__main__``."""
        self.script.update(named_by_annotations)
        if obj.__module__ == "__main__" and obj.__qualname__.isidentifier():
            self.script[obj.__qualname__] = obj
            self._defined.add(obj.__qualname__)

    def _diagnose(
        self, task: Record, fault: Fault, error: BaseException, value: object
    ) -> tuple[Fault, dict[str, str]]:
        """The exact fault, and the facts that name the object which caused it."""
        if fault is Fault.UNPICKLABLE_VALUE:
            return fault, context.locate_unpicklable("result", value)
        from .script_state import left_behind  # Only a failure needs it.

        facts_of_script = self._script_state.facts if self._script_state and fault is Fault.RAISED else None
        if facts_of_script and (missing := left_behind.what_is_missing(error, facts_of_script)):
            return Fault.LEFT_BEHIND, missing
        if fault is not Fault.UNLOADABLE_INPUT:
            return context.mark_of(error) or (fault, {})
        facts = load_errors.locate(error, "arguments" if self._loader.failed is task else "function")
        if self._loader.failed is None:  # The task failed before any pickle was read.
            del facts["where"]
        return Fault.MISSING_MODULE if isinstance(error, ImportError) else fault, facts

    def _end_if_forked(self) -> None:
        """A child of ``os.fork`` that unwinds to here must not store an outcome as if it were the task."""
        if os.getpid() == self._pid:
            return
        error = sys.exc_info()[1]
        if error and not isinstance(error, SystemExit):
            traceback.print_exc()
        os._exit(_exit_status(error) if error else 0)

    def _store(self, event: str, task: int, payload: Chunks = (), **facts: object) -> None:
        facts |= self._imports.news()
        try:
            records.append(self._outcomes, records.encode(event, task, payload, time=time.time(), **facts))
        except BaseException:
            self._imports.forget()
            raise

    def _store_error(self, task: int, fault: Fault, error: BaseException, **known: str) -> None:
        self._recorder.is_recording = False
        if self._searcher:
            self._searcher.fail(task)
        below_runner = error.__traceback__ and error.__traceback__.tb_next
        places = [(frame.f_code.co_name, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        self.kind_of_error = zlib.crc32(ascii((type(error).__name__, places[-1:])).encode())
        text = _shorten("".join(traceback.format_exception(type(error), error, below_runner)))
        log(text.rstrip("\n"))
        facts: dict[str, object] = {
            "fault": fault.value,
            "type": type(error).__name__,
            "summary": _shorten(_summary(error)),
            "traceback": text,
            **self._used(),
            **{name: _shorten(fact) for name, fact in known.items()},
        }
        payload: Chunks = ()
        if fault is Fault.RAISED:
            try:
                payload = pickles.dump_exception(error)
            except BaseException as problem:
                facts["unpicklable"] = _shorten(repr(problem))
                facts["where"] = _shorten(context.locate_unpicklable("exception", error)["where"])
        shared_disk.flush_logs()
        self._store(events.ERROR, task, payload, **facts)


def _summary(error: BaseException) -> str:
    # A SyntaxError's usual text begins with its place, over several lines.
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error}"
    return "".join(traceback.format_exception_only(error)).strip()


def _exit_status(error: BaseException) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return code % 256 if isinstance(code, int) else int(code is not None)


def _shorten(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
