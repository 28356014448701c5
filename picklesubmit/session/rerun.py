"""Running some of a sweep's tasks again, as a further submission in the same folder."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..errors import OptionError, SerializationError
from ..options import layers
from ..picklerunner import records
from ..picklerunner.records import DamagedRecord
from . import items, launch, staging
from .state import State
from .task import Task
from .tracker import Tracker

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
    chosen = {task._id: task for task in _choose(tracker, only)}
    if fn is not None:
        items.check_function(fn)
        items.check_calls(fn, {task.index: task._call() for task in chosen.values()})
    # Tasks from different submissions keep their own function and options.
    orders = {
        watch: launch.prepare(
            # They were conditions on the first start.
            layers.merge(
                watch.submission.options, {"hold": None, "begin": None, "dependency": None, **changes}
            ),
            watch.submission.backend,
            tracker.manifest.dry_run,
            tracker.folder.path,
        )
        for watch in tracker.by_owner(chosen)
    }
    for watch, ids in tracker.by_owner(chosen).items():
        try:
            function = records.read_all(watch.submission.folder.function)[0].read() if fn is None else fn
            inputs = [staging.Input(i, watch.input(i).read(), tracker.attempts(i)) for i in sorted(ids)]
        except DamagedRecord as error:
            raise SerializationError(f"Cannot retry: {error}. Submit those tasks anew.") from None
        submission = staging.add_submission(tracker.folder, orders[watch], staging.Work(function, inputs))
        launch.start(tracker, submission, orders[watch])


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
    if kinds:
        indices.update(i for i in unsuccessful if isinstance(Task(tracker, i).exception(), tuple(kinds)))
    return [Task(tracker, index) for index in sorted(indices)]
