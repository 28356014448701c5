"""Carrying a named sweep on with a new list: what is done or in flight stays, and the rest is submitted."""

from __future__ import annotations

import itertools
import os
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import OptionError, SerializationError
from ..picklerunner import records
from ..picklerunner.frozen import Archive
from . import launch, staging
from .definitions import AsStored, differences
from .fingerprint import Fingerprints
from .items import Call, name_of
from .state import NOT_SUBMITTED, State
from .stored import Submission
from .tracker import Tracker
from .work import Input, Work

_MOST_CHANGES_SHOWN = 8


def resume(
    tracker: Tracker, order: staging.Order, fn: Callable[..., Any], calls: Mapping[int, Call], *, anyway: bool
) -> None:
    tracker.require_trust()
    tracker.refresh()
    known = set(tracker.watches)
    old, new = Fingerprints(), Fingerprints()
    stored = _stored_tasks(tracker, old)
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
        more = len(changes) - _MOST_CHANGES_SHOWN
        raise OptionError(
            f"Cannot resume sweep {tracker.manifest.name!r}, because its code has changed: "
            f"{', '.join(changes[:_MOST_CHANGES_SHOWN])}{f' and {more} more' * (more > 0)}. "
            "Pass resume='anyway' to keep the old results, or leave resume out to start a new sweep."
        )
    inputs = [
        Input(task, index, calls[index], tracker.attempts(task))
        for index, task in enumerate(rows)
        if not _is_kept(tracker, task)
    ]
    if inputs or changes or rows != tracker.rows:
        submission = staging.add_submission(
            tracker.folder, order, Work(fn, inputs, rows, list(new.defined.values()))
        )
        launch.start(tracker, submission, order, planned_beside=known)


def _stored_tasks(tracker: Tracker, fingerprints: Fingerprints) -> dict[bytes, deque[int]]:
    """By the value of their arguments. Hidden tasks count too; among equals, those that stay come first."""
    loader = AsStored(tracker.folder)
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


def _is_kept(tracker: Tracker, task: int) -> bool:
    if task not in tracker.tasks:
        return False
    verdict = tracker.verdict(task)
    if verdict.reason == NOT_SUBMITTED:
        return not tracker.owner(task).never_submitted(task)
    return verdict.state not in (State.FAILED, State.CANCELLED)


def _changes(
    tracker: Tracker, fn: Callable[..., Any], in_items: Fingerprints, new: Fingerprints
) -> list[str]:
    """Since the user last gave a function: by doing so they accepted what had changed before."""
    submissions = (watch.submission for watch in reversed(tracker.watches.values()))
    latest = next(submission for submission in submissions if submission.code_from == submission.number)
    old, loader = Fingerprints(), AsStored(tracker.folder)
    try:
        stored, *_ = [old.of(loader.load(record)) for record in records.read_all(latest.folder.function)]
    except Exception:
        stored = None
    changes = [] if stored == new.of(fn) else [f"function {name_of(fn)}"]
    changes += differences(in_items.definitions | old.definitions, new.definitions)
    return list(dict.fromkeys([*changes, *_changed_files(latest)]))


def _changed_files(submission: Submission) -> list[str]:
    if not submission.folder.code.exists():
        return []
    # What matters in the calling script has been compared already; the rest of it is the grid.
    script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", None) or os.devnull)
    return [
        f"file {path}"
        for path, entry in Archive(submission.folder).files.items()
        if os.path.realpath(path) != script
        and not (os.path.isfile(path) and zlib.crc32(Path(path).read_bytes()) == entry.checksum)
    ]
