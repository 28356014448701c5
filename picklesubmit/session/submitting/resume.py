"""Carrying a named sweep on with a new list: what is done or in flight stays, and the rest is submitted."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import OptionError, SerializationError, warn
from ...picklerunner import records
from ...picklerunner.pickling import name_in_script
from ..items import Call, name_of
from ..state import NOT_SUBMITTED, State
from ..tracking.sweep_tracker import SweepTracker
from ..usercode.definitions import AsStored, changed_files, differences, listed
from ..usercode.fingerprint import Fingerprints
from . import pipeline, staging
from .batch import Input, TaskBatch
from .spec import SubmissionSpec

_MAY_AFFECT_RESULTS = ("environment", "setup_commands")


def resume(
    tracker: SweepTracker,
    order: SubmissionSpec,
    fn: Callable[..., Any],
    calls: Mapping[int, Call],
    *,
    anyway: bool,
) -> None:
    tracker.require_trust()
    if tracker.roles:
        raise OptionError(f"{tracker.manifest.name!r} is a group, which cannot be resumed. Use another name.")
    tracker.refresh()
    known = set(tracker.watches)
    loader = AsStored(tracker.folder)
    old, new = loader.fingerprints(), Fingerprints()
    stored = _stored_tasks(tracker, loader, old)
    fresh_ids = itertools.count(max(tracker.tasks, default=-1) + 1)
    try:
        matches = (stored.get(new.of((call.args, call.kwargs))) for call in calls.values())
        rows = [same.popleft() if same else next(fresh_ids) for same in matches]
        changes = _changes(tracker, fn, old, new)
    except RecursionError:
        raise SerializationError(
            "Cannot resume: an argument or global is nested too deeply to compare."
        ) from None
    if changes and not anyway:
        raise OptionError(
            f"Cannot resume sweep {tracker.manifest.name!r}, because its code has changed: "
            f"{listed(changes)}. Pass resume='anyway' to keep the old results, "
            "or leave resume out to start a new sweep."
        )
    earlier = tracker.watches[max(known)].submission.options
    if altered := [name for name in _MAY_AFFECT_RESULTS if earlier.get(name) != order.options.get(name)]:
        warn(
            f"{' and '.join(altered)} changed since the last submission. "
            "The tasks that are kept ran without that."
        )
    inputs = [
        Input(task, index, calls[index], tracker.attempts(task))
        for index, task in enumerate(rows)
        if not _is_kept(tracker, task)
    ]
    if inputs or changes or rows != tracker.rows:
        batch = TaskBatch(fn, inputs, rows, list(filter(name_in_script, new.met)))
        pipeline.start(tracker, staging.stage(tracker.folder, [order], [batch]), planned_beside=known)


def _stored_tasks(
    tracker: SweepTracker, loader: AsStored, fingerprints: Fingerprints
) -> dict[bytes, deque[int]]:
    """By the value of their arguments. Hidden tasks count too; among equals, those that stay come first."""
    stored: dict[bytes, deque[int]] = defaultdict(deque)
    # The newest submissions first, since the first definition of each name is the one that is compared.
    keys = {}
    for task in sorted(tracker.tasks, key=lambda task: -tracker.owner(task).submission.created):
        try:
            keys[task] = fingerprints.of(loader.load(tracker.owner(task).input(task)))
        except Exception:  # Arguments that no longer load cannot equal any in the new list.
            continue
    for task in sorted(keys, key=lambda task: (not _is_kept(tracker, task), task)):
        stored[keys[task]].append(task)
    return stored


def _is_kept(tracker: SweepTracker, task: int) -> bool:
    if task not in tracker.tasks:
        return False
    verdict = tracker.verdict(task)
    if verdict.reason == NOT_SUBMITTED:
        return not tracker.owner(task).never_submitted(task)
    return verdict.state not in (State.FAILED, State.CANCELLED)


def _changes(
    tracker: SweepTracker, fn: Callable[..., Any], in_items: Fingerprints, new: Fingerprints
) -> list[str]:
    """Since the user last gave a function: by doing so they accepted what had changed before."""
    submissions = (watch.submission for watch in reversed(tracker.watches.values()))
    latest = next(submission for submission in submissions if submission.code_from == submission.number)
    loader = AsStored(tracker.folder)
    old = loader.fingerprints()
    try:
        stored, *_ = [old.of(loader.load(record)) for record in records.read_all(latest.folder.function)]
    except Exception:
        stored = None
    changes = [] if stored == new.of(fn) else [f"function {name_of(fn)}"]
    changes += differences(in_items.definitions | old.definitions, new.definitions)
    return changes + changed_files(latest)
