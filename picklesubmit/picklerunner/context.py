"""What a running task can know and do: ``picklesubmit.context()``."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
from pathlib import Path
from typing import Any

from .format import events, records
from .format.layout import SubmissionFolder, WorkFolder
from .format.protocol import WARNED_VARIABLE, Fault, RunnerSettings
from .format.rank_info import RankInfo, find_roles, visible_gpus
from .metrics.checks import checked_step, checked_values
from .metrics.reporter import Reporter, explain_child
from .pickling import load_errors, pickles
from .system.shared_disk import exists, is_there, log, retry_io

_MARK = "_picklesubmit_fault"


class RequeueRequested(BaseException):
    """Unwinds the task. It is not an ``Exception``, so that ``except Exception`` lets it pass."""


class Context:
    """A task's view of itself. Outside a task it is a stand-in that keeps nothing and never requeues.

    Attributes:
        index: A number that no other task of the sweep has: its row, unless a resume has moved the rows.
        attempt: How many attempts at this task came before this one.
        rank: This process's number among the task's processes.
        local_rank: Its number among those on its node.
        world_size: How many processes the task has.
        hostnames: The task's nodes.
        gpus: This rank's share of the entries in ``CUDA_VISIBLE_DEVICES``, or in another maker's variable.
        role: In a group, the name of this task's role.
        roles: In a group, the nodes of each role.
        addresses: In a group, the network address of each role's first node.
    """

    _task = 0

    def __init__(self) -> None:
        self.index = 0
        self.attempt = 0
        self.rank = 0
        self.local_rank = 0
        self.world_size = 1
        self.hostnames = [os.uname().nodename if hasattr(os, "uname") else "localhost"]  # Windows lacks it.
        self.gpus = visible_gpus(os.environ)
        self.role: str | None = None
        self.roles: dict[str, list[str]] = {}
        self.addresses: dict[str, str] = {}
        self._scratch: Path | None = None

    @property
    def id(self) -> int:
        """The same number as ``task.id``. No resume changes it, or gives it to another task."""
        return self._task

    @property
    def pruned(self) -> bool:
        """Whether the task should stop, by ``prune=`` or ``sweep.prune``.

        It becomes true at the same read in all ranks, so every rank must read it equally often.
        """
        return False

    def report(self, /, step: int | None = None, **metrics: Any) -> None:
        """Store numbers for ``sweep.history()``, ``plot`` and ``best``. Only those of rank 0 count.

        Without ``step``, reports are numbered from 1, or on from the checkpoint that the attempt has loaded.

        Raises:
            TypeError: A value is not a number.
        """
        self._store_report(checked_step(step), checked_values(metrics))

    def _store_report(self, step: int | None, values: dict[str, float]) -> None:
        pass

    @property
    def stop_requested(self) -> bool:
        """Whether the warning signal has come: the time limit, or a preemption, is near."""
        return _warned

    @property
    def workdir(self) -> Path:
        """A folder of the task's own, shared by its ranks and kept across attempts."""
        if self._scratch is None:
            import shutil  # These are imported late because a real task needs neither.
            import tempfile

            self._scratch = Path(tempfile.mkdtemp(prefix="picklesubmit-"))
            atexit.register(shutil.rmtree, self._scratch, ignore_errors=True)
        return self._scratch

    def save_checkpoint(self, obj: object) -> None:
        """Store ``obj`` for later attempts. It replaces this rank's last checkpoint in one step."""

    def load_checkpoint(self, default: Any = None) -> Any:
        """This rank's last checkpoint, else rank 0's, else ``default``."""
        return default

    def requeue(self) -> None:
        """End this attempt and queue the task again. Save a checkpoint first."""


class TaskContext(Context):
    # This is None in a process that the task has spawned, and in a context that has been pickled.
    _reporter: Reporter | None = None
    # A context that an earlier release has pickled lacks these too.
    _submission = _afresh_since = 0

    def __init__(
        self,
        folder: SubmissionFolder,
        task: int,
        index: int,
        attempt: int,
        settings: RunnerSettings,
        rank_info: RankInfo,
        reporter: Reporter | None,
    ) -> None:
        self.index = index
        self._task = task
        self.attempt = attempt
        self.world_size = settings.ranks
        self.rank, self.local_rank, self.hostnames, self.gpus = rank_info
        self.role = settings.roles[task] if settings.roles else None
        self.roles, self.addresses = find_roles(settings.roles, self.hostnames, os.environ)
        self._sweep, self._submission = folder.sweep, folder.number
        self._afresh_since = (settings.afresh_since or {}).get(str(task), 0)
        self._reporter = reporter

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reporter": None}

    @property
    def pruned(self) -> bool:
        if self._reporter is None:
            explain_child()
        return self._reporter is not None and self._reporter.is_pruned()

    def _store_report(self, step: int | None, values: dict[str, float]) -> None:
        if self._reporter:
            self._reporter.report(step, values)
        else:
            explain_child()

    @property
    def _work(self) -> WorkFolder:
        return self._sweep.workdir(self._task, self._afresh_since)

    @property
    def workdir(self) -> Path:
        path = self._work.path
        # The folders are made one by one, so that a deleted sweep's folder is not created again.
        for folder in (path.parent, path):
            retry_io(functools.partial(folder.mkdir, exist_ok=True), self._sweep.path)
        return path

    def save_checkpoint(self, obj: object) -> None:
        self.save_pickle(self._work.checkpoint(self.rank), obj)

    def save_pickle(self, path: Path, obj: object) -> None:
        """Saves ``obj`` at ``path`` in the workdir, unless a later attempt has already saved there."""
        path = self.workdir / path.name
        facts = {"saved_by": self._order, **(self._reporter.progress() if self._reporter else {})}
        try:
            record = records.encode(events.CHECKPOINT, self._task, pickles.dump(obj), **facts)
        except Exception as error:
            mark(error, Fault.UNPICKLABLE_CHECKPOINT, locate_unpicklable("checkpoint", obj))
            raise

        def is_overtaken() -> bool:
            stored = records.RecordReader(path).read_new(most=1)
            if is_later := any(saved.facts.get("saved_by", []) > self._order for saved in stored):
                log("picklesubmit: a later attempt has saved a checkpoint, so this attempt's is dropped")
            return is_later

        retry_io(lambda: records.publish(path, record, durable=True, unless=is_overtaken), self._sweep.path)

    @property
    def _order(self) -> list[int]:
        return [self._submission, self.attempt]

    def load_checkpoint(self, default: Any = None) -> Any:
        path = retry_io(self._find_checkpoint, self._sweep.path)
        return default if path is None else self.load_pickle(path)

    def load_pickle(self, path: Path) -> Any:
        try:
            record = records.read_first(path, events.CHECKPOINT)
            if self._reporter and record.facts.get("saved_by") != self._order:
                self._reporter.go_on_from(record.facts)
            return pickles.Loader(self._sweep).load(record)
        except Exception as error:
            mark(error, Fault.UNLOADABLE_CHECKPOINT, load_errors.locate(error, "checkpoint"))
            raise

    def resubmission_path(self, code_from: int) -> Path:
        return self._work.resubmission(code_from)

    def lightning_path(self, code_from: int, name: str, kind: str) -> Path:
        """If a new function has kept the workdir, the file may have the number of an earlier submission."""
        names = os.listdir(self.workdir)
        paths = [self._work.lightning_file(number, name, kind) for number in range(code_from, -1, -1)]
        return next((path for path in paths if path.name in names), paths[0])

    def _find_checkpoint(self) -> Path | None:
        # is_there lists folders, which is slow, so it is used only if another node may have saved one.
        look = is_there if self.attempt or self.world_size > 1 else exists
        path = next(filter(look, map(self._work.checkpoint, (self.rank, 0))), None)
        if path is None:
            # This raises if the folder is unreachable, which could hide a checkpoint.
            self._sweep.path.stat()
        return path

    def requeue(self) -> None:
        raise RequeueRequested


_current: Context | None = None
_warned = False


def context() -> Context:
    """The running task's context, or a harmless stand-in outside a task."""
    return _current or Context()


def has_been_warned() -> bool:
    return _warned


def enter(task_context: Context | None) -> Context | None:
    """Makes ``task_context`` the current context, and returns the previous one."""
    global _current
    previous, _current = _current, task_context
    return previous


def locate_unpicklable(name: str, value: object) -> dict[str, str]:
    """The facts that name the unpicklable part of ``value``. Raising here would hide the real error."""
    with contextlib.suppress(Exception, SystemExit):
        from .pickling import find_unpicklable

        if culprit := find_unpicklable.find_unpicklable({name: value}):
            return {"where": str(culprit)}
    return {"where": name}


def mark(error: Exception, fault: Fault, facts: dict[str, str]) -> None:
    """Notes the fault on the error itself, so that the task can still catch it by its own type."""
    vars(error)[_MARK] = fault.value, facts


def mark_of(error: BaseException) -> tuple[Fault, dict[str, str]] | None:
    """The fault that ``mark`` has noted on the error, if any."""
    mark = vars(error).get(_MARK)
    return (Fault(mark[0]), mark[1]) if mark else None


def listen_for_warning(signal_name: str) -> None:
    def take_note(*_: object) -> None:
        global _warned
        _warned = True

    number = signal.Signals[f"SIG{signal_name}"]
    signal.signal(number, take_note)
    signal.siginterrupt(number, False)  # The warning must not interrupt a system call in C code.
    if os.environ.pop(WARNED_VARIABLE, None):
        take_note()
