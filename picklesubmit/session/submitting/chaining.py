"""``dependency=`` with a sweep: start once all of its tasks have succeeded, and never otherwise."""

from __future__ import annotations

import os
from pathlib import Path

from ...errors import OptionError, SubmitError
from ...options import layers
from ...options.layers import Layer
from ...picklerunner.layout import SweepFolder
from ..tracking.submission_tracker import SubmissionTracker
from ..tracking.sweep_tracker import SweepTracker


def resolve(options: Layer, backend: str) -> tuple[Layer, list[str]]:
    """Slurm's conditions in place of sweeps, and the elements that Slurm cannot be trusted to judge.

    A sweep that has succeeded leaves no condition, since Slurm may have forgotten it.
    """
    parts: list[str] = []
    awaited: list[str] = []
    for part in options.get("dependency", ()):
        if not os.path.isabs(part):
            parts.append(part)
        elif unfinished := _unfinished(tracker := SweepTracker(SweepFolder(Path(part)), trusted=False)):
            if backend == "local":  # The supervisor watches the sweep itself.
                parts.append(part)
                continue
            if options.get("kill_on_invalid_dep") in (False, "no"):
                raise OptionError(
                    "kill_on_invalid_dep=False could leave a chain pending for ever. Leave it out."
                )
            for watch, tasks in tracker.by_owner(unfinished).items():
                _require_same_queue(tracker, watch, options)
                jobs, elements = _jobs(tracker, watch, tasks)
                parts.append(f"afterok:{':'.join(jobs)}")
                awaited += [str(watch.submission.node_folder.attempts / str(each)) for each in elements]
    return layers.merge(options, {"dependency": parts or None}), awaited


def _unfinished(tracker: SweepTracker) -> list[int]:
    if tracker.has_succeeded() is False:
        index, verdict = next((i, v) for i, v in enumerate(tracker.verdicts()) if v.cause)
        raise OptionError(
            f"dependency= can never be met: {tracker.title(index)} is {verdict.state}. "
            "Nothing was queued. Retry that sweep first, then submit this one."
        )
    return [task for task in tracker.rows if not tracker.verdict(task).final]


def _require_same_queue(tracker: SweepTracker, watch: SubmissionTracker, options: Layer) -> None:
    theirs, name = watch.submission, tracker.manifest.name
    if theirs.backend != "slurm" or any(
        theirs.options.get(n) != options.get(n) for n in ("host", "clusters")
    ):
        raise OptionError(
            f"dependency= names sweep {name!r}, which runs elsewhere, where Slurm cannot follow it. "
            "Wait for it first, then submit this one."
        )
    if watch.backend.answer() is None:
        raise SubmitError(f"Slurm does not tell how sweep {name!r} stands, so nothing was queued. Try again.")


def _jobs(
    tracker: SweepTracker, watch: SubmissionTracker, unfinished: list[int]
) -> tuple[list[str], list[int]]:
    """Whole arrays, but single elements of one that has tasks which were since retried or hidden."""
    shown = set(tracker.rows)
    spoilt = {
        watch.notes.job_of(element)
        for task, element in watch.element_of.items()
        if (task not in shown or tracker.owner(task) is not watch) and task not in watch.attempt_log.values
    }
    jobs, single = [], []
    for element in sorted({watch.element_of[task] for task in unfinished}):
        if (job := watch.notes.job_of(element)) is None:
            raise OptionError(
                f"dependency= names sweep {tracker.manifest.name!r}, which has not been queued."
            )
        jobs.append(job.id_of(element) if job in spoilt else job.id)
        single += [element] * (job in spoilt)
    return list(dict.fromkeys(jobs)), single
