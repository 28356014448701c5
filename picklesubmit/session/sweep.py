"""The tasks of one ``submit_array``, and their folder."""

from __future__ import annotations

import contextlib
import operator
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from typing_extensions import Self, Unpack

from ..errors import TaskCancelled
from ..options.keywords import SlurmJobKwargs
from ..picklerunner.layout import DELETED_PREFIX, SweepFolder
from ..picklerunner.shared_disk import patiently, surely_exists
from . import report
from .display import frame, html, plot
from .display.overview import Overview
from .display.progress import Progress
from .state import State
from .submitting import rerun
from .task import Task
from .tracking.sweep_tracker import SweepTracker
from .tracking.waiting import Wait

R = TypeVar("R", covariant=True)


class Sweep(Sequence[Task[R]]):
    """A sequence of tasks, in input order. It comes from ``submit_array``, ``load`` or ``sweeps``.

    A wait that is interrupted, or that runs into its ``timeout`` (seconds, then ``TimeoutError``), leaves
    the tasks running.
    """

    def __init__(self, tracker: SweepTracker) -> None:
        self._tracker = tracker

    def __len__(self) -> int:
        return len(self._tracker.rows)

    @overload
    def __getitem__(self, index: int | str) -> Task[R]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task[R]]: ...
    def __getitem__(self, index: int | str | slice) -> Task[R] | list[Task[R]]:
        """A group's tasks can also be had by the name of their role."""
        if isinstance(index, str):
            if index not in (roles := self._tracker.roles):
                raise KeyError(f"Sweep {self.name!r} has no role {index!r}. Its roles are: {roles}.")
            index = self._tracker.rows.index(roles.index(index))
        indices = range(len(self))
        if isinstance(index, slice):
            return [Task(self._tracker, i) for i in indices[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Sweep {self.name!r} has {len(self)} tasks, so there is no task {index}.")
        return Task(self._tracker, indices[index])

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as its folder, so that a task can be given an earlier sweep and read its results."""
        there = (watch.submission.node_folder.sweep.path for watch in self._tracker.watches.values())
        return _reopen, tuple(dict.fromkeys(map(str, [self.folder, *there])))

    def __await__(self) -> Generator[Any, None, list[R]]:
        """``await sweep`` is ``results()`` that leaves the event loop free."""
        return self._results_soon().__await__()

    async def __aiter__(self) -> AsyncIterator[Task[R]]:
        """``async for task in sweep`` is ``as_completed()`` that leaves the event loop free."""
        async for batch in self._batches():
            for task in batch:
                yield task

    def __repr__(self) -> str:
        if not surely_exists(self.folder):
            return f"<Sweep {self.name!r}: deleted>"
        counts = ", ".join(f"{count} {state}" for state, count in self.status().items()) or "no tasks"
        return f"<Sweep {self.name!r}{' (dry run)' * self.dry_run}: {counts}>"

    def _repr_html_(self) -> str | None:
        if not surely_exists(self.folder):
            return None
        self._tracker.refresh()
        return html.render(Overview.of(self._tracker))

    @property
    def created(self) -> datetime:
        """When it was first submitted, in local time."""
        return datetime.fromtimestamp(self._tracker.manifest.created)

    @property
    def name(self) -> str:
        return self._tracker.manifest.name

    @property
    def folder(self) -> Path:
        return self._tracker.folder.path

    @property
    def dry_run(self) -> bool:
        return self._tracker.manifest.dry_run

    @property
    def job_ids(self) -> list[str]:
        """The id of each array, in the order of submission."""
        self._tracker.refresh()
        watches = self._tracker.watches.values()
        return list(dict.fromkeys(job for watch in watches for job in watch.notes.jobs))

    @property
    def script(self) -> str:
        """The latest batch script's text. For a local sweep, it is what Slurm would have been given."""
        for watch in reversed(self._tracker.watches.values()):
            if watch.element_of:
                folder = watch.submission.folder
                script = folder.group_script if watch.submission.is_component else folder.launch_script
                return patiently(script.read_bytes, script).decode(errors="replace")
        return ""

    def status(self) -> Counter[str]:
        """How many tasks are in each state. A state that has none is left out, and reads as 0."""
        self._tracker.refresh()
        counts = Overview.of(self._tracker).counts
        return Counter({state.value: counts[state] for state in State if counts[state]})

    def is_live(self) -> bool:
        """Whether any task is pending or running, even one that a resume has hidden."""
        self._tracker.refresh()
        return not all(self._tracker.verdict(task).final for task in self._tracker.tasks)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Self:
        """Return once every task has ended. No task's error is raised."""
        for _ in self.as_completed(timeout, progress=progress):
            pass
        return self

    def as_completed(self, timeout: float | None = None, *, progress: bool = True) -> Generator[Task[R]]:
        """Yield each task as it ends, in whichever way. The time-out counts from this call."""
        tracker, display = self._tracker, Progress(self._tracker)
        index_of = {task: index for index, task in enumerate(tracker.rows)}
        finished = Wait(tracker, tracker.rows, timeout, display.tick if progress else None)

        def tasks() -> Generator[Task[R]]:
            with contextlib.closing(display):
                yield from (Task(tracker, index_of[task], task) for task in finished)

        return tasks()

    @overload
    def results(
        self,
        timeout: float | None = None,
        return_exceptions: Literal[False] = False,
        *,
        progress: bool = True,
    ) -> list[R]: ...
    @overload
    def results(
        self, timeout: float | None = None, return_exceptions: bool = ..., *, progress: bool = True
    ) -> list[R | BaseException]: ...
    def results(
        self, timeout: float | None = None, return_exceptions: bool = False, *, progress: bool = True
    ) -> list[Any]:
        """Wait for the values, and return them in input order.

        Like ``Executor.map``, it raises the first error in that order as soon as it is reached. The other
        tasks go on, and their values stay reachable. With ``return_exceptions``, errors take their tasks'
        places in the list instead.
        """
        results = _InOrder(self, return_exceptions)
        with contextlib.closing(self.as_completed(timeout, progress=progress)) as tasks:
            for task in tasks:
                if (error := results.add([task])) is not None:
                    raise error
        return results.values

    async def _results_soon(self) -> list[R]:
        import asyncio

        results = _InOrder(self, return_exceptions=False)
        async for batch in self._batches():
            if batch and (error := await asyncio.to_thread(results.add, batch)) is not None:
                raise error
        return results.values

    async def _batches(self) -> AsyncIterator[list[Task[R]]]:
        index_of = {task: index for index, task in enumerate(self._tracker.rows)}
        async for batch in Wait(self._tracker, self._tracker.rows).batches():
            yield [Task(self._tracker, index_of[task], task) for task in batch]

    def failures(self) -> report.Failures:
        """The failed and cancelled tasks so far, grouped by cause, with one traceback for each group."""
        return report.failures(self._tracker)

    def to_dict(self) -> dict[str, list[Any]]:
        """The columns of ``to_frame`` as plain lists, with ``None`` for what is not there."""
        return report.table(self._tracker)

    def to_frame(self) -> Any:
        """A DataFrame with a row for each task, as things stand: it never waits. It needs pandas."""
        return frame.to_frame(self._tracker)

    def plot(self) -> Any:
        """A matplotlib figure of each task's wait and run, and of memory used against memory asked."""
        return plot.plot(self._tracker)

    def cancel(self, only: Iterable[int] | None = None) -> None:
        """Stop every task that has not ended, or those at the given indices. Stored results stay."""
        self._tracker.cancel(self._tracker.tasks if only is None else [self[index]._id for index in only])

    def extend(
        self, fn: Callable[..., R], args_list: Iterable[Any], /, **options: Unpack[SlurmJobKwargs]
    ) -> list[Task[R]]:
        """Submit more tasks into new rows, and return them. ``options`` change those of the latest tasks.

        Raises:
            OptionError, SerializationError, SubmitError: As for ``submit_array``. The sweep is as it was.
        """
        return [self[index] for index in rerun.extend(self._tracker, fn, args_list, options)]

    def retry(
        self,
        fn: Callable[..., R] | None = None,
        only: rerun.Selector | Iterable[rerun.Selector] | None = None,
        **options: Unpack[SlurmJobKwargs],
    ) -> Self:
        """Run tasks again, into the same rows, and return the sweep.

        Args:
            fn: Today's function, with today's code frozen anew. Without it, the stored code runs.
            only: Indices or error types. The default is every failed or cancelled task.
            options: Changes to the options that the tasks had.

        Raises:
            OptionError: An option is not valid, or a chosen task has not ended.
            SubmitError: Slurm refused the job. The sweep is as it was.
        """
        rerun.retry(self._tracker, fn, only, options)
        return self

    def delete(self) -> None:
        """Cancel what has not ended, and remove the folder with its results and logs."""
        if not surely_exists(self.folder):
            return
        self.cancel()
        elsewhere = {
            (w.submission.options.get("host"), w.submission.node_root): w
            for w in self._tracker.watches.values()
        }
        for watch in elsewhere.values():
            watch.backend.delete()
        # Out of the way first, so that dying tasks cannot add to it and nobody can load half of it.
        doomed = self.folder.rename(self.folder.with_name(DELETED_PREFIX + self.folder.name))
        self._tracker.outages.is_deleted = True
        # On NFS, a log that a dying task holds open cannot be removed yet.
        shutil.rmtree(doomed, ignore_errors=True)


def _reopen(*paths: str) -> Sweep[Any]:
    """Stored pickles name this function: it must stay importable from here."""
    path = next(filter(os.path.isdir, paths), paths[0])
    return Sweep(SweepTracker(SweepFolder(Path(path)), trusted=False))


class _InOrder:
    """Values in input order, each loaded once all before it have ended."""

    def __init__(self, sweep: Sweep[Any], return_exceptions: bool) -> None:
        self._sweep = sweep
        self.values: list[Any] = []
        self._return_exceptions = return_exceptions
        self._ended: dict[int, Task[Any]] = {}

    def add(self, tasks: Iterable[Task[Any]]) -> BaseException | None:
        """Returns the error that is to be raised, once it is reached."""
        for task in tasks:
            self._ended[task.index] = task
        while len(self.values) in self._ended:
            values, error = self._ended.pop(len(self.values))._outcome()
            if error is not None and not self._return_exceptions:
                return self._root_of(error)
            self.values.append(values[0] if error is None else error)
        return None

    def _root_of(self, error: BaseException) -> BaseException:
        """In a group, the failure that had the other roles cancelled."""
        if not (isinstance(error, TaskCancelled) and self._sweep[0].role):
            return error
        others = (task.exception() for task in self._sweep)
        return next(
            (each for each in others if each is not None and not isinstance(each, TaskCancelled)), error
        )
