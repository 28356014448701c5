"""``concurrent.futures`` on a sweep.

``submit`` only records a call. A thread gathers the calls that came close together into one array,
submits it, and passes each task's outcome on to its future.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from typing_extensions import Unpack

import picklesubmit as ps

from . import _support
from ._support import BackendName, FunctionCall, PathName

R = TypeVar("R")

# An array is submitted once no call has come for this long.
_SECONDS_OF_QUIET = 0.2
# A steady stream of calls is cut into arrays after this long.
_SECONDS_TO_GATHER = 5.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class TaskFuture(Future[R]):
    """A standard future that also has its task, for its logs and its job id."""

    def __init__(self, queued: Future[ps.Task[R]], check_may_wait: Callable[[], None]) -> None:
        super().__init__()
        self._queued = queued
        self._check_may_wait = check_may_wait

    @property
    def task(self) -> ps.Task[R] | None:
        """It waits until the call has been queued. It is ``None`` for one that never will be."""
        if not (self._queued.done() or self.done()):
            self._check_may_wait()
            either: list[Future[Any]] = [self._queued, self]
            concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        return self._queued.result() if self._queued.done() else None


class _Pending(NamedTuple):
    future: TaskFuture[Any]
    call: FunctionCall
    queued: Future[ps.Task[Any]]


class _Batch(NamedTuple):
    """The calls of one array. ``workers`` is set only by a ``map`` that has a ``chunksize``."""

    calls: list[_Pending]
    is_map: bool = False
    workers: int | None = None


class Executor(concurrent.futures.Executor):
    """Runs calls as the tasks of one sweep. It takes the keywords of ``submit_array``.

    As with the standard executors, the interpreter waits for unfinished futures before it exits.

    Attributes:
        sweep: The calls so far, with their logs and timings; ``None`` until the first are queued.
    """

    def __init__(
        self,
        *,
        folder: PathName | None = None,
        backend: BackendName = "auto",
        dry_run: bool = False,
        **options: Unpack[ps.SlurmJobKwargs],
    ) -> None:
        configured = _support.configure(folder, options)
        self._is_named = configured.is_named
        self._most_at_once = configured.array_parallelism or (1 if dry_run else math.inf)
        self._workers = configured.workers
        self.sweep: ps.Sweep[Any] | None = None
        self._submit_array = functools.partial(
            ps.submit_array, folder=configured.folder, backend=backend, dry_run=dry_run
        )
        self._options = options
        self._taker = _support.CallTaker()
        self._changed = threading.Condition()
        self._waiting: list[_Pending] = []
        self._first_arrival = self._last_arrival = 0.0
        # The thread of each batch() block that is open.
        self._open_blocks: list[int] = []
        self._ready: deque[_Batch] = deque()
        self._unfinished: set[TaskFuture[Any]] = set()
        self._thread: threading.Thread | None = None
        self._is_shut_down = False
        # Only the thread uses these two, so they need no lock.
        self._queued: dict[TaskFuture[Any], ps.Task[Any]] = {}
        # The futures that have had set_running_or_notify_cancel(), which may be called only once.
        self._announced: set[TaskFuture[Any]] = set()

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> TaskFuture[R]:
        """The arguments are taken as they are now. The call is queued a moment later, in an array."""
        with self._changed:
            (pending,) = self._accept([self._taker.take(fn, args, kwargs)])
            self._last_arrival = time.monotonic()
            if not self._waiting:
                self._first_arrival = self._last_arrival
            self._waiting.append(pending)
        return pending.future

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[R]:
        """Submit one array. Each element gets ``chunksize`` calls, unless ``workers`` is given."""
        if chunksize < 1:
            raise ps.OptionError(f"chunksize={chunksize!r} is not valid. Expected a whole number from 1 up.")
        if buffersize is not None:
            raise ps.OptionError("buffersize cannot be used, as a map is one array. See array_parallelism.")
        deadline = None if timeout is None else time.monotonic() + timeout
        calls = self._taker.take_all(fn, zip(*iterables, strict=False))
        workers = math.ceil(len(calls) / chunksize) if chunksize > 1 else None
        with self._changed:
            batch = self._accept(calls)
            self._ready.append(_Batch(list(batch), True, workers))
        return _results([pending.future for pending in reversed(batch)], deadline)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """The ``submit`` calls of the block are one array, which is queued when the block ends."""
        with self._changed:
            self._open_blocks.append(thread := threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._open_blocks.remove(thread)
                self._last_arrival = -math.inf
                self._changed.notify()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_shut_down = True
            unfinished, thread = list(self._unfinished), self._thread
        for future in unfinished if cancel_futures else ():
            future.cancel()
        with self._changed:
            self._changed.notify()
        if wait and thread and thread is not threading.current_thread():
            thread.join()

    def _check_may_wait(self) -> None:
        if threading.current_thread() is self._thread or threading.get_ident() in self._open_blocks:
            raise RuntimeError(
                "This call cannot be queued while a batch() block or a callback waits for it. "
                "Ask for its task afterwards."
            )

    def _accept(self, calls: list[FunctionCall]) -> list[_Pending]:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        batch = []
        for call in calls:
            queued: Future[ps.Task[Any]] = Future()
            batch.append(_Pending(TaskFuture(queued, self._check_may_wait), call, queued))
        self._unfinished.update(pending.future for pending in batch)
        if not (self._waiting and self._thread):
            self._changed.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="picklesubmit executor", daemon=False)
            self._thread.start()
        return batch

    def _serve(self) -> None:
        """The thread lives only while there is work, so that an idle executor never holds up an exit."""
        last_news = time.monotonic()
        while True:
            while batch := self._take_batch():
                self._queue(batch)
                last_news = time.monotonic()
            began = time.thread_time()
            self._follow()
            calm = min(max(_SHORTEST_PAUSE, (time.monotonic() - last_news) / 300), _LONGEST_PAUSE)
            with self._changed:
                if not self._unfinished:
                    self._thread = None
                    return
                self._changed.wait(
                    max(_SHORTEST_PAUSE if self._waiting else calm, 4 * (time.thread_time() - began))
                )

    def _take_batch(self) -> _Batch | None:
        with self._changed:
            due = min(self._last_arrival + _SECONDS_OF_QUIET, self._first_arrival + _SECONDS_TO_GATHER)
            if self._waiting and (self._is_shut_down or (time.monotonic() >= due and not self._open_blocks)):
                for pending in self._waiting:
                    last = self._ready[-1].calls[-1:] if self._ready and not self._ready[-1].is_map else []
                    if not (last and _support.have_same_settings(last[0].call, pending.call)):
                        self._ready.append(_Batch([]))
                    self._ready[-1].calls.append(pending)
                self._waiting = []
                self._taker.forget()
            for batch in self._ready:
                batch.calls[:] = [
                    pending for pending in batch.calls if not self._finish_if_cancelled(pending.future)
                ]
            # Slurm limits each array separately, so an array waits if it might take the total over the limit.
            if self._ready and (
                not self._queued or len(self._queued) + len(self._ready[0].calls) <= self._most_at_once
            ):
                return self._ready.popleft()
        return None

    def _queue(self, batch: _Batch) -> None:
        calls = batch.calls
        if not calls:
            return
        try:
            with self._taker.submitting([pending.call for pending in calls]):
                tasks = self._submit(batch)
            for pending, task in zip(calls, tasks, strict=True):
                self._queued[pending.future] = task
                pending.queued.set_result(task)
        except Exception as error:
            # A call that cannot be pickled fails alone.
            faults = []
            if isinstance(error, ps.SerializationError):
                faults = [_support.why_unpicklable(pending.call) for pending in calls]
            for pending, fault in zip(calls, faults if any(faults) else [error] * len(calls), strict=True):
                if fault:
                    self._finish_future(pending.future, error=fault)
            unfinished = [pending for pending in calls if pending.future in self._unfinished]
            self._queue(batch._replace(calls=unfinished))

    def _submit(self, batch: _Batch) -> list[ps.Task[Any]]:
        name, fn, calls = _support.as_one_array([pending.call for pending in batch.calls])
        options: Any = {**self._options, "workers": self._workers or batch.workers}
        if self.sweep is not None:
            return self.sweep.extend(fn, calls, **options)
        named = {} if self._is_named else {"name": name}
        self.sweep = self._submit_array(fn, calls, **named | options)
        return list(self.sweep)

    def _follow(self) -> None:
        try:
            self._pass_on_cancellations()
            for future, task in list(self._queued.items()):
                if (state := task.state) == "running":
                    self._start(future)
                elif state != "pending":
                    self._collect(future, task)
        except Exception as error:
            if _support.is_outage(error):
                return  # The tasks are still running, so their futures keep waiting.
            # The sweep may have been deleted, for example. No future may be left waiting for ever.
            for future in list(self._queued):
                self._finish_future(future, error=error)

    def _pass_on_cancellations(self) -> None:
        if self.sweep is not None and (cancelled := [f for f in self._queued if f.cancelled()]):
            try:
                self.sweep.cancel(self._queued[future].index for future in cancelled)
            except ps.PickleSubmitError as error:
                warnings.warn(str(error), ps.PickleSubmitWarning, stacklevel=1)
            for future in cancelled:
                self._finish_future(future)

    def _finish_if_cancelled(self, future: TaskFuture[Any]) -> bool:
        if cancelled := future.cancelled():
            self._finish_future(future)
        return cancelled

    def _start(self, future: TaskFuture[Any]) -> bool:
        """Returns ``False`` if the future was cancelled first."""
        if future not in self._announced:
            self._announced.add(future)
            return future.set_running_or_notify_cancel()
        return not future.cancelled()

    def _collect(self, future: TaskFuture[Any], task: ps.Task[Any]) -> None:
        try:
            value = task.result()
        except BaseException as error:
            self._finish_future(future, error=error)
        else:
            self._finish_future(future, value)

    def _finish_future(
        self, future: TaskFuture[Any], value: Any = None, error: BaseException | None = None
    ) -> None:
        self._queued.pop(future, None)
        if self._start(future) and not future.done():
            with contextlib.suppress(SystemExit):  # A callback that exits must not end this thread.
                if error is None:
                    future.set_result(value)
                else:
                    future.set_exception(error)
        self._announced.discard(future)
        with self._changed:
            self._unfinished.discard(future)


def _results(reversed_futures: list[TaskFuture[R]], deadline: float | None) -> Iterator[R]:
    try:
        while reversed_futures:
            value = reversed_futures[-1].result(None if deadline is None else deadline - time.monotonic())
            reversed_futures.pop()
            yield value
    finally:
        for future in reversed_futures:
            future.cancel()
