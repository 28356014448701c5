"""One call of the function."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from ..errors import OptionError, SerializationError
from ..picklerunner import context
from ..picklerunner.format import events, records
from ..picklerunner.format.layout import SweepFolder, WorkFolder
from ..picklerunner.format.protocol import ELEMENT_VARIABLE
from ..picklerunner.format.records import DamagedRecord, Record
from ..picklerunner.pickling import load_errors, pickles
from ..picklerunner.system import exits
from ..picklerunner.system.shared_disk import PAUSE_SECONDS, is_there, retry_io
from ..picklerunner.usercode import frozen
from .compare.stored_code import AsOfToday
from .items import Call
from .settings import settings
from .state import State, Verdict
from .store.attempt_log import may_be_arriving
from .store.output import Stream
from .text import printable
from .tracking import arguments, outcome_reads
from .tracking.explain import Failure, version_advice
from .tracking.snapshots import SweepSnapshot
from .tracking.sweep_tracker import SweepTracker, located
from .tracking.waiting import Wait

R = TypeVar("R", covariant=True)

_LONGEST_PAUSE = 5.0
_MOST_OPENED_SINGLY = 4

# By sweep, how many of its tasks this process has unpickled.
_times_opened: Counter[Path] = Counter()


class Task(Generic[R]):
    """A view of one task of a sweep. It keeps nothing: each question is answered from the folder.

    Attributes:
        index: Its place in the sweep, from 0. After a resume, ``sweep[task].index`` gives the new one.
    """

    # Until one has been made, a submission need not look for tasks among its arguments.
    _any_exists = False

    def __init__(self, tracker: SweepTracker, index: int, task_id: int) -> None:
        Task._any_exists = True
        self.index = index
        self._sweep_tracker = tracker
        self._id = task_id

    @property
    def _tracker(self) -> SweepTracker:
        """Every question passes through here, so a task that asks one is recorded as depending on this."""
        outcome_reads.note(self._sweep_tracker, outcome_reads.TASK, self._id)
        return self._sweep_tracker

    def __repr__(self) -> str:
        state = self._tracker.refresh().verdict(self._id).state
        return f"<Task {self.index} of {self._tracker.manifest.name!r}: {state}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as its sweep's folder, so that another task can be given it and read its result."""
        return _reopen, (self.index, self._id, *self._tracker.paths())

    def __await__(self) -> Generator[Any, None, R]:
        """``await task`` is ``result()`` that leaves the event loop free."""
        return self._result_soon().__await__()

    @property
    def id(self) -> int:
        """The same number as ``context().id``. No resume changes it, or gives it to another task."""
        return self._id

    @property
    def role(self) -> str | None:
        """Its name, if the sweep is a group."""
        roles = self._tracker.snapshot.roles
        return roles[self._id] if roles else None

    @property
    def state(self) -> State:
        return self._verdict().state

    @property
    def reason(self) -> str | None:
        """Why a pending task waits, in the scheduler's words."""
        return self._verdict().reason

    @property
    def job_id(self) -> str | None:
        """``ARRAYID_INDEX``, as Slurm's commands take it, or ``None`` if the task has not been queued.

        For a packed task it is the element that has taken it, or else the one that it was given to at first.
        """
        return self._tracker.refresh().owner(self._id).element(self._id).job_id

    @property
    def attempts(self) -> int:
        """How many times the task has been started."""
        return self._tracker.refresh().attempts(self._id)

    @property
    def args(self) -> tuple[Any, ...]:
        return self._call().args

    @property
    def kwargs(self) -> dict[str, Any]:
        """In a search, they are what the task has chosen, and are empty until it has started."""
        return self._call().kwargs

    @property
    def workdir(self) -> Path:
        """The task's ``context().workdir``. Over SSH it is a copy, which each use brings up to date."""
        self._tracker.note_use()
        self._tracker.fetch_workdir(self._id)
        path = self._work.path
        with contextlib.suppress(OSError):  # Another user's sweep may be read-only.
            for folder in () if is_there(path) else (path.parent, path):
                folder.mkdir(exist_ok=True)
        return path

    def load_checkpoint(self, default: Any = None) -> Any:
        """What rank 0 last gave to ``context().save_checkpoint``, or else ``default``. It does not wait."""
        self._tracker.require_trust()
        self._tracker.note_use()
        path = self._work.checkpoint(0)
        self._tracker.fetch_workdir(self._id, only=path.name)
        if not retry_io(lambda: is_there(path), path):
            return default
        while True:
            before = path.stat()
            try:
                return self._load(records.read_first(path, events.CHECKPOINT), "checkpoint")
            except (DamagedRecord, SerializationError) as error:
                if path.stat().st_mtime_ns != before.st_mtime_ns:
                    continue  # The running task has replaced the file while it was being read.
                if isinstance(error, SerializationError):
                    raise
                raise SerializationError(f"{self._title} has a damaged checkpoint: {error}.") from None

    def done(self) -> bool:
        """Whether the task has ended, in whichever way."""
        return self._verdict().final

    def cancel(self) -> bool:
        """Stop the task. Returns ``False`` if it had already ended."""
        return self._tracker.cancel([self._id]) > 0

    def result(self, timeout: float | None = None) -> R:
        """Wait for the task and return its value; with several ranks, that of rank 0.

        Raises:
            TimeoutError: It has not ended within ``timeout`` seconds. It goes on running.
            BaseException: The task's own exception, or a ``PickleSubmitError`` that says why there is none.
        """
        return self._values(self._wait(timeout))[0]

    def rank_results(self, timeout: float | None = None) -> list[R]:
        """Like ``result``, but gives the value of every rank."""
        return self._values(self._wait(timeout), slice(None))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the task and return what ``result`` would raise."""
        return self._outcome(self._wait(timeout))[1]

    def stdout(self, rank: int = 0) -> str:
        """What the task has printed so far."""
        return self._printed("stdout", rank)

    def stderr(self, rank: int = 0) -> str:
        """What the task has written to its error stream so far."""
        return self._printed("stderr", rank)

    def debug(self, fn: Callable[..., R] | None = None) -> R:
        """Make the task's call here and now, so that ``%debug`` and pdb work. Nothing is stored.

        Args:
            fn: Today's function, in place of the stored one. The arguments then get today's classes too.
        """
        tracker, owner = self._tracker, self._tracker.snapshot.owner(self._id)
        tracker.require_trust()
        loader = pickles.Loader(tracker.folder) if fn is None else AsOfToday(tracker.folder)
        if fn is None:
            sources = owner.submission.runner_settings().sources
            frozen.show_in_tracebacks(
                {name: text for name, text in sources.items() if not linecache.getlines(name)}
            )
            fn = self._load(
                records.read_first(owner.submission.folder.function, events.FUNCTION), "function", loader
            )
        sweep = self._sweep_with_arguments()
        if owner.submission.search and not sweep.choice(self._id):
            raise OptionError(f"{self._title} has not chosen its arguments, so there is no call to make yet.")
        args, kwargs = arguments.load(sweep, self._id, lambda record: self._load(record, "arguments", loader))
        stand_in = context.Context()
        stand_in.index, stand_in._task = self.index if self.role else self._id, self._id
        previous = context.enter(stand_in)
        try:
            return fn(*args, **kwargs)
        except SystemExit as stop:
            if not exits.is_success(stop):
                raise
            return cast("R", None)
        finally:
            context.enter(previous)

    @property
    def _key(self) -> tuple[Path, int]:
        return self._sweep_tracker.folder.path, self._id

    def _identity(self) -> tuple[object, ...]:
        """By this a resume matches it among the arguments, wherever its row or its folder has moved."""
        return self._sweep_tracker.folder.path.name, self._id

    @property
    def _work(self) -> WorkFolder:
        return self._tracker.folder.workdir(self._id, self._tracker.find_submissions().afresh_since(self._id))

    @property
    def _title(self) -> str:
        return self._tracker.snapshot.title(self._id, self.index)

    def _id_in(self, sweep: SweepSnapshot) -> int:
        if self._tracker.folder.path.resolve() != sweep.folder.path.resolve():
            raise OptionError(
                f"{self._title} is in {self._tracker.folder.path}, not in {sweep.folder.path}. "
                "Give this sweep's own tasks."
            )
        return self._id

    def _index_in(self, sweep: SweepSnapshot) -> int:
        """Its present index, since a resume may have moved it after this view was made."""
        task = self._id_in(sweep)
        if sweep.rows[self.index : self.index + 1] == [task]:
            return self.index
        if task not in sweep.rows:
            raise OptionError(
                f"{self._title} was left out by a resume. Resume with its item to bring it back."
            )
        return sweep.rows.index(task)

    def _printed(self, stream: Stream, rank: int) -> str:
        log_slices = self._tracker.output(self._id, stream, rank)
        return b"".join(log_slice.read() for log_slice in log_slices).decode(errors="replace")

    def _verdict(self) -> Verdict:
        return self._tracker.refresh_and_feed().verdict(self._id)

    def _wait(self, timeout: float | None) -> SweepSnapshot:
        """Returns a snapshot in which the task has ended."""
        return deque(Wait(self._tracker, [self._id], timeout), maxlen=1)[0].snapshot

    async def _result_soon(self) -> R:
        import asyncio

        async for look in Wait(self._tracker, [self._id]):
            snapshot = look.snapshot
        # The error is raised here, as a future cannot carry a task's StopIteration or SystemExit.
        values, error = await asyncio.to_thread(self._outcome, snapshot)
        if error is not None:
            raise error
        return values[0]

    def _values(self, snapshot: SweepSnapshot, ranks: slice = slice(1)) -> list[R]:
        values, error = self._outcome(snapshot, ranks)
        if error is not None:
            raise error
        return values

    def _outcome(
        self, snapshot: SweepSnapshot, ranks: slice = slice(1)
    ) -> tuple[list[R], BaseException | None]:
        """The values or the error, as of a snapshot in which the task has ended."""
        self._tracker.require_trust()
        self._tracker.note_use()
        if not (stored := snapshot.task(self._id).values):
            return [], Failure(snapshot, self._id, self.index).exception()
        values = []
        for record in stored[ranks]:
            try:
                values.append(self._load_value(snapshot, record))
            except DamagedRecord:
                return self._outcome(self._tracker.reject(snapshot, self._id, record), ranks)
            except SerializationError as error:
                return [], error
        return values, None

    def _load_value(self, snapshot: SweepSnapshot, record: Record) -> Any:
        """A large value is checked only now, when a part of it may still be on its way."""
        deadline, pause = time.monotonic() + settings.grace, 0.0
        while True:
            try:
                return self._load(record, "value")
            except DamagedRecord:
                if pause and (time.monotonic() > deadline or not may_be_arriving(record)):
                    raise
            time.sleep(pause)
            pause = min(max(PAUSE_SECONDS, 2 * pause), _LONGEST_PAUSE)
            self._tracker.fetch_again(snapshot.owner(self._id), record)

    def _call(self) -> Call:
        self._tracker.require_trust()
        sweep = self._sweep_with_arguments()
        try:
            return Call(*arguments.load(sweep, self._id, lambda record: self._load(record, "arguments")))
        except DamagedRecord as error:
            raise SerializationError(f"{self._title} has damaged arguments: {error}.") from None

    def _sweep_with_arguments(self) -> SweepSnapshot:
        """Submitted arguments never change, but a task of a search may have chosen its own just now."""
        sweep = self._tracker.snapshot
        is_open = sweep.owner(self._id).submission.search and not sweep.verdict(self._id).final
        return self._tracker.refresh() if is_open else sweep

    def _load(self, record: Record, what: str, loader: pickles.Loader | None = None) -> Any:
        loader = loader or pickles.Loader(self._tracker.folder)
        try:
            return loader.load(record)
        except DamagedRecord:
            raise
        except (Exception, SystemExit) as error:
            facts = load_errors.locate(error, "result" if what == "value" else what)
            advice = "That object pickles, but cannot be rebuilt here: use plain data in its place."
            if isinstance(error, ImportError | AttributeError):
                advice = "Load the sweep where the task's modules can be imported, as the task had them."
            message = (
                f"{self._title}: its {what} cannot be loaded here, at {facts['where']}: "
                f"{type(error).__name__}: {error}\n"
                f"The pickle is kept in {record.path}. {version_advice(facts) or advice}"
            )
            raise SerializationError(printable(message)) from error


def _reopen(index: int, task_id: int, *paths: str) -> Task[Any]:
    """Stored pickles name this function: it must stay importable from here."""
    path = located(paths)
    _times_opened[path] += 1
    # Each of 10,000 followers must not read the whole earlier sweep, but a merge must not open it for each.
    if ELEMENT_VARIABLE in os.environ and _times_opened[path] <= _MOST_OPENED_SINGLY:
        return Task(SweepTracker(SweepFolder(path), trusted=False, only={task_id}), index, task_id)
    if task_id not in (tracker := _shared_tracker(path)).snapshot.owners:
        tracker.find_submissions()
    return Task(tracker, index, task_id)


@functools.lru_cache(8)
def _shared_tracker(path: Path) -> SweepTracker:
    return SweepTracker(SweepFolder(path), trusted=False)
