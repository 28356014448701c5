"""The tasks of one ``submit_array``, and their folder."""

from __future__ import annotations

import contextlib
import operator
import reprlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, overload

from typing_extensions import Self, Unpack

from ..errors import OptionError, TaskCancelled, warn
from ..options.keywords import SlurmJobKwargs
from ..options.pruning import Mode, check_mode
from ..options.values import as_integer
from ..picklerunner.system.shared_disk import retry_io, surely_exists
from . import items, report
from .cost.usage import Usage
from .cost.usage import of as usage_of
from .display import (
    argument_plot,
    best,
    curve_plot,
    frame,
    html,
    optuna_study,
    plot,
    provenance,
    table,
    watching,
)
from .display.overview import Overview
from .display.progress import Progress
from .state import State
from .store import links
from .store.descriptions import is_copy
from .submitting import pipeline, rerun
from .submitting.resources import Resources
from .task import Task
from .tracking import curves, outcome_reads
from .tracking.snapshots import SweepSnapshot
from .tracking.sweep_tracker import SweepTracker
from .tracking.waiting import Look, Wait

R = TypeVar("R", covariant=True)
# A task, its index, or in a group its role.
Choice = int | str | Task[Any]


class Sweep(Sequence[Task[R]], items.Unchanging):
    """A sequence of tasks, in input order. It comes from ``submit_array``, ``load`` or ``sweeps``.

    A wait that is interrupted, or that runs into its ``timeout`` (seconds, then ``TimeoutError``), leaves
    the tasks running. Only a dry run stops at Ctrl-C.
    """

    def __init__(self, tracker: SweepTracker) -> None:
        self._sweep_tracker = tracker
        self._latest_progress: Progress | None = None

    @property
    def _tracker(self) -> SweepTracker:
        """Every question passes through here, so a task that asks one is recorded as depending on this."""
        outcome_reads.note(self._sweep_tracker)
        return self._sweep_tracker

    def _identity(self) -> tuple[object, ...]:
        """By this a resume matches it among the arguments, wherever its folder has moved."""
        return (self._sweep_tracker.folder.path.name,)

    def __len__(self) -> int:
        return len(self._tracker.rows())

    @overload
    def __getitem__(self, index: Choice) -> Task[R]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task[R]]: ...
    def __getitem__(self, index: Choice | slice) -> Task[R] | list[Task[R]]:
        """A group's tasks can also be had by the name of their role."""
        if isinstance(index, int) and 0 <= index < len(rows := self._sweep_tracker.rows()):
            outcome_reads.note(self._sweep_tracker, outcome_reads.ROW, index)  # The other rows may change.
            return Task(self._sweep_tracker, int(index), rows[index])
        rows, roles = self._tracker.rows(), self._tracker.snapshot.roles
        if isinstance(index, Task):
            task = index._id_in(self._tracker.snapshot)
            return Task(self._tracker, index._index_in(self._tracker.snapshot), task)
        if isinstance(index, str):
            if index not in roles:
                advice = f"Its roles are: {roles}." if roles else "It is no group, so give a task's index."
                raise KeyError(f"Sweep {self.name!r} has no role {index!r}. {advice}")
            index = rows.index(roles.index(index))
        indices = range(len(rows))
        if isinstance(index, slice):
            return [Task(self._tracker, i, rows[i]) for i in indices[index]]
        if not -len(rows) <= operator.index(index) < len(rows):
            raise IndexError(f"Sweep {self.name!r} has {len(rows)} tasks, so there is no task {index}.")
        return Task(self._tracker, indices[index], rows[index])

    def __iter__(self) -> Iterator[Task[R]]:
        return (Task(self._tracker, index, task) for index, task in enumerate(self._tracker.rows()))

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as its folder, so that a task can be given an earlier sweep and read its results."""
        return _reopen, self._tracker.paths()

    def __await__(self) -> Generator[Any, None, list[R]]:
        """``await sweep`` is ``results()`` that leaves the event loop free."""
        return self._results_soon().__await__()

    async def __aiter__(self) -> AsyncIterator[Task[R]]:
        """``async for task in sweep`` is ``as_completed()`` that leaves the event loop free."""
        import asyncio

        awaited = _Unseen(self._tracker, await asyncio.to_thread(self._tracker.rows))
        async for look in Wait(self._tracker, awaited.rows):
            for task in awaited.take(look):
                yield task
            if not awaited:
                return

    def __repr__(self) -> str:
        if not surely_exists(self.folder):
            return f"<Sweep {self.name!r}: deleted>"
        by_state = self._counts(self._tracker.refresh())
        counts = ", ".join(f"{count} {state}" for state, count in by_state.items()) or "no tasks"
        return f"<Sweep {self.name!r}{' (dry run)' if self.dry_run else ''}: {counts}>"

    def _repr_html_(self) -> str | None:
        if not surely_exists(self.folder):
            return None
        return html.render(Overview.of(self._tracker.refresh()))

    @property
    def _ipython_display_(self) -> Callable[[], None]:
        """If a wait has drawn the sweep in this cell, IPython updates that picture and adds no second one."""
        progress = self._latest_progress
        if not (progress and progress.is_in_this_cell and surely_exists(self.folder)):
            raise AttributeError("_ipython_display_")
        return lambda: progress.show_again(self._tracker.refresh())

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
        submissions = self._tracker.refresh().submissions.values()
        return list(dict.fromkeys(job for submission in submissions for job in submission.job_ids))

    @property
    def script(self) -> str:
        """The latest batch script's text. For a local sweep, it is what Slurm would have been given."""
        for snapshot in reversed(list(self._tracker.find_submissions().submissions.values())):
            if snapshot.tasks:
                folder = snapshot.submission.folder
                script = folder.group_script if snapshot.submission.is_component else folder.launch_script
                return retry_io(script.read_bytes, script).decode(errors="replace")
        return ""

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """For each submission, oldest first: who made it and from which commit, its options and packages.

        It is ready for ``json.dumps``, and leaves out whatever looks like a secret.
        """
        return provenance.of(self._tracker.refresh_anew())

    def usage(self) -> Usage:
        """The hours allocated so far, what the tasks have used, and options for the next run."""
        return usage_of(self._tracker.refresh_anew())

    def status(self) -> Counter[str]:
        """How many tasks are in each state. A state that has none is left out, and reads as 0."""
        return self._counts(self._tracker.refresh_and_feed())

    @staticmethod
    def _counts(snapshot: SweepSnapshot) -> Counter[str]:
        counts = Overview.of(snapshot).counts
        return Counter({state.value: counts[state] for state in State if counts[state]})

    def finishing(self) -> dict[int, str]:
        """By index, what the process of an ended task still waits for, such as a thread that saves."""
        attempts = self._tracker.finishing().values()
        awaited = {task: what for attempt in attempts for task, what in attempt.finishing.items()}
        return {index: awaited[task] for index, task in enumerate(self._tracker.rows()) if task in awaited}

    def is_live(self) -> bool:
        """Whether any task is pending or running, even one that a resume has hidden."""
        snapshot = self._tracker.refresh_and_feed()
        return not all(snapshot.verdict(task).final for task in snapshot.owners)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Self:
        """Return once every task has ended. No task's error is raised."""
        for _ in self._looks(self._tracker.rows(), timeout, progress):
            pass
        return self

    def as_completed(self, timeout: float | None = None, *, progress: bool = True) -> Generator[Task[R]]:
        """Yield each task as it ends, in whichever way. The time-out counts from this call.

        Tasks that are added after this call, as by ``extend``, are not among them.
        """
        awaited = _Unseen(self._tracker, self._tracker.rows())
        looks = self._looks(awaited.rows, timeout, progress)

        def tasks() -> Generator[Task[R]]:
            with contextlib.closing(looks):
                for look in looks:
                    yield from awaited.take(look)
                    if not awaited:
                        return

        return tasks()

    def _looks(self, rows: Sequence[int], timeout: float | None, progress: bool) -> Generator[Look]:
        display = self._latest_progress = Progress()
        wait = Wait(self._tracker, rows, timeout, display.tick if progress else None)

        def looks() -> Generator[Look]:
            try:
                yield from wait
            finally:
                display.close(self._tracker.snapshot)

        return looks()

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
        results = _InOrder(self._tracker, rows := self._tracker.rows(), return_exceptions)
        with contextlib.closing(self._looks(rows, timeout, progress)) as looks:
            for look in looks:
                if (error := results.advance(look.snapshot)) is not None:
                    raise error
        return results.values

    async def _results_soon(self) -> list[R]:
        import asyncio

        rows = await asyncio.to_thread(self._tracker.rows)
        results = _InOrder(self._tracker, rows, return_exceptions=False)
        async for look in Wait(self._tracker, rows):
            if (error := await asyncio.to_thread(results.advance, look.snapshot)) is not None:
                raise error
        return results.values

    def failures(self) -> report.Failures:
        """The failed and cancelled tasks so far, grouped by cause, with one traceback for each group."""
        return report.failures(self._tracker.refresh())

    def to_dict(self) -> dict[str, list[Any]]:
        """The columns of ``to_frame`` as plain lists, with ``None`` for what is not there."""
        return table.table(self._tracker)

    def to_frame(self) -> Any:
        """A DataFrame with a row for each task, as things stand: it never waits. It needs pandas."""
        return frame.to_frame(self._tracker)

    def history(self) -> Any:
        """A DataFrame with a row for each step that a task has reported so far. It needs pandas."""
        self._tracker.note_use()
        return frame.history(self._tracker)

    def to_optuna(self, metric: str | None = None, mode: Mode | None = None) -> Any:
        """An in-memory Optuna ``Study`` with a trial for each row, for Optuna's plots and importances.

        ``metric`` and ``mode`` are as for ``best``. In a plain sweep they default to ``"result"`` and
        ``"min"``, as in ``search``.
        """
        _check_metric(metric, mode)
        return optuna_study.to_optuna(self._tracker, metric, mode)

    def best(self, metric: str | None = None, mode: Mode | None = None) -> Task[R]:
        """The task with the best number in that column of ``to_frame``. It never waits.

        Tasks that have failed or were cancelled are passed over. ``mode`` is ``"min"`` or ``"max"``.
        A search or a pruned sweep knows its own metric and mode, so they can be left out.
        """
        return self.top(1, metric, mode)[0]

    def top(self, k: int, metric: str | None = None, mode: Mode | None = None) -> list[Task[R]]:
        """The best ``k`` tasks, best first, by the rules of ``best``. So far there may be fewer."""
        if (count := as_integer(k)) is None or count < 1:
            raise OptionError(f"k={reprlib.repr(k)} is not valid. Expected a number of tasks, from 1 up.")
        _check_metric(metric, mode)
        return [Task(self._tracker, *place) for place in best.top(self._tracker, metric, mode)[:count]]

    def plot(
        self, metric: str | None = None, mode: Mode | None = None, *, by: str | Sequence[str] | None = None
    ) -> Any:
        """A matplotlib figure with each task's curve of ``metric``. Of many, ``mode`` tells which are best.

        With ``by``, it shows each task's last value against that argument, or against each of several.
        With neither, it shows each task's wait and run, and memory used against memory asked.
        """
        _check_metric(metric, mode)
        if by is not None:
            return argument_plot.plot(self._tracker, metric, mode, by)
        if metric is None:
            return plot.plot(self._tracker.refresh())
        self._tracker.require_trust()
        self._tracker.note_use()
        sweep = self._tracker.refresh_anew()
        if curves.objectives(sweep) and not curve_plot.has_curves(sweep, metric):
            return argument_plot.plot(self._tracker, metric, mode, "task")  # A returned number has no curve.
        return curve_plot.plot(sweep, metric, mode)

    def watch(self, metric: str | None = None, mode: Mode | None = None) -> None:
        """Return at once, and keep the cell's output current until every task has ended.

        With a ``metric``, the output has its curves too, as in ``plot``. Outside a notebook, it prints lines.
        """
        _check_metric(metric, mode)
        watching.watch(self._tracker, metric, mode)

    def cancel(self, only: Choice | Iterable[Choice] | None = None) -> None:
        """Stop every task that has not ended, or the given tasks or indices. Stored results stay."""
        if self._tracker.cancel(None if only is None else self._ids(only)):
            self._warn_if_copy("cancel")

    def prune(self, only: Choice | Iterable[Choice]) -> None:
        """Make ``context().pruned`` true for the given tasks or indices. Each task decides when it stops."""
        if self._tracker.prune(self._ids(only)):
            self._warn_if_copy("prune")

    def _ids(self, only: Choice | Iterable[Choice]) -> list[int]:
        self._tracker.find_submissions()
        return list(map(self._id_of, items.selectors(only)))

    def _id_of(self, choice: object) -> int:
        if isinstance(choice, Task):
            return choice._id_in(self._tracker.snapshot)
        # A mask of booleans would otherwise be taken for the indices 0 and 1.
        if isinstance(choice, bool) or not (isinstance(choice, str) or hasattr(choice, "__index__")):
            raise OptionError(
                f"only= cannot take {reprlib.repr(choice)}. "
                "Expected tasks or indices, such as frame.index[frame.loss > 1]."
            )
        return self[cast("int", choice)].id

    def _warn_if_copy(self, action: str) -> None:
        if any(is_copy(snapshot.submission) for snapshot in self._tracker.snapshot.submissions.values()):
            warn(f"{self.folder} is a copy, so its jobs go on. To end them, {action} the original sweep.")

    def extend(
        self,
        fn: Callable[..., R],
        args_list: Iterable[Any],
        /,
        *,
        resources: Resources | None = None,
        **options: Unpack[SlurmJobKwargs],
    ) -> list[Task[R]]:
        """Submit more tasks into new rows, and return them.

        They get the options of the sweep's latest submission that was no retry, changed by ``options``; but
        not its ``hold``, ``begin``, ``resources`` or ``dependency`` on jobs. A wait that has already begun
        does not see them.

        Raises:
            OptionError, SerializationError, SubmitError: As for ``submit_array``. The sweep is as it was.
        """
        with links.submitting_to(self.folder.parent):
            return rerun.extend(self._tracker, fn, args_list, options, resources)

    def retry(
        self,
        fn: Callable[..., R] | None = None,
        only: rerun.Selector | Iterable[rerun.Selector] | None = None,
        *,
        resources: Resources | None = None,
        keep_checkpoint: bool = False,
        **options: Unpack[SlurmJobKwargs],
    ) -> Self:
        """Run tasks again, into the same rows, and return the sweep.

        Args:
            fn: Today's function, with today's code frozen anew. Without it, the stored code runs.
            only: Tasks, indices or error types. The default is every task that failed, was cancelled, or
                was left without a job by an interrupted submission; and every task of a later stage
                that has read an input which was retried since.
            resources: As for ``submit_array``.
            keep_checkpoint: Go on from each task's checkpoint and workdir even though the code, an input or
                an option such as ``environment`` has changed. Otherwise such a task starts afresh.
            options: Changes to the options that the tasks had.

        Raises:
            OptionError: An option is not valid, or a chosen task has not ended.
            SubmitError: Slurm refused the job. The sweep is as it was.
        """
        with links.submitting_to(self.folder.parent):
            rerun.retry(self._tracker, fn, only, options, resources, keep_checkpoint)
        return self

    def delete(self) -> None:
        """Cancel what has not ended, and remove the folder. In a copy, the original's jobs are spared."""
        pipeline.delete(self._tracker)


def _check_metric(metric: object, mode: object) -> None:
    if not isinstance(metric, str | None):
        raise OptionError(f"metric={metric!r} is not valid. Expected one name, such as 'loss'.")
    if mode is not None:
        check_mode(mode)


def _reopen(*paths: str) -> Sweep[Any]:
    """Stored pickles name this function: it must stay importable from here."""
    return Sweep(SweepTracker.at_any_of(paths))


class _Unseen:
    """The tasks that ``as_completed`` has yet to give. One that is retried after that is not given again."""

    def __init__(self, tracker: SweepTracker, rows: Sequence[int]) -> None:
        self.rows = rows
        self._tracker = tracker
        self._index_of = {task: index for index, task in enumerate(rows)}

    def __bool__(self) -> bool:
        return bool(self._index_of)

    def take(self, look: Look) -> list[Task[Any]]:
        return [Task(self._tracker, self._index_of.pop(t), t) for t in look.ended if t in self._index_of]


class _InOrder:
    """Values in input order, each loaded once all before it have ended."""

    def __init__(self, tracker: SweepTracker, rows: Sequence[int], return_exceptions: bool) -> None:
        self.rows = rows
        self.values: list[Any] = []
        self._tracker = tracker
        self._return_exceptions = return_exceptions

    def advance(self, snapshot: SweepSnapshot) -> BaseException | None:
        """Returns the error that is to be raised, once it is reached."""
        while (index := len(self.values)) < len(self.rows) and snapshot.verdict(self.rows[index]).final:
            task: Task[Any] = Task(self._tracker, index, self.rows[index])
            values, error = task._outcome(snapshot)
            if error is not None and not self._return_exceptions:
                return self._root_of(error) if snapshot.roles and isinstance(error, TaskCancelled) else error
            self.values.append(values[0] if error is None else error)
        return None

    def _root_of(self, cancellation: TaskCancelled) -> BaseException:
        """In a group, the failure that had the other roles cancelled."""
        errors = (task.exception() for task in Sweep[Any](self._tracker))
        return next((e for e in errors if not isinstance(e, TaskCancelled | None)), cancellation)
