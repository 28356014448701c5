"""Running some of a sweep's tasks again, or more tasks, as a further submission in the same folder."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...errors import OptionError, SerializationError, collecting_warnings, warn
from ...options import layers, profiles, retrying
from ...picklerunner.format import events, records
from ...picklerunner.format.records import DamagedRecord, Record
from ...picklerunner.pickling import load_errors, pickles
from ...picklerunner.pickling.pickles import find_in_script
from .. import items, report
from ..changes.inputs import changed_outcomes
from ..changes.used import Used
from ..compare.fingerprint import Fingerprints
from ..compare.stored_code import AsOfToday, AsStored, ChangedFiles, differences, listed, todays_definitions
from ..items import Call
from ..payload import seeds
from ..searching import trying
from ..state import State
from ..store import links
from ..store.descriptions import PYTHON_VERSION, Submission
from ..task import Task
from ..tracking import curves
from ..tracking.explain import Failure
from ..tracking.snapshots import SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker
from . import pipeline, workdirs
from .batch import Input, NewInputs, TaskBatch
from .earlier_tasks import Rerun
from .resources import Planner, Resources
from .spec import SubmissionSpec, as_group, prepare
from .staging import PlannedJob

Selector = int | Task[Any] | type[BaseException]


def retry(
    tracker: SweepTracker,
    fn: Callable[..., Any] | None,
    only: Selector | Iterable[Selector] | None,
    options: Mapping[str, object],
    resources: Resources | None,
    keep_checkpoint: bool,
) -> None:
    tracker.require_trust()
    if not isinstance(keep_checkpoint, bool):
        raise OptionError(f"keep_checkpoint={keep_checkpoint!r} is not valid. Expected True or False.")
    changes = profiles.with_profile(layers.normalise(options))
    # They go into a list, since an iterator would be spent if the plan had to be made again.
    selectors = None if only is None else items.selectors(only)
    tracker.check_large_values()
    planned_from: list[SweepSnapshot] = []

    def plan(sweep: SweepSnapshot) -> list[PlannedJob]:
        planned_from.append(sweep)
        jobs = _plan_retry(sweep, fn, selectors, changes, resources)
        rerun = workdirs.for_retry(sweep, jobs, fn, keep_checkpoint) if jobs else Rerun()
        return [job._replace(rerun=rerun) for job in jobs]

    with seeds.in_use(seeds.Seeds(draws=fn is not None)):
        jobs = pipeline.add(tracker, plan)
    if jobs:
        workdirs.tell_of_fresh_starts(planned_from[-1], jobs[0].rerun)
    specs = (spec for job in jobs for spec in job.specs)
    if any(spec.options.get("exclude") != spec.asked.get("exclude") for spec in specs) and (
        nodes := _nodes_to_avoid(planned_from[-1], changes)
    ):
        warn(
            f"retry() excludes {', '.join(nodes)}, where tasks failed while they succeeded elsewhere. "
            "To use every node, pass exclude=None; to choose for yourself, pass exclude= with names."
        )


def extend(
    tracker: SweepTracker,
    fn: Callable[..., Any],
    args_list: Iterable[Any],
    options: Mapping[str, object],
    resources: Resources | None,
) -> list[Task[Any]]:
    tracker.require_trust()
    if tracker.snapshot.roles:
        raise OptionError(f"{tracker.manifest.name!r} is a group, whose roles are fixed. Submit a new one.")
    changes = profiles.with_profile(layers.normalise(options))
    calls = items.checked_calls(fn, args_list)

    def plan(sweep: SweepSnapshot) -> list[PlannedJob]:
        _check_same_goal(sweep, calls.search)
        # A retry gives no rows, and its options were meant for the tasks that it named.
        submissions = (owner.submission for owner in reversed(list(sweep.submissions.values())))
        latest = next(submission for submission in submissions if submission.rows is not None)
        latest = dataclasses.replace(latest, asked=latest.asked_by_call or latest.asked, asked_by_call=None)
        planner = _planner(sweep, latest, changes, resources, same_code=False)
        inputs = NewInputs(calls, sweep.next_task, len(sweep.rows))
        rows = [*sweep.rows, *inputs.tasks]
        return planner.jobs(TaskBatch(fn, inputs, rows, calls.search)) if inputs else []

    with seeds.for_calls(calls, is_whole_sweep=False):
        jobs = pipeline.add(tracker, plan)
    added = sorted((task_input.row, task_input.task) for job in jobs for task_input in job.batches[0].inputs)
    return [Task(tracker, row, task) for row, task in added]


def _check_same_goal(sweep: SweepSnapshot, search: Mapping[str, Any] | None) -> None:
    goal = curves.search_of(sweep)
    if search and goal and goal != (search["metric"], search["mode"]):
        raise OptionError(
            f"Sweep {sweep.manifest.name!r} searches with metric={goal.metric!r} and mode={goal.mode!r}, and "
            "a sweep has only one best task. Submit a search with another metric or mode as a new sweep."
        )


def _plan_retry(
    sweep: SweepSnapshot,
    fn: Callable[..., Any] | None,
    only: list[Selector] | None,
    changes: layers.Layer,
    resources: Resources | None,
) -> list[PlannedJob]:
    if not (chosen := _choose(sweep, only)):
        return []
    if sweep.roles:
        chosen = _whole_group(sweep, fn, changes | {"resources": resources})
    index_of = {sweep.rows[index]: index for index in chosen}
    # Tasks from different submissions keep their own function and options.
    owned = sweep.by_owner(index_of)
    earlier = [sweep.submissions[number].submission for number in owned]
    avoided = _nodes_to_avoid(sweep, changes)
    planners = [
        _planner(sweep, submission, changes, resources, avoided, same_code=fn is None)
        for submission in earlier
    ]
    try:
        inputs = {task: sweep.owner(task).input(task) for task in index_of}
        calls = _stored_calls(sweep, inputs, earlier) if fn is None else _todays_calls(sweep, inputs, fn)
    except DamagedRecord as error:
        raise SerializationError(f"Cannot retry: {error}. Submit those tasks anew.") from None
    if fn is not None:
        calls |= _checked_calls(sweep, fn, calls, index_of)
    batches = [
        TaskBatch(
            submission if fn is None else fn,
            [Input(task, index_of[task], calls[task], sweep.attempts(task)) for task in tasks],
            search=submission.search,
        )
        for submission, tasks in zip(earlier, owned.values(), strict=True)
    ]
    loader = pickles.Loader(sweep.folder)
    jobs = [
        job
        for planner, batch in zip(planners, batches, strict=True)
        for job in planner.jobs(
            batch, None if fn else lambda task_input: Call(*loader.load(inputs[task_input.task]))
        )
    ]
    if sweep.roles:
        specs = [job.specs[0] for job in jobs]
        by_role = as_group(dict(zip(sweep.roles, specs, strict=True)), may_reorder=False)
        return [PlannedJob(list(by_role.values()), batches)]
    return jobs


def _checked_calls(
    sweep: SweepSnapshot,
    fn: Callable[..., Any],
    calls: Mapping[int, Call | bytes],
    index_of: Mapping[int, int],
) -> dict[int, Call]:
    """Checks that the calls fit ``fn``. A search gets its key anew, since its space may have been edited."""
    checked = {task: call for task, call in calls.items() if isinstance(call, Call)}
    for number, tasks in sweep.by_owner(checked).items():
        if not sweep.submissions[number].submission.search:
            items.check_calls(fn, {index_of[task]: checked[task] for task in tasks})
            continue
        definition = trying.checked(fn, checked[tasks[0]].args[0].definition)
        for task in tasks:
            (item,) = checked[task].args
            checked[task] = Call((item._replace(definition=definition),), {})
    return checked


def _nodes_to_avoid(sweep: SweepSnapshot, changes: layers.Layer) -> list[str]:
    return [] if sweep.roles or changes.keys() & {"exclude", "nodelist"} else report.bad_nodes(sweep)


def _whole_group(sweep: SweepSnapshot, fn: object, changes: layers.Layer) -> list[int]:
    """The roles may need one another, so they run again together."""
    if fn is not None and len(sweep.roles) > 1:
        raise OptionError(
            "Each role has a function of its own. To run today's code, call submit_group again."
        )
    layers.check_for_group(changes)
    return sorted(_choose(sweep, range(len(sweep.roles))), key=sweep.rows.__getitem__)


def _planner(
    sweep: SweepSnapshot,
    earlier: Submission,
    changes: layers.Layer,
    resources: Resources | None,
    avoided: Sequence[str] = (),
    *,
    same_code: bool,
) -> Planner:
    if same_code and "snapshot" in changes:
        raise OptionError(
            "snapshot= chooses today's code, which needs today's function: retry(fn, snapshot=...)."
        )
    if earlier.backend == "slurm" and changes.get("host", host := earlier.options.get("host")) != host:
        raise OptionError(f"host={changes['host']!r} is not where these tasks ran. Submit a new sweep there.")
    where = {"chdir": earlier.runner_settings().working_directory}
    # hold, begin and dependencies on jobs were for the first start only. Those on sweeps still apply.
    named = filter(os.path.isabs, earlier.asked.get("dependency", ()))
    sweeps = list(filter(os.path.isdir, (links.nearest_first([path], sweep.folder)[0] for path in named)))
    lapsed = {"hold": None, "begin": None, "dependency": sweeps or None}
    fixed = layers.FIXED_IN_A_GROUP if sweep.roles else {}
    options = retrying.changed(where | earlier.asked, lapsed | changes | fixed)
    options.setdefault("name", sweep.manifest.name)
    by_call = earlier.asked_by_call and retrying.changed(earlier.asked_by_call, changes)
    spec_of = functools.partial(_spec, sweep, earlier, same_code=same_code)
    return Planner(options, functools.partial(_avoiding, avoided, spec_of), resources, by_call)


def _avoiding(
    nodes: Sequence[str], spec_of: Callable[[layers.Layer], SubmissionSpec], options: layers.Layer
) -> SubmissionSpec:
    """Bad nodes are excluded if the check finds that others will do. A later retry judges them anew."""
    spec, own = spec_of(options), options.get("exclude", "")
    is_free = not ({"nodelist", "nodefile"} & options.keys() or "/" in own)  # A slash names a file.
    if nodes and is_free and spec.backend == "slurm" and options.get("check", True):
        with contextlib.suppress(OptionError), collecting_warnings():  # They have just been given.
            return spec_of(options | {"exclude": ",".join(filter(None, [own, *nodes]))})._replace(
                asked=spec.asked
            )
    return spec


def _spec(
    sweep: SweepSnapshot, earlier: Submission, options: layers.Layer, *, same_code: bool
) -> SubmissionSpec:
    dry_run, is_remote = sweep.manifest.dry_run, "host" in earlier.options
    needs_own_python = same_code and not (is_remote or "python" in options or "container" in options)
    spec = prepare(
        options | ({"python": earlier.python} if needs_own_python else {}),
        earlier.backend,
        dry_run,
        sweep.folder.path,
        earlier.python_version if same_code else PYTHON_VERSION,
    )
    if needs_own_python:  # It goes with the stored code, and a later retry may bring today's.
        del spec.asked["python"]
    return spec


def _todays_calls(
    sweep: SweepSnapshot, inputs: dict[int, Record], fn: Callable[..., Any]
) -> dict[int, Call | bytes]:
    """The arguments hold their classes by value, so as they are they would bring the old methods along."""
    items.check_function(fn)
    loader = AsOfToday(sweep.folder)
    try:
        calls = {task: Call(*loader.load(record)) for task, record in inputs.items()}
    except DamagedRecord:
        raise
    except Exception as error:
        where = load_errors.locate(error, "arguments")["where"]
        raise SerializationError(
            f"Cannot retry: the stored arguments do not load with today's code, at {where}: {error!r}. "
            "Submit the list again, with the sweep's name and resume='anyway'."
        ) from error
    seeds.current().carry_over(loader.generators)
    _warn_of_old_classes(calls.values(), fn)
    return dict(calls)


def _warn_of_old_classes(calls: Iterable[Call], fn: Callable[..., Any]) -> None:
    """A class that the script did not have under its own name cannot safely be swapped for today's."""
    stored, today = Fingerprints(), Fingerprints()
    with contextlib.suppress(RecursionError):
        stored.of([(call.args, call.kwargs) for call in calls])
        today.of(fn)
    newer = {definition.__qualname__: definition for definition in today.met}
    old = [
        f"class {cls.__qualname__}"
        for cls in stored.met
        if isinstance(cls, type)
        and cls not in today.met
        and (newer.get(cls.__qualname__) or find_in_script(cls.__qualname__) or cls) is not cls
    ]
    if old:
        warn(
            f"The stored arguments keep the old definition of {listed(old)}. "
            "To use today's, submit the list again, with the sweep's name and resume='anyway'."
        )


def _stored_calls(
    sweep: SweepSnapshot, inputs: dict[int, Record], earlier: list[Submission]
) -> dict[int, Call | bytes]:
    old, new, script = Fingerprints(), Fingerprints(), vars(sys.modules["__main__"])
    with contextlib.suppress(Exception):  # What does not load here may still load on the node.
        if any(getattr(value, "__module__", None) == "__main__" for value in list(script.values())):
            old = _as_stored(sweep, inputs.values(), earlier)
            new.of(todays_definitions(old.definitions))
    changes = []
    for submission in earlier:
        if ChangedFiles(submission, ()).checksums:
            usages = {sweep.usage(task) for task in inputs if sweep.owners[task] == submission.number}
            texts: set[str] = set()
            try:
                texts = _as_stored(sweep, inputs.values(), earlier).texts
            except Exception:  # If the calls cannot be read here, every file counts.
                usages = {None}
            files = ChangedFiles(submission, texts)
            changes += [f"file {path}" for usage in usages for path in files.among(usage)]
    if changes := differences(old.definitions, new.definitions) + changes:
        warn(
            f"retry() runs the code as it was submitted, though this has changed since: {listed(changes)}. "
            "To run today's code, pass the function: retry(fn)."
        )
    return {task: record.read() for task, record in inputs.items()}


def _as_stored(sweep: SweepSnapshot, inputs: Iterable[Record], earlier: list[Submission]) -> Fingerprints:
    functions = [records.read_first(submission.folder.function, events.FUNCTION) for submission in earlier]
    loader = AsStored(sweep.folder)
    stored = loader.fingerprints()
    for record in (*functions, *inputs):
        stored.of(loader.load(record))
    return stored


def _behind_their_inputs(sweep: SweepSnapshot) -> list[int]:
    """The rows of finished followers whose inputs have been retried since, as a merge with gaps has."""
    followers = {
        n
        for n, owner in sweep.submissions.items()
        if owner.submission.upstream or owner.submission.allows_failed
    }
    if not followers:
        return []
    index_of = {
        task: index
        for index, task in enumerate(sweep.rows)
        if sweep.owners[task] in followers and sweep.verdict(task).state is State.DONE
    }
    return [index_of[task] for task in changed_outcomes(sweep, Used(sweep), index_of)]


def _choose(sweep: SweepSnapshot, only: Iterable[Selector] | None) -> list[int]:
    """Returns the rows."""
    count = len(sweep.rows)
    verdicts = sweep.verdicts()
    unsuccessful = [index for index, verdict in enumerate(verdicts) if verdict.cause]
    # A script that was written to be queued by hand is still the user's to queue.
    unqueued = {
        index
        for index, task in enumerate(sweep.rows)
        if sweep.is_left_unqueued(task) and not sweep.owner(task).submission.by_hand
    }
    if only is None:
        return sorted([*unsuccessful, *unqueued, *_behind_their_inputs(sweep)])

    indices: set[int] = set()
    kinds: list[type[BaseException]] = []
    for selector in only:
        if isinstance(selector, type) and issubclass(selector, BaseException):
            kinds.append(selector)
        elif isinstance(selector, Task):
            indices.add(selector._index_in(sweep))
        elif (
            isinstance(selector, numbers.Integral)
            and not isinstance(selector, bool)
            and -count <= selector < count
        ):
            indices.add(int(selector) % count)
        else:
            raise OptionError(
                f"only={selector!r} is not valid. "
                f"Expected exception types, tasks, or indices from 0 to {count - 1}."
            )
    if live := sorted(index for index in indices - unqueued if not verdicts[index].final):
        raise OptionError(
            f"Task {live[0]} is still {verdicts[live[0]].state}. Wait for it or cancel it, then retry."
        )
    # Types are compared by name, since running a cell again makes a new class of each that it defines.
    names = {(kind.__module__, kind.__qualname__) for kind in kinds}
    for index in unsuccessful if kinds else ():
        error = Failure(sweep, sweep.rows[index], index).exception()
        if any((base.__module__, base.__qualname__) in names for base in type(error).__mro__):
            indices.add(index)
    return sorted(indices)
