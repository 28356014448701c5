"""The ways in: check everything, write the folder, then start it or hand over the script."""

from __future__ import annotations

import contextlib
import functools
import random
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from typing_extensions import Unpack

from .errors import OptionError
from .options import layers, profiles
from .options.keywords import FEEDING_OPTIONS, SlurmJobKwargs
from .picklerunner.format.layout import SweepFolder
from .session import items
from .session.catalog import PathName, is_withdrawn, named, require_access, root_folder
from .session.payload import seeds
from .session.store import links, transactions
from .session.submitting import pipeline
from .session.submitting import resume as resuming
from .session.submitting.batch import NewInputs, TaskBatch
from .session.submitting.resources import Planner, Resources
from .session.submitting.spec import choose_backend, prepare
from .session.submitting.staging import PlannedJob
from .session.sweep import Sweep
from .session.tracking.sweep_tracker import SweepTracker

BackendName = Literal["auto", "slurm", "local"]
R = TypeVar("R")


@dataclass(frozen=True)
class SubmitOutput:
    """A batch script that is ready to be queued, and the command that queues it."""

    command_parts: list[str]
    script_path: Path

    @property
    def command(self) -> str:
        return shlex.join(self.command_parts)


def submit_array(
    fn: Callable[..., R],
    args_list: Iterable[Any],
    /,
    *,
    folder: PathName | None = None,
    backend: BackendName = "auto",
    dry_run: bool = False,
    resume: bool | Literal["changed", "anyway"] = False,
    resources: Resources | None = None,
    **options: Unpack[SlurmJobKwargs],
) -> Sweep[R]:
    """Run ``fn`` once for each item of ``args_list``, as a job array, and return without waiting.

    Args:
        fn: Any callable that cloudpickle can pickle, lambdas and a notebook's functions included.
        args_list: A plain tuple is positional arguments, a plain dict is keywords, ``call(...)`` is both,
            and anything else is the one argument. A DataFrame gives one dict a row. With ``search(...)``,
            each task chooses its own keywords.
        folder: Where the sweep's own folder is made. The nodes must see it. Default: ``.picklesubmit``.
        backend: ``"auto"`` is Slurm where ``sbatch`` is found or ``host`` is given, else this machine.
        dry_run: Run on this machine, one task at a time, with the same pickles and helper script.
        resume: Carry on the newest sweep of this ``name``: keep the tasks that are done or in flight, matched
            by the value of their arguments, and submit the rest and those whose inputs have changed. A change
            to the program is refused; ``"changed"`` runs the tasks that it touches, ``"anyway"`` keeps them.
        resources: It is called here with each task's arguments, and returns options that are merged over
            ``options`` for that task.
        options: See ``SlurmJobKwargs``.

    Raises:
        OptionError: An option is not valid, the request can never run, an item does not fit ``fn``, or
            a changed program bars a resume.
        SerializationError: ``fn`` or an item cannot be pickled.
        SubmitError: The folder cannot be written, the host cannot be reached, or Slurm refused the job.
    """
    root = root_folder(folder)
    merged = merge_options(fn, layers.normalise(options), backend).options
    _check_resume(resume, options)
    chosen = choose_backend(backend, dry_run, merged)
    with links.submitting_to(root):
        planner = Planner(merged, lambda layer: prepare(layer, chosen, dry_run, root), resources)
        calls = items.checked_calls(fn, args_list)
        with seeds.for_calls(calls, is_whole_sweep=True):
            if resume:
                return Sweep(_resume_or_create(root, planner, dry_run, fn, calls, resume))
            return Sweep(pipeline.create(root, planner.jobs(first_batch(fn, calls))))


def to_array_batch_script(
    dest: PathName, fn: Callable[..., Any], args_list: Iterable[Any], /, **options: Unpack[SlurmJobKwargs]
) -> SubmitOutput:
    """Write a sweep inside the folder ``dest`` as ``submit_array`` would, but queue nothing.

    Once the script has been given to ``sbatch``, ``load(dest)`` follows it like any other sweep.

    Raises:
        OptionError, SerializationError, SubmitError: As for ``submit_array``.
    """
    root = root_folder(dest)
    merged = merge_options(fn, layers.normalise(options), "slurm").options
    if "host" in merged:
        raise OptionError(
            f"host={merged['host']!r} cannot be used here, as the script is for this machine. "
            "Pass host=None, or use submit_array."
        )
    with links.submitting_to(root):
        spec = prepare(merged, "slurm", False, root)._replace(by_hand=True)
    if fed := [name for name in FEEDING_OPTIONS if name in merged] or ["dependency"] * len(
        spec.awaited_sweeps
    ):
        raise OptionError(
            f"With this {fed[0]}=, jobs are queued one after another, which one script cannot do. "
            f"Pass {fed[0]}=None, or use submit_array."
        )
    calls = items.checked_calls(fn, args_list)
    if not calls:
        raise OptionError("args_list is empty, and Slurm has no empty arrays. Give at least one item.")
    with links.submitting_to(root), seeds.for_calls(calls, is_whole_sweep=True):
        tracker = pipeline.create(root, [PlannedJob([spec], [first_batch(fn, calls)])])
    script = tracker.folder.submission(0).launch_script
    return SubmitOutput(["sbatch", str(script)], script)


def _check_resume(resume: object, options: Mapping[str, object]) -> None:
    if not (isinstance(resume, bool) or resume in ("changed", "anyway")):
        raise OptionError(f"resume={resume!r} is not valid. Expected True, False, 'changed' or 'anyway'.")
    if resume and not (options.get("name") or options.get("job_name")):
        raise OptionError(f"resume={resume!r} needs name=, to tell which sweep to carry on.")


def merge_options(fn: Callable[..., Any], call: layers.Layer, backend: str) -> profiles.Merged:
    items.check_function(fn)
    if backend == "local" and call.get("host"):
        raise OptionError(
            f"host={call['host']!r} and backend='local' disagree. To try it here, use dry_run=True."
        )
    merged = profiles.merge_with_files(call)
    if "name" not in merged.options:
        merged.options.update(layers.normalise({"name": items.name_of(fn)}))
        merged.sources["name"] = profiles.FROM_DEFAULTS
    return merged


def first_batch(fn: Callable[..., Any], calls: items.Calls) -> TaskBatch:
    return TaskBatch(fn, NewInputs(calls), list(calls), calls.search)


def _resume_or_create(
    root: Path,
    planner: Planner,
    dry_run: bool,
    fn: Callable[..., Any],
    calls: items.Calls,
    mode: resuming.Mode,
) -> SweepTracker:
    """Of clients that create the sweep at once, each that sees another's gives up its own and looks again."""
    same_name = functools.partial(named, root, planner.options["name"], dry_run)
    while True:
        if found := same_name():
            require_access(newest := SweepFolder(found[-1]))
            with contextlib.suppress(OSError):
                transactions.await_end_of_latest(newest)
            if not is_withdrawn(newest):
                tracker = SweepTracker(newest, trusted=False)
                tracker.note_use()
                resuming.resume(tracker, planner, fn, calls, mode)
                return tracker
        else:
            try:
                return pipeline.create(
                    root, planner.jobs(first_batch(fn, calls)), lambda: len(same_name()) > 1
                )
            except transactions.Overtaken:
                # SystemRandom is used, because clients that share a seed would collide again.
                time.sleep(random.SystemRandom().uniform(0.05, 0.5))
