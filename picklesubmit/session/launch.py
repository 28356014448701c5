"""Choosing a back end, and handing a written submission to it."""

from __future__ import annotations

import dataclasses
import shutil
from pathlib import Path

from ..errors import OptionError, SubmitError, warn
from ..options import request as requests
from ..options.layers import Layer
from .notes import Notes
from .slurm.submit import MaybeQueued
from .staging import Order
from .stored import Submission
from .tracker import Tracker
from .watch import backend_for

_NAMES_A_CLUSTER = ("partition", "account", "qos")
_NEEDS_A_QUEUE = ("hold", "begin", "dependency")


def choose_backend(backend: str, dry_run: bool, options: Layer) -> str:
    if backend not in ("auto", "slurm", "local"):
        raise OptionError(f"backend={backend!r} is not valid. Expected 'auto', 'slurm' or 'local'.")
    if not isinstance(dry_run, bool):
        raise OptionError(f"dry_run={dry_run!r} is not valid. Expected True or False.")
    if dry_run or backend == "local":
        return "local"
    if shutil.which("sbatch"):
        return "slurm"
    named = [f"{name}={options[name]!r}" for name in _NAMES_A_CLUSTER if name in options]
    if backend == "slurm" or named:
        raise OptionError(
            f"{named[0] if named else f'backend={backend!r}'} needs Slurm, but sbatch is not on PATH. "
            "Submit from a login node, or pass dry_run=True to try the sweep on this machine."
        )
    warn(
        "sbatch was not found, so the sweep runs on this machine; backend='local' says so without a warning."
    )
    return "local"


def prepare(options: Layer, backend: str, dry_run: bool, root: Path) -> Order:
    """The last checks before anything is written."""
    request = requests.build(options)
    for name, path in (("folder", str(root)), ("chdir", request.working_directory)):
        if "\n" in path or "\r" in path:
            raise OptionError(
                f"{name}={path!r} has a line break, which Slurm cannot carry. Pass another {name}=."
            )
    if backend == "slurm" and "\\" in str(root):
        raise OptionError(
            f"folder={str(root)!r} has a backslash, which Slurm cannot carry in a log's name. "
            "Pass another folder=."
        )
    if backend == "local" and not dry_run and (name := next(filter(options.get, _NEEDS_A_QUEUE), "")):
        raise OptionError(
            f"{name}={options[name]!r} needs Slurm's queue, and this sweep would run locally. "
            "Leave it out, or pass dry_run=True, which ignores it."
        )
    return Order(options, request, backend, dry_run)


def start(tracker: Tracker, submission: Submission, order: Order, planned_beside: set[int]) -> None:
    """A submission that is refused is removed again.

    ``planned_beside`` has the submissions that there were when this one's tasks were chosen.
    """
    request = order.request
    if order.dry_run and not request.array_parallelism:
        request = dataclasses.replace(request, array_parallelism=1)  # This may well be a login node.
    try:
        tracker.find_submissions()
        if tracker.watches.keys() - planned_beside - {submission.number}:
            raise SubmitError(
                f"Another process has just added to sweep {tracker.manifest.name!r}, perhaps the same tasks. "
                "Nothing was queued from here. Try again."
            )
        if submission.tasks_by_element:
            backend_for(submission, Notes(submission.folder)).start(request)
    except MaybeQueued:
        raise
    except SubmitError:
        submission.folder.description.unlink()
        shutil.rmtree(submission.folder.path, ignore_errors=True)
        tracker.find_submissions()
        raise
    tracker.watches[submission.number].doubt_old_answers()
    tracker.refresh()  # To warn at once of a job that can never start.
