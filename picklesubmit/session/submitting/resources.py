"""``resources=``: options for each task. Tasks whose options are equal become one submission."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...errors import OptionError
from ...options import layers, profiles, retrying
from ...options.keywords import ALIASES
from ...options.layers import Layer
from ...picklerunner.metrics.objective import without_prefix
from .. import items
from ..items import Call
from .batch import Input, TaskBatch
from .spec import SubmissionSpec
from .staging import PlannedJob

Resources = Callable[..., Mapping[str, Any] | None]

# Each set costs a submission of its own: a few files, a call to sbatch, and locally a supervisor.
MOST_SETS = 100
_FOR_THE_WHOLE_SWEEP = (
    *("name", "folder", "backend", "dry_run", "resume", "resources", "snapshot", "dependency"),
    *("host", "ssh_options", "remote_folder", "clusters", "max_queued", "array_parallelism", "prune"),
    *("keeper_flags", "max_failures", "allow_failed"),
)


class Planner:
    """Turns a batch of tasks into jobs."""

    def __init__(
        self,
        options: Layer,
        prepare: Callable[[Layer], SubmissionSpec],
        resources: Resources | None,
        by_call: Layer | None = None,
    ) -> None:
        """``by_call`` is for a retry of tasks whose ``options`` an earlier ``resources`` has changed."""
        if not (resources is None or callable(resources)):
            raise OptionError(
                f"resources={reprlib.repr(resources)} is not valid. Expected a function that takes a task's "
                "arguments and returns its options, such as lambda size: {'mem': f'{size}G'}."
            )
        self.options, self._prepare, self._resources = options, prepare, resources
        # The call's options need not be whole before each task's are added.
        self._spec = None if resources else prepare(options)._replace(asked_by_call=by_call)
        self._by_call = by_call

    def jobs(self, batch: TaskBatch, call_of: Callable[[Input], Call] | None = None) -> list[PlannedJob]:
        """``call_of`` is needed if the batch's calls are pickles. The last job has the batch's rows."""
        self.check_search(batch.search)
        if not (self._resources and batch.inputs):
            return [PlannedJob([self._spec or self._prepare(self.options)], [batch])]
        groups = _grouped(self._resources, batch, call_of or _own_call)
        jobs = []
        for place, (changes, inputs) in enumerate(groups, 1):
            spec = self._spec_for(changes, inputs[0], is_one_of_several=len(groups) > 1)
            rows = batch.rows if place == len(groups) else None
            jobs.append(PlannedJob([spec], [batch._replace(inputs=inputs, rows=rows)]))
        return jobs

    def check_search(self, search: Mapping[str, Any] | None) -> None:
        if not search:
            return
        rule = self.options.get("prune")
        is_same_metric = rule and without_prefix(rule["metric"]) == without_prefix(search["metric"])
        if rule and is_same_metric and rule["mode"] != search["mode"]:
            raise OptionError(
                f"The search has mode={search['mode']!r} for {search['metric']!r}, but prune= has "
                f"mode={rule['mode']!r}, so the best tasks would be pruned. Give both the same mode."
            )
        if self._resources:
            raise OptionError(
                "resources= needs each task's arguments now, but a search chooses them once the task has "
                "started. Ask for enough for any task, or let tasks grow with max_mem= and max_time=."
            )

    def specs_for(
        self, rows: Mapping[int, int], calls: Mapping[int, Call]
    ) -> list[tuple[SubmissionSpec, Collection[int]]]:
        """How stored tasks would run if submitted now. ``rows`` has each task's place in ``calls``."""
        if self._spec or not rows:
            return [(self._spec, rows.keys())] if self._spec and rows else []
        inputs = [Input(task, row, calls[row]) for task, row in rows.items()]
        return [(job.specs[0], job.batches[0].tasks) for job in self.jobs(TaskBatch(print, inputs))]

    def _spec_for(self, changes: Layer, first: Input, *, is_one_of_several: bool) -> SubmissionSpec:
        options = retrying.changed(self.options, changes)
        # Slurm throttles each array alone, so only a limit on the queue can hold for them all.
        if is_one_of_several and (throttle := options.get("array_parallelism")):
            options["max_queued"] = min(throttle, options.get("max_queued") or throttle)
        try:
            spec = self._prepare(options)
        except OptionError as error:
            raise OptionError(f"With the resources of item {first.row}: {error}")._because(
                error._reason
            ) from None
        unchanged = {
            name: value for name, value in spec.asked.items() if name not in {*changes, "max_queued"}
        }
        return spec._replace(asked_by_call=self._by_call or self.options | unchanged)


def _own_call(task: Input) -> Call:
    assert isinstance(task.call, Call)
    return task.call


def _grouped(
    resources: Resources, batch: TaskBatch, call_of: Callable[[Input], Call]
) -> list[tuple[Layer, list[Input]]]:
    groups: dict[str, tuple[Layer, list[Input]]] = {}
    # Checking options is slow, so each spelling is checked once.
    by_spelling: dict[str, list[Input]] = {}
    for task in batch.inputs:
        given = _ask(resources, call_of(task), task.row)
        if (inputs := by_spelling.get(spelling := repr(given))) is None:
            changes = _checked(given, task.row)
            _, inputs = groups.setdefault(json.dumps(changes, sort_keys=True), (changes, []))
            by_spelling[spelling] = inputs
            if len(groups) > MOST_SETS:
                raise OptionError(
                    f"resources= gives more than {MOST_SETS} different sets of options, and each needs an "
                    "array of its own. Round the values, as to a power of two."
                )
        inputs.append(task)
    return list(groups.values())


def _ask(resources: Resources, call: Call, row: int) -> Mapping[str, Any]:
    try:
        given = resources(*call.args, **call.kwargs)
    except Exception as error:
        try:
            items.check_calls(resources, {row: call})
        except OptionError as misfit:
            raise OptionError(f"resources= is called with each task's own arguments. {misfit}") from None
        raise OptionError(f"resources= raised {error!r} for item {row}. Nothing was queued.") from error
    if not isinstance(given, Mapping | None):
        raise OptionError(
            f"resources= returned {reprlib.repr(given)} for item {row}. Expected options such as "
            "{'mem': '8G'}, or None."
        )
    return given or {}


def _checked(given: Mapping[str, Any], row: int) -> Layer:
    try:
        _refuse_whole_sweeps(given)
        changes = profiles.with_profile(layers.normalise(given))
        _refuse_whole_sweeps(changes)
    except OptionError as error:
        raise OptionError(f"From resources=, for item {row}: {error}") from None
    return changes


def _refuse_whole_sweeps(options: Mapping[str, Any]) -> None:
    for name in options:
        if ALIASES.get(name, name) in _FOR_THE_WHOLE_SWEEP:
            raise OptionError(
                f"{name} is for the whole sweep, and cannot differ. Give it in the call itself."
            )
