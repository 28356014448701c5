"""The ways in: check everything, write the folder, then start it or hand over the script."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from typing_extensions import Unpack

from .errors import OptionError
from .options import layers
from .options.keywords import SlurmJobKwargs
from .picklerunner.layout import SweepFolder
from .session import items, launch, staging
from .session import resume as resuming
from .session.catalog import PathName, newest, root_folder
from .session.stored import Manifest, Submission
from .session.sweep import Sweep
from .session.tracker import Tracker
from .session.work import Input, Work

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
    backend: Literal["auto", "slurm", "local"] = "auto",
    dry_run: bool = False,
    resume: bool | Literal["anyway"] = False,
    **options: Unpack[SlurmJobKwargs],
) -> Sweep[R]:
    """Run ``fn`` once for each item of ``args_list``, as a job array, and return without waiting.

    Args:
        fn: Any callable that cloudpickle can pickle, lambdas and a notebook's functions included.
        args_list: A plain tuple is positional arguments, a plain dict is keywords, ``call(...)`` is both,
            and anything else is the one argument. A DataFrame gives one dict a row.
        folder: Where the sweep's own folder is made. The nodes must see it. Default: ``.picklesubmit``.
        backend: ``"auto"`` is Slurm where ``sbatch`` is found, and otherwise this machine.
        dry_run: Run on this machine, one task at a time, with the same pickles and helper script.
        resume: Carry on the newest sweep of this ``name``: keep the tasks that are done or in flight, matched
            by the value of their arguments, and submit the rest. ``"anyway"`` does so after a change too.
        options: See ``SlurmJobKwargs``.

    Raises:
        OptionError: An option is not valid, an item does not fit ``fn``, or changed code bars a resume.
        SerializationError: ``fn`` or an item cannot be pickled.
        SubmitError: The folder cannot be written, or Slurm refused the job.
    """
    root = root_folder(folder)
    merged = _merged_options(fn, options)
    order = launch.prepare(merged, launch.choose_backend(backend, dry_run, merged), dry_run, root)
    calls = _checked_calls(fn, args_list)
    if _wants_to_resume(resume, options) and (earlier := newest(root, order.request.name, dry_run)):
        tracker = Tracker(earlier, trusted=False)
        resuming.resume(tracker, order, fn, calls, anyway=resume == "anyway")
        return Sweep(tracker)
    with staging.new_sweep(root, order.request.name) as sweep:
        submission = _write(sweep, order, fn, calls)
        tracker = Tracker(sweep, trusted=True)
        launch.start(tracker, submission, order, planned_beside=set())
    return Sweep(tracker)


def to_array_batch_script(
    dest: PathName, fn: Callable[..., Any], args_list: Iterable[Any], /, **options: Unpack[SlurmJobKwargs]
) -> SubmitOutput:
    """Write a sweep inside the folder ``dest`` as ``submit_array`` would, but queue nothing.

    Once the script has been given to ``sbatch``, ``load(dest)`` follows it like any other sweep.

    Raises:
        OptionError, SerializationError, SubmitError: As for ``submit_array``.
    """
    root = root_folder(dest)
    order = launch.prepare(_merged_options(fn, options), "slurm", False, root)._replace(by_hand=True)
    calls = _checked_calls(fn, args_list)
    if not calls:
        raise OptionError("args_list is empty, and Slurm has no empty arrays. Give at least one item.")
    with staging.new_sweep(root, order.request.name) as sweep:
        script = _write(sweep, order, fn, calls).folder.launch_script
    return SubmitOutput(["sbatch", str(script)], script)


def _wants_to_resume(resume: object, options: Mapping[str, object]) -> bool:
    if not (isinstance(resume, bool) or resume == "anyway"):
        raise OptionError(f"resume={resume!r} is not valid. Expected True, False or 'anyway'.")
    if resume and not (options.get("name") or options.get("job_name")):
        raise OptionError(f"resume={resume!r} needs name=, to tell which sweep to carry on.")
    return bool(resume)


def _merged_options(fn: Callable[..., Any], options: Mapping[str, object]) -> layers.Layer:
    items.check_function(fn)
    merged = layers.merge(layers.DEFAULTS, layers.normalise(options))
    return merged if "name" in merged else merged | layers.normalise({"name": items.name_of(fn)})


def _checked_calls(fn: Callable[..., Any], args_list: Iterable[Any]) -> dict[int, items.Call]:
    calls = dict(enumerate(items.to_calls(args_list)))
    items.check_calls(fn, calls)
    return calls


def _write(
    sweep: SweepFolder, order: staging.Order, fn: Callable[..., Any], calls: dict[int, items.Call]
) -> Submission:
    inputs = [Input(task, task, call) for task, call in calls.items()]
    submission = staging.add_submission(sweep, order, Work(fn, inputs, rows=list(calls)))
    Manifest(order.request.name, time.time(), order.dry_run).write(sweep)
    return submission
