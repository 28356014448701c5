"""All that the adapters, such as ``cli/`` and ``_executor.py``, may use beyond the public names.

The functions here take and return plain data, so that the internals can change without the adapters.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._submit import BackendName as BackendName
from .errors import FolderUnreadable, OptionError, PickleSubmitError, Reason
from .errors import require as require
from .options import layers, profiles
from .options.units import parse_duration as parse_duration
from .picklerunner.pickling import module_objects
from .picklerunner.pickling.pickles import dump, invoke
from .picklerunner.script_state import library_settings
from .session import catalog, frames, items, report
from .session.arguments.item_states import ItemStates, State
from .session.catalog import PathName as PathName
from .session.display import cluster, metrics_table
from .session.display.metrics_table import Brief as Brief
from .session.display.overview import COLOURS as COLOURS
from .session.hosts.posix import require_posix
from .session.payload import seeds, unpicklable
from .session.scheduler import queue
from .session.scheduler.controller import Controller
from .session.script_state import capture
from .session.store import output
from .session.sweep import Sweep
from .session.task import Task
from .session.text import printable as printable
from .session.usercode.pinning import PinnedSources


class Configuration(NamedTuple):
    """What an executor must know of its keywords before it submits anything."""

    folder: Path
    is_named: bool
    array_parallelism: int | None
    workers: int | None


class FunctionCall(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The libraries' settings at the call, and what has made the copies of the arguments.
    settings: dict[str, library_settings.Values]
    states: ItemStates


def configure(folder: PathName | None, options: Mapping[str, object]) -> Configuration:
    """Check the keywords, and merge them with the user's profiles."""
    root, given = catalog.root_folder(folder), layers.normalise(options)
    merged = profiles.merge_with_files(given).options
    return Configuration(root, "name" in given, merged.get("array_parallelism"), merged.get("workers"))


class CallTaker:
    """Takes an executor's calls as they are in the caller's thread, for another thread to submit later."""

    def __init__(self) -> None:
        self._sources = PinnedSources()
        self._seeds: seeds.Seeds | None = None
        self.forget()

    def forget(self) -> None:
        """Frees the copies of large objects. Later calls then share no data with earlier ones."""
        self._states = ItemStates(may_skip_checks=False)
        self._last_function: tuple[object, Callable[..., Any]] | None = None

    def take(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionCall:
        states = self._states
        function = states.take(fn)
        if _overlap(function, (args, kwargs), states):
            # As in submit(model.fit, optimiser). Copied apart, the two would lose what they have in common.
            fn, args, kwargs = states.copy(states.take((fn, args, kwargs)))
        else:
            fn, (args, kwargs) = (
                self._copy_of_function(function, states),
                states.copy(states.take((args, kwargs))),
            )
        return self._with(fn, [items.Call(args, kwargs)], states)[0]

    def take_all(self, fn: Callable[..., Any], rows: Iterable[tuple[Any, ...]]) -> list[FunctionCall]:
        """Each row has a call's positional arguments, which are not checked against ``fn``."""
        states = ItemStates(may_skip_checks=True)
        function = states.take(fn)
        # A row that has something in common with the function brings its own copy of it.
        marked = ((fn if _overlap(function, row, states) else None, *row) for row in rows)
        copies = [call.args for call in items.copied_calls(marked, states)]
        plain = [items.Call(row[1:], {}) for row in copies]
        calls = self._with(self._copy_of_function(function, states), plain, states)
        return [
            call if row[0] is None else call._replace(fn=row[0])
            for call, row in zip(calls, copies, strict=True)
        ]

    def _with(
        self, fn: Callable[..., Any], calls: list[items.Call], states: ItemStates
    ) -> list[FunctionCall]:
        items.check_function(fn)
        self._seeds = self._seeds or seeds.Seeds()
        settings = capture.current_settings()
        return [FunctionCall(fn, call.args, call.kwargs, settings, states) for call in calls]

    def _copy_of_function(self, taken: object, states: ItemStates) -> Callable[..., Any]:
        """A partial or a method holds arguments too. While it stays the same, the calls share one copy."""
        last = self._last_function
        if not (last and isinstance(taken, State) and isinstance(last[0], State) and taken.is_like(last[0])):
            last = self._last_function = taken, states.copy(taken)
        return last[1]

    @contextlib.contextmanager
    def submitting(self, calls: Sequence[FunctionCall]) -> Iterator[None]:
        """The calls must have the same settings."""
        assert self._seeds
        originals = ChainMap(*(states.originals for states in {call.states for call in calls}))
        with (
            self._sources.in_use(),
            seeds.in_use(self._seeds),
            capture.with_settings(calls[0].settings),
            module_objects.with_originals(dict(originals)),
        ):
            yield


def _overlap(function: object, arguments: object, states: ItemStates) -> bool:
    if not (isinstance(function, State) and function.has_members):  # A plain function has none.
        return False
    return isinstance(taken := states.take(arguments), State) and function.overlaps(taken)


def have_same_settings(one: FunctionCall, other: FunctionCall) -> bool:
    """A library that only one of the two has imported counts with its defaults."""
    if one.settings is other.settings:
        return True
    for name in one.settings.keys() | other.settings.keys():
        old, new = one.settings.get(name), other.settings.get(name)
        if old is None or new is None:
            old, new = (library_settings.not_default(name, values or {}) for values in (old, new))
        if len(old) != len(new) or library_settings.differing(old, new):
            return False
    return True


def as_one_array(calls: Sequence[FunctionCall]) -> tuple[str, Callable[..., Any], list[Any]]:
    """A name, a function and an ``args_list`` with which ``submit_array`` makes all these calls."""
    fn, name = calls[0].fn, items.name_of(calls[0].fn)
    if all(call.fn is fn for call in calls):
        args_list = [items.Call(call.args, call.kwargs) for call in calls]
        with contextlib.suppress(OptionError):
            items.check_calls(fn, dict(enumerate(args_list)))
            return name, fn, args_list
    # Each task carries its own function. A call that does not fit then fails alone, with a TypeError.
    return name, invoke, [items.Call((call.fn, *call.args), call.kwargs) for call in calls]


def why_unpicklable(call: FunctionCall) -> Exception | None:
    parts = {items.name_of(call.fn): call.fn, "args": call.args, "kwargs": call.kwargs}
    with module_objects.submitting():
        try:
            dump(parts)
        except Exception as error:
            return unpicklable.explain(error, parts)
    return None


def is_outage(error: BaseException) -> bool:
    """Whether the error only says that the sweep's folder cannot be read for now."""
    return isinstance(error, FolderUnreadable)


def reason_of(error: BaseException) -> Reason | None:
    return error._reason if isinstance(error, PickleSubmitError) else None


def latest_metrics(sweep: Sweep[Any]) -> list[dict[str, Any]]:
    """For each task that has reported. Unlike the sweep's table, it needs no pickle."""
    return [metrics._asdict() for metrics in metrics_table.latest(sweep._tracker.refresh())]


def brief_metrics(sweep: Sweep[Any]) -> Brief | None:
    return metrics_table.brief(sweep._tracker.refresh())


def tasks_in(sweep: Sweep[Any], states: Collection[str]) -> list[int]:
    verdicts = sweep._tracker.refresh_and_feed().verdicts()
    return [index for index, verdict in enumerate(verdicts) if verdict.state.value in states]


def task_details(sweep: Sweep[Any], indices: Sequence[int]) -> list[dict[str, Any]]:
    """For each of these tasks, its state, all its arguments and its metrics. No result is loaded."""
    sweep._tracker.require_trust()
    return metrics_table.details(sweep._tracker.snapshot, indices)


def task_listing(sweep: Sweep[Any], indices: Sequence[int]) -> Brief:
    """The short table with a row for each of these tasks."""
    sweep._tracker.require_trust()
    return metrics_table.listing(sweep._tracker.snapshot, indices)


def surroundings_of(task: Task[Any]) -> tuple[str | None, list[str]]:
    """The task's working directory, unless that is on another host; and its own import path."""
    task._tracker.require_trust()
    submission = task._tracker.snapshot.owner(task.id).submission
    settings = submission.runner_settings()
    directory = None if submission.node_root else settings.working_directory
    return directory, [*settings.path_before, *settings.path_after]


def output_reader(task: Task[Any], stream: output.Stream) -> Callable[[], Iterator[bytes]]:
    """Each call of the result gives, block by block, what the task has printed since the last."""
    cursor = output.Cursor()
    return lambda: cursor.new_blocks(task._tracker.output(task.id, stream, 0))


def is_unused_since(sweep: Sweep[Any], moment: float) -> bool:
    return report.is_unused_since(sweep._tracker.refresh(), moment)


def only_looking(sweep: Sweep[Any]) -> Sweep[Any]:
    """The handle then never queues a job, as it would for a fed sweep that has lost its keeper."""
    sweep._tracker.may_feed = False
    return sweep


def host_with_more(sweep: Sweep[Any]) -> str | None:
    """The host, if the sweep was retried or added to there."""
    return sweep._tracker.host_with_more()


def needed_by_live(folder: PathName | None) -> dict[str, str]:
    """For each sweep that a live one needs, the name of its folder and of that one's."""
    return catalog.needed_by_live(catalog.root_folder(folder))


def rows_of_frame(value: object, most: int) -> list[dict[str, Any]] | None:
    """``None`` unless it is a data frame of at most so many rows. A lazy frame is not evaluated."""
    return frames.rows(value, most) if frames.is_frame(value) and hasattr(value, "__len__") else None


def describe_cluster(options: Mapping[str, object]) -> cluster.Description:
    """Ask the cluster that these keywords of ``submit_array`` lead to what it offers."""
    require_posix()
    return cluster.describe(profiles.merge_with_files(layers.normalise(options)).options)


def look_for_job(job_id: str, folder: Path, options: Mapping[str, Any]) -> queue.Sighting:
    """Ask squeue for a job of the sweep in ``folder``. ``options`` are those of its ``Plan``."""
    return queue.look_for(job_id, folder.name, Controller.of(options))
