"""``concurrent.futures`` on a sweep.

submit() -> waiting calls -> the thread: one array for calls that came close together -> Futures
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from typing_extensions import Unpack

from ._submit import BackendName, submit_array
from .errors import FolderUnreadable, OptionError, PickleSubmitError, SerializationError, warn
from .options import layers, profiles
from .options.keywords import SlurmJobKwargs
from .picklerunner.pickling import dump, invoke
from .session import items
from .session.catalog import PathName, root_folder
from .session.sweep import Sweep
from .session.task import Task
from .session.usercode import unpicklable

R = TypeVar("R")

# Calls are gathered until none has come for the first of these, but for no longer than the second.
_SECONDS_OF_QUIET, _SECONDS_TO_GATHER = 0.2, 5.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class _Pending(NamedTuple):
    future: Future[Any]
    fn: Callable[..., Any]
    call: items.Call


class _Batch(NamedTuple):
    """The calls of one array. Only a map's have ``workers`` of their own."""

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
        **options: Unpack[SlurmJobKwargs],
    ) -> None:
        given = layers.normalise(options)
        merged = profiles.merge_with_files(given).options
        self._is_named = "name" in given
        self._most_at_once: float = merged.get("array_parallelism", 1 if dry_run else math.inf)
        self._workers: int | None = merged.get("workers")
        self.sweep: Sweep[Any] | None = None
        self._submit_array = functools.partial(
            submit_array, folder=root_folder(folder), backend=backend, dry_run=dry_run
        )
        self._options = options
        self._changed = threading.Condition()
        self._waiting: list[_Pending] = []
        self._first_arrival = self._last_arrival = 0.0
        self._open_blocks = 0
        self._ready: deque[_Batch] = deque()
        self._unfinished: set[Future[Any]] = set()
        self._thread: threading.Thread | None = None
        self._is_shut_down = False
        # Only the thread uses the rest. A future is announced, as running or as cancelled, exactly once.
        self._queued: dict[Future[Any], Task[Any]] = {}
        self._announced: set[Future[Any]] = set()

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        """The arguments are pickled a moment later, with the rest of their array."""
        with self._changed:
            (pending,) = self._accept(fn, [items.Call(args, kwargs)])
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
        """One array. A ``chunksize`` packs that many calls into each element, unless ``workers`` is given."""
        if chunksize < 1:
            raise OptionError(f"chunksize={chunksize!r} is not valid. Expected a whole number from 1 up.")
        if buffersize is not None:
            raise OptionError("buffersize cannot be used, as a map is one array. See array_parallelism.")
        deadline = None if timeout is None else time.monotonic() + timeout
        calls = items.to_calls(zip(*iterables, strict=False))
        workers = math.ceil(len(calls) / chunksize) if chunksize > 1 else None
        with self._changed:
            batch = self._accept(fn, calls)
            self._ready.append(_Batch(list(batch), True, workers))
        return _results([pending.future for pending in reversed(batch)], deadline)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """The ``submit`` calls of the block are one array, which is queued when the block ends."""
        with self._changed:
            self._open_blocks += 1
        try:
            yield
        finally:
            with self._changed:
                self._open_blocks -= 1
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

    def _accept(self, fn: Callable[..., Any], calls: list[items.Call]) -> list[_Pending]:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        items.check_function(fn)
        batch = [_Pending(Future(), fn, call) for call in calls]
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
                if not self._ready or self._ready[-1].is_map:
                    self._ready.append(_Batch([]))
                self._ready[-1].calls.extend(self._waiting)
                self._waiting = []
            for batch in self._ready:
                batch.calls[:] = [each for each in batch.calls if not self._finish_if_cancelled(each.future)]
            # Slurm throttles each array alone, so one that might exceed the limit waits for the others.
            if self._ready and (
                not self._queued or len(self._queued) + len(self._ready[0].calls) <= self._most_at_once
            ):
                return self._ready.popleft()
        return None

    def _queue(self, batch: _Batch) -> None:
        calls = batch.calls
        try:
            tasks = self._submit(batch) if calls else []
            self._queued.update(zip((pending.future for pending in calls), tasks, strict=True))
        except Exception as error:
            # A call that cannot be pickled fails alone.
            faults = list(map(_why_unpicklable, calls)) if isinstance(error, SerializationError) else []
            for pending, fault in zip(calls, faults if any(faults) else [error] * len(calls), strict=True):
                if fault:
                    self._finish_future(pending.future, error=fault)
            self._queue(batch._replace(calls=[each for each in calls if each.future in self._unfinished]))

    def _submit(self, batch: _Batch) -> list[Task[Any]]:
        fn, calls = _as_one_function(batch.calls)
        options: Any = {**self._options, "workers": self._workers or batch.workers}
        if self.sweep is not None:
            return self.sweep.extend(fn, calls, **options)
        named = {} if self._is_named else {"name": items.name_of(batch.calls[0].fn)}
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
        except FolderUnreadable:
            pass  # The tasks go on, so their futures do too.
        except Exception as error:  # The sweep was deleted, say. No future may be left waiting.
            for future in list(self._queued):
                self._finish_future(future, error=error)

    def _pass_on_cancellations(self) -> None:
        if self.sweep is not None and (cancelled := [f for f in self._queued if f.cancelled()]):
            try:
                self.sweep.cancel(self._queued[future].index for future in cancelled)
            except PickleSubmitError as error:
                warn(str(error))
            for future in cancelled:
                self._finish_future(future)

    def _finish_if_cancelled(self, future: Future[Any]) -> bool:
        if cancelled := future.cancelled():
            self._finish_future(future)
        return cancelled

    def _start(self, future: Future[Any]) -> bool:
        """Returns ``False`` if the future was cancelled first."""
        if future not in self._announced:
            self._announced.add(future)
            return future.set_running_or_notify_cancel()
        return not future.cancelled()

    def _collect(self, future: Future[Any], task: Task[Any]) -> None:
        try:
            value = task.result()
        except BaseException as error:
            self._finish_future(future, error=error)
        else:
            self._finish_future(future, value)

    def _finish_future(
        self, future: Future[Any], value: Any = None, error: BaseException | None = None
    ) -> None:
        self._queued.pop(future, None)
        if self._start(future) and not future.done():
            with contextlib.suppress(SystemExit):  # From a callback, which must not end this thread.
                if error is None:
                    future.set_result(value)
                else:
                    future.set_exception(error)
        self._announced.discard(future)
        with self._changed:
            self._unfinished.discard(future)


def _as_one_function(batch: list[_Pending]) -> tuple[Callable[..., Any], list[items.Call]]:
    """A call that does not fit its function must fail alone, with the ``TypeError`` that it raises."""
    fn, calls = batch[0].fn, [pending.call for pending in batch]
    with contextlib.suppress(OptionError):
        if all(pending.fn is fn for pending in batch):
            items.check_calls(fn, dict(enumerate(calls)))
            return fn, calls
    return invoke, [items.Call((each.fn, *each.call.args), each.call.kwargs) for each in batch]


def _why_unpicklable(pending: _Pending) -> Exception | None:
    parts = {items.name_of(pending.fn): pending.fn, "args": pending.call.args, "kwargs": pending.call.kwargs}
    try:
        dump(parts)
    except Exception as error:
        return unpicklable.explain(error, parts)
    return None


def _results(reversed_futures: list[Future[R]], deadline: float | None) -> Iterator[R]:
    try:
        while reversed_futures:
            value = reversed_futures[-1].result(None if deadline is None else deadline - time.monotonic())
            reversed_futures.pop()
            yield value
    finally:
        for future in reversed_futures:
            future.cancel()
