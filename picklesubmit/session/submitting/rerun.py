"""Running some of a sweep's tasks again, or more tasks, as a further submission in the same folder."""

from __future__ import annotations

import contextlib
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...errors import OptionError, SerializationError, warn
from ...options import layers, profiles, retrying
from ...picklerunner import records
from ...picklerunner.pickling import find_in_script
from ...picklerunner.protocol import RunnerSettings
from ...picklerunner.records import DamagedRecord, Record
from .. import items
from ..items import Call
from ..state import State
from ..store.descriptions import Submission
from ..task import Task
from ..tracking.submission_tracker import SubmissionTracker
from ..tracking.sweep_tracker import SweepTracker
from ..usercode.definitions import AsOfToday, AsStored, changed_files, differences, listed
from ..usercode.fingerprint import Fingerprints
from . import pipeline, spec, staging
from .batch import Input, TaskBatch

Selector = int | type[BaseException]


def retry(
    tracker: SweepTracker,
    fn: Callable[..., Any] | None,
    only: Selector | Iterable[Selector] | None,
    options: Mapping[str, object],
) -> None:
    tracker.require_trust()
    changes = profiles.with_profile(layers.normalise(options))
    tracker.refresh()
    known = set(tracker.watches)
    chosen = _choose(tracker, only)
    if tracker.roles and chosen:
        chosen = _whole_group(tracker, fn, changes)
    index_of = {tracker.rows[task.index]: task.index for task in chosen}
    # Tasks from different submissions keep their own function and options.
    owned = tracker.by_owner(index_of)
    orders = [_order(tracker, watch.submission, changes, same_code=fn is None) for watch in owned]
    try:
        inputs = {task: tracker.owner(task).input(task) for task in index_of}
        calls = _stored_calls(tracker, inputs, owned) if fn is None else _todays_calls(tracker, inputs, fn)
    except DamagedRecord as error:
        raise SerializationError(f"Cannot retry: {error}. Submit those tasks anew.") from None
    if fn is not None:
        items.check_calls(
            fn, {index_of[task]: call for task, call in calls.items() if isinstance(call, Call)}
        )
    batches = [
        TaskBatch(
            watch.submission if fn is None else fn,
            [Input(task, index_of[task], calls[task], tracker.attempts(task)) for task in tasks],
        )
        for watch, tasks in owned.items()
    ]
    jobs = [([order], [batch]) for order, batch in zip(orders, batches, strict=True)]
    if tracker.roles and chosen:
        by_role = dict(zip(tracker.roles, orders, strict=True))
        jobs = [(list(spec.as_group(by_role, may_reorder=False).values()), batches)]
    for job in jobs:
        pipeline.start(tracker, parts := staging.stage(tracker.folder, *job), planned_beside=known)
        known.update(part.submission.number for part in parts)


def extend(
    tracker: SweepTracker, fn: Callable[..., Any], args_list: Iterable[Any], options: Mapping[str, object]
) -> range:
    """Returns the new rows."""
    tracker.require_trust()
    if tracker.roles:
        raise OptionError(f"{tracker.manifest.name!r} is a group, whose roles are fixed. Submit a new one.")
    changes = profiles.with_profile(layers.normalise(options))
    calls = items.checked_calls(fn, args_list)
    tracker.find_submissions()
    known, first_row, first_id = set(tracker.watches), len(tracker.rows), max(tracker.tasks, default=-1) + 1
    order = _order(tracker, tracker.watches[max(known)].submission, changes, same_code=False)
    inputs = [Input(first_id + place, first_row + place, call) for place, call in calls.items()]
    if inputs:
        batch = TaskBatch(fn, inputs, [*tracker.rows, *(each.task for each in inputs)])
        pipeline.start(tracker, staging.stage(tracker.folder, [order], [batch]), planned_beside=known)
    return range(first_row, first_row + len(inputs))


def _whole_group(tracker: SweepTracker, fn: object, changes: layers.Layer) -> list[Task[Any]]:
    """The roles may need one another, so they run again together."""
    if fn is not None and len(tracker.roles) > 1:
        raise OptionError(
            "Each role has a function of its own. To run today's code, call submit_group again."
        )
    layers.check_for_group(changes)
    return sorted(_choose(tracker, range(len(tracker.roles))), key=lambda task: tracker.rows[task.index])


def _order(
    tracker: SweepTracker, earlier: Submission, changes: layers.Layer, *, same_code: bool
) -> spec.SubmissionSpec:
    if same_code and "snapshot" in changes:
        raise OptionError(
            "snapshot= chooses today's code, which needs today's function: retry(fn, snapshot=...)."
        )
    dry_run, is_remote = tracker.manifest.dry_run, "host" in earlier.options
    if earlier.backend == "slurm" and changes.get("host", host := earlier.options.get("host")) != host:
        raise OptionError(f"host={changes['host']!r} is not where these tasks ran. Submit a new sweep there.")
    where = {"chdir": RunnerSettings.read(earlier.folder.runner_settings).working_directory}
    # These were conditions on the first start. A sweep that was waited for must still succeed first.
    sweeps = [
        part for part in earlier.asked.get("dependency", ()) if os.path.isabs(part) and os.path.isdir(part)
    ]
    lapsed = {"hold": None, "begin": None, "dependency": sweeps or None}
    fixed = layers.FIXED_IN_A_GROUP if tracker.roles else {}
    options = retrying.changed(where | earlier.asked, lapsed | changes | fixed)
    options.setdefault("name", tracker.manifest.name)
    needs_own_python = same_code and not (is_remote or "python" in options or "container" in options)
    order = spec.prepare(
        options | ({"python": earlier.python} if needs_own_python else {}),
        earlier.backend,
        dry_run,
        tracker.folder.path,
        earlier.python_version if same_code else spec.PYTHON_VERSION,
    )
    if needs_own_python:  # It goes with the stored code, and a later retry may bring today's.
        del order.asked["python"]
    return order


def _todays_calls(
    tracker: SweepTracker, inputs: dict[int, Record], fn: Callable[..., Any]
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
    tracker: SweepTracker, inputs: dict[int, Record], watches: Iterable[SubmissionTracker]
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


def _choose(tracker: SweepTracker, only: Selector | Iterable[Selector] | None) -> list[Task[Any]]:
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
