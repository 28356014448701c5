"""Carrying a named sweep on with a new list: what is done or in flight stays, and the rest is submitted."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...errors import OptionError, SerializationError, warn
from ...picklerunner import events, records
from ...picklerunner.pickling import name_in_script
from ...picklerunner.surroundings import Change, Facts
from ..items import Call, name_of
from ..store.descriptions import Submission
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from ..usercode.definitions import AsStored, changed_files, differences, listed
from ..usercode.fingerprint import Fingerprints
from ..usercode.surroundings import Surroundings
from . import pipeline
from .batch import Input, TaskBatch
from .resources import Planner
from .staging import PlannedJob

_MAY_AFFECT_RESULTS = ("environment", "setup_commands")


def resume(
    tracker: SweepTracker,
    planner: Planner,
    fn: Callable[..., Any],
    calls: Mapping[int, Call],
    *,
    anyway: bool,
) -> None:
    tracker.require_trust()
    if tracker.snapshot.roles:
        raise OptionError(f"{tracker.manifest.name!r} is a group, which cannot be resumed. Use another name.")
    tracker.check_large_values()
    rows: list[Sequence[int]] = []

    def plan(sweep: SweepSnapshot) -> list[PlannedJob]:
        jobs = _plan(sweep, planner, fn, calls, anyway)
        rows.append((jobs[-1].batches[0].rows or []) if jobs else sweep.rows)
        return jobs

    jobs = pipeline.add(tracker, plan)
    tracker.submitted_rows = rows[-1]
    submitted = sum(1 for job in jobs for _ in job.tasks)
    kept = len(calls) - submitted
    if sys.stderr:
        print(
            f"picklesubmit: resuming {tracker.manifest.name!r}: "
            f"kept {kept:,} task{'' if kept == 1 else 's'}, submitted {submitted:,}",
            file=sys.stderr,
        )


def _plan(
    sweep: SweepSnapshot,
    planner: Planner,
    fn: Callable[..., Any],
    calls: Mapping[int, Call],
    anyway: bool,
) -> list[PlannedJob]:
    loader = AsStored(sweep.folder)
    old, new = loader.fingerprints(), Fingerprints()
    stored = _stored_tasks(sweep, loader, old)
    fresh_ids = itertools.count(sweep.next_task)
    try:
        matches = (stored.get(new.of((call.args, call.kwargs))) for call in calls.values())
        rows = [same.popleft() if same else next(fresh_ids) for same in matches]
        changes = _changes(sweep, fn, old, new)
    except RecursionError:
        raise SerializationError(
            "Cannot resume: an argument or global is nested too deeply to compare."
        ) from None
    if changes and not anyway:
        raise OptionError(
            f"Cannot resume sweep {sweep.manifest.name!r}, because its code has changed: "
            f"{listed(changes)}. Pass resume='anyway' to keep the old results, "
            "or leave resume out to start a new sweep."
        )
    earlier = sweep.latest.asked_by_call or sweep.latest.options
    if altered := [name for name in _MAY_AFFECT_RESULTS if earlier.get(name) != planner.options.get(name)]:
        warn(
            f"{' and '.join(altered)} changed since the last submission. "
            "The tasks that are kept ran without that."
        )
    inputs = [
        Input(task, index, calls[index], sweep.attempts(task))
        for index, task in enumerate(rows)
        if not _is_kept(sweep, task)
    ]
    _warn_of_other_rule(sweep, rows, rule := planner.options.get("prune"))
    if not (inputs or changes or rows != sweep.rows or rule != earlier.get("prune")):
        return []
    return planner.jobs(TaskBatch(fn, inputs, rows, list(filter(name_in_script, new.met))))


def _warn_of_other_rule(sweep: SweepSnapshot, rows: Sequence[int], rule: Mapping[str, Any] | None) -> None:
    if rule is None or rule == sweep.latest.options.get("prune"):
        return
    for task in filter(functools.partial(_is_kept, sweep), rows):
        owner = sweep.owner(task)
        old = owner.submission.options.get("prune")
        if (
            old
            and task in owner.reports.outranked
            and any(old[key] != rule[key] for key in ("metric", "mode"))
        ):
            warn(
                f"The tasks that were pruned by {old['metric']!r} with mode={old['mode']!r} are kept as they "
                "are. To judge them by the new rule, leave resume out, or retry them with that prune=."
            )
            return


def _stored_tasks(
    sweep: SweepSnapshot, loader: AsStored, fingerprints: Fingerprints
) -> dict[bytes, deque[int]]:
    """By the value of their arguments. Hidden tasks count too; among equals, those that stay come first."""
    stored: dict[bytes, deque[int]] = defaultdict(deque)
    # The newest submissions come first, since the first definition of each name is the one that is compared.
    keys = {}
    for task in sorted(sweep.owners, key=lambda task: -sweep.owner(task).submission.created):
        try:
            keys[task] = fingerprints.of(loader.load(sweep.owner(task).input(task)))
        except Exception:  # Arguments that no longer load cannot equal any in the new list.
            continue
    for task in sorted(keys, key=lambda task: (not _is_kept(sweep, task), task)):
        stored[keys[task]].append(task)
    return stored


def _is_kept(sweep: SweepSnapshot, task: int) -> bool:
    return task in sweep.owners and not (sweep.verdict(task).cause or sweep.is_left_unqueued(task))


def _changes(
    sweep: SweepSnapshot, fn: Callable[..., Any], in_items: Fingerprints, new: Fingerprints
) -> list[str]:
    """What has changed since the user last gave a function. By giving it, they accepted earlier changes."""
    submissions = (each.submission for each in reversed(list(sweep.submissions.values())))
    latest = next(submission for submission in submissions if submission.code_from == submission.number)
    loader = AsStored(sweep.folder)
    old = loader.fingerprints()
    try:
        pickles = records.read_all(latest.folder.function, events.FUNCTION, events.DEFINITIONS)
        stored, *_ = [old.of(loader.load(record)) for record in pickles]
    except Exception:
        stored = None
    changes = [] if stored == new.of(fn) else [f"function {name_of(fn)}"]
    changes += differences(in_items.definitions | old.definitions, new.definitions)
    # Hidden tasks count too, since a later list may bring them back.
    usage = sweep.usage([task for task in sweep.owners if _is_kept(sweep, task)])
    changes += _changes_in_modules(latest, loader, old, new)
    return changes + changed_files(latest, usage, itertools.chain(in_items.texts, old.texts))


def _changes_in_modules(
    latest: Submission, loader: AsStored, old: Fingerprints, new: Fingerprints
) -> list[str]:
    facts = Facts()
    stored: list[Change] = []
    with contextlib.suppress(Exception):  # The first release stored none, and carried none to its tasks.
        record = records.read_first(latest.folder.function, events.SURROUNDINGS)
        facts = Facts.of(record)
        stored = loader.load(record) if record.payload_size else []
    today = Surroundings(set(facts.needed), ())
    today.find_changes(stale_files=())
    return [f"value {name}" for name in today.differences(facts, stored, old.of, new.of)]
