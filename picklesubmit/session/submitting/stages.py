"""Linking new tasks to the tasks among their arguments, and deciding whether they must wait for those."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...errors import OptionError
from ..items import Call, named_arguments, positional_parameters
from ..stages import columns
from ..stages.finding import tasks_in
from ..store.descriptions import Submission, Upstream
from ..task import Task
from ..tracking import followers
from ..tracking.followers import Missing, Review, View
from ..tracking.sweep_tracker import SweepTracker, view_at
from . import chaining
from .batch import TaskBatch
from .spec import SubmissionSpec
from .staging import PlannedJob


def linked(job: PlannedJob) -> PlannedJob:
    """The job, with each batch's inputs found, and with a spec that waits for them if it has to."""
    specs, batches = [], []
    views: dict[str, View | Missing] = {}
    for spec, planned in zip(job.specs, job.batches, strict=True):
        batch, trackers = _with_upstream(planned)
        upstream = _not_left_to_slurm(spec, batch.upstream)
        own_views, review = _review_after_brief_wait(
            upstream, trackers, batch.tasks, spec.request.allow_failed
        )
        if review.waiting or review.blocked:
            _check_can_wait(spec, review)
            spec = _left_to_a_feeder(spec)
        specs.append(spec)
        batches.append(batch)
        views |= {earlier.paths[0]: view for earlier, view in zip(upstream, own_views, strict=True)}
    return job._replace(specs=specs, batches=batches, views=views)


def _not_left_to_slurm(spec: SubmissionSpec, upstream: Sequence[Upstream]) -> list[Upstream]:
    """With ``dependency=``, the user may have named an earlier sweep whole, or have paired the elements."""
    parts = () if spec.dry_run else spec.asked.get("dependency", ())
    is_paired = any("aftercorr" in part for part in parts if not os.path.isabs(part))
    return [earlier for earlier in upstream if not (is_paired or earlier.paths[0] in parts)]


def _left_to_a_feeder(spec: SubmissionSpec) -> SubmissionSpec:
    """The feeder also waits for the sweeps in ``dependency=``, whose jobs Slurm may forget meanwhile."""
    spec, parts = spec._replace(waits_for_inputs=True), spec.asked.get("dependency", ())
    if spec.backend != "slurm" or not (sweeps := list(filter(os.path.isabs, parts))):
        return spec
    conditions = ",".join(part for part in parts if part not in sweeps) or None
    return spec._replace(
        options=spec.options | {"dependency": parts},
        request=dataclasses.replace(
            spec.request, dependency=conditions, awaited=(), awaited_success_counts=()
        ),
        awaited_sweeps=[SweepTracker.at_any_of([path]).paths() for path in sweeps],
    )


def _with_upstream(batch: TaskBatch) -> tuple[TaskBatch, Mapping[tuple[str, ...], SweepTracker]]:
    """Also returns the trackers that the inputs brought along, by their paths."""
    if isinstance(batch.function, Submission):  # A plain retry's calls are pickles.
        stored = [earlier.only(batch.tasks) for earlier in batch.function.upstream]
        return batch._replace(upstream=[earlier for earlier in stored if earlier.inputs]), {}
    if not Task._any_exists:
        return batch, {}
    reader, parameters = columns.Reader(), positional_parameters(batch.function)
    by_tracker: dict[SweepTracker, dict[str, list[int]]] = {}
    inherited: dict[int, dict[str, Any]] = {}
    for place, tasks in sorted(tasks_in(_values_by_call(batch)).items()):
        follower, _, call, _ = batch.inputs[place]
        assert isinstance(call, Call)
        inherited[follower] = reader.inherited(named_arguments(call.args, call.kwargs, parameters))
        for task in tasks:
            by_tracker.setdefault(task._sweep_tracker, {}).setdefault(str(follower), []).append(task.id)
    upstream = [Upstream(tracker.paths(), inputs) for tracker, inputs in by_tracker.items()]
    trackers = {tracker.paths(): tracker for tracker in by_tracker}
    return batch._replace(upstream=upstream, inherited=inherited), trackers


def _values_by_call(batch: TaskBatch) -> Iterator[tuple[object, ...]]:
    """What ``functools.partial`` has bound is an argument of every call."""
    function = batch.function
    bound = (function.args, function.keywords) if isinstance(function, functools.partial) else ()
    for _, _, call, _ in batch.inputs:
        assert isinstance(call, Call)
        yield *bound, *call.args, *call.kwargs.values()


def _check_can_wait(spec: SubmissionSpec, review: Review) -> None:
    if spec.by_hand or spec.request.roles:
        what = "a script that is queued by hand" if spec.by_hand else "a group"
        why = next(iter(review.blocked.values()), "one has not ended")
        raise OptionError(
            f"There are tasks among the arguments, and {why}. Only submit_array can wait for them, and not "
            f"{what}. Wait for them first, or name their sweep in dependency=."
        )
    if spec.backend == "slurm":
        _require_same_queue(review, spec)


def _review_after_brief_wait(
    upstream: Sequence[Upstream],
    trackers: Mapping[tuple[str, ...], SweepTracker],
    tasks: Sequence[int],
    allow_failed: bool,
) -> tuple[list[View | Missing], Review]:
    """Right after a ``wait``, the inputs' processes are about to end. That moment is not worth a keeper."""
    give_up_at = time.monotonic() + chaining.SECONDS_TO_EXIT
    while True:
        views = [
            tracker.view() if (tracker := trackers.get(tuple(earlier.paths))) else view_at(earlier.paths)
            for earlier in upstream
        ]
        review = followers.review(upstream, views, tasks, allow_failed=allow_failed)
        inputs = (needed for waiting in review.waiting.values() for needed in waiting)
        have_ended = all(
            type(needed.view) is View and needed.view.sweep.verdict(needed.task).final for needed in inputs
        )
        if not (review.waiting and have_ended) or time.monotonic() > give_up_at:
            return views, review
        time.sleep(0.05)


def _require_same_queue(review: Review, spec: SubmissionSpec) -> None:
    owners = {
        (needed.folder_name, needed.view.sweep.owners[needed.task]): needed.view.sweep
        for waiting in review.waiting.values()
        for needed in waiting
        if isinstance(needed.view, View)
    }
    for (_, number), sweep in owners.items():
        naming = f"The arguments have a task of sweep {sweep.manifest.name!r}"
        chaining.require_same_queue(sweep.submissions[number], spec.options, naming)
