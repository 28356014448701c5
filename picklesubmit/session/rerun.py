"""Running some of a sweep's tasks again, as a further submission in the same folder."""

from __future__ import annotations

import contextlib
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..errors import OptionError, SerializationError, warn
from ..options import layers
from ..picklerunner import records
from ..picklerunner.pickling import find_in_script
from ..picklerunner.protocol import RunnerSettings
from ..picklerunner.records import DamagedRecord, Record
from . import items, launch, staging
from .definitions import AsOfToday, AsStored, changed_files, differences, listed
from .fingerprint import Fingerprints
from .items import Call
from .state import State
from .stored import Submission
from .task import Task
from .tracker import Tracker
from .watch import Watch
from .work import Input, Work

Selector = int | type[BaseException]


def retry(
    tracker: Tracker,
    fn: Callable[..., Any] | None,
    only: Selector | Iterable[Selector] | None,
    options: Mapping[str, object],
) -> None:
    tracker.require_trust()
    changes = layers.normalise(options)
    tracker.refresh()
    known = set(tracker.watches)
    index_of = {tracker.rows[task.index]: task.index for task in _choose(tracker, only)}
    # Tasks from different submissions keep their own function and options.
    groups = tracker.by_owner(index_of)
    orders = {watch: _order(tracker, watch.submission, changes, same_code=fn is None) for watch in groups}
    try:
        inputs = {task: tracker.owner(task).input(task) for task in index_of}
        calls = _stored_calls(tracker, inputs, groups) if fn is None else _todays_calls(tracker, inputs, fn)
    except DamagedRecord as error:
        raise SerializationError(f"Cannot retry: {error}. Submit those tasks anew.") from None
    if fn is not None:
        items.check_calls(
            fn, {index_of[task]: call for task, call in calls.items() if isinstance(call, Call)}
        )
    for watch, tasks in groups.items():
        work = [Input(task, index_of[task], calls[task], tracker.attempts(task)) for task in tasks]
        function = watch.submission if fn is None else fn
        submission = staging.add_submission(tracker.folder, orders[watch], Work(function, work))
        launch.start(tracker, submission, orders[watch], planned_beside=known)
        known.add(submission.number)


def _order(tracker: Tracker, earlier: Submission, changes: layers.Layer, *, same_code: bool) -> staging.Order:
    if same_code and "snapshot" in changes:
        raise OptionError(
            "snapshot= chooses today's code, which needs today's function: retry(fn, snapshot=...)."
        )
    where = {"chdir": RunnerSettings.read(earlier.folder.runner_settings).working_directory}
    # The first three were conditions on the first start.
    options = layers.merge(
        where | earlier.options, {"hold": None, "begin": None, "dependency": None, **changes}
    )
    with_python = {"python": earlier.python} | options if same_code else options
    order = launch.prepare(with_python, earlier.backend, tracker.manifest.dry_run, tracker.folder.path)
    return order._replace(options=options)


def _todays_calls(
    tracker: Tracker, inputs: dict[int, Record], fn: Callable[..., Any]
) -> dict[int, Call | bytes]:
    """The arguments hold their classes by value, so as they are they would bring the old methods along."""
    items.check_function(fn)
    loader = AsOfToday(tracker.folder)
    try:
        calls = {task: Call(*loader.load(record)) for task, record in inputs.items()}
    except DamagedRecord:
        raise
    except Exception as error:
        raise SerializationError(
            f"Cannot retry: the stored arguments do not load with today's code: {error!r}. "
            "Submit the list again, with the sweep's name and resume='anyway'."
        ) from error
    _warn_of_old_classes(calls.values(), fn)
    return dict(calls)


def _warn_of_old_classes(calls: Iterable[Call], fn: Callable[..., Any]) -> None:
    """Those that the script did not have under their own name cannot be replaced with certainty."""
    stored, today = Fingerprints(), Fingerprints()
    with contextlib.suppress(RecursionError):
        stored.of([(call.args, call.kwargs) for call in calls])
        today.of(fn)
    newer = {each.__qualname__: each for each in today.met}
    old = [
        f"class {each.__qualname__}"
        for each in stored.met
        if isinstance(each, type)
        and each not in today.met
        and (newer.get(each.__qualname__) or find_in_script(each.__qualname__) or each) is not each
    ]
    if old:
        warn(
            f"The stored arguments keep the old definition of {listed(old)}. "
            "To use today's, submit the list again, with the sweep's name and resume='anyway'."
        )


def _stored_calls(
    tracker: Tracker, inputs: dict[int, Record], watches: Iterable[Watch]
) -> dict[int, Call | bytes]:
    loader = AsStored(tracker.folder)
    old, new, script = loader.fingerprints(), Fingerprints(), vars(sys.modules["__main__"])
    changes = [change for watch in watches for change in changed_files(watch.submission)]
    with contextlib.suppress(Exception):  # What does not load here may still load on the node.
        if any(getattr(value, "__module__", None) == "__main__" for value in list(script.values())):
            functions = [records.read_all(watch.submission.folder.function)[0] for watch in watches]
            for record in (*functions, *inputs.values()):
                old.of(loader.load(record))
            new.of(
                [find_in_script(name.split()[1]) for name in old.definitions if not name.startswith("global")]
            )
    if changes := differences(old.definitions, new.definitions) + changes:
        warn(
            f"retry() runs the code as it was submitted, though this has changed since: {listed(changes)}. "
            "To run today's code, pass the function: retry(fn)."
        )
    return {task: record.read() for task, record in inputs.items()}


def _choose(tracker: Tracker, only: Selector | Iterable[Selector] | None) -> list[Task[Any]]:
    count = len(tracker.rows)
    states = [tracker.verdict(task).state for task in tracker.rows]
    unsuccessful = [index for index, state in enumerate(states) if state in (State.FAILED, State.CANCELLED)]
    if only is None:
        return [Task(tracker, index) for index in unsuccessful]

    indices: set[int] = set()
    kinds: list[type[BaseException]] = []
    for selector in only if isinstance(only, Iterable) and not isinstance(only, str) else [only]:
        if isinstance(selector, type) and issubclass(selector, BaseException):
            kinds.append(selector)
        elif (
            isinstance(selector, numbers.Integral)
            and not isinstance(selector, bool)
            and -count <= selector < count
        ):
            indices.add(int(selector) % count)
        else:
            raise OptionError(
                f"only={selector!r} is not valid. Expected exception types, or indices from 0 to {count - 1}."
            )
    if live := sorted(index for index in indices if states[index] in (State.PENDING, State.RUNNING)):
        raise OptionError(f"Task {live[0]} is still {states[live[0]]}. Wait for it or cancel it, then retry.")
    # By name, since running a cell again makes a new class of an exception that it defines.
    names = {(kind.__module__, kind.__qualname__) for kind in kinds}
    for index in unsuccessful if kinds else ():
        if any(
            (base.__module__, base.__qualname__) in names
            for base in type(Task(tracker, index).exception()).__mro__
        ):
            indices.add(index)
    return [Task(tracker, index) for index in sorted(indices)]
