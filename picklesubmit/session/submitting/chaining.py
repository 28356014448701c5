"""``dependency=`` with a sweep: start once its tasks have succeeded, or with ``allow_failed`` have ended."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import OptionError, SubmitError
from ...options import layers
from ...options.layers import Layer
from ...picklerunner.format.layout import SweepFolder
from ..tracking.snapshots import SubmissionSnapshot, SweepSnapshot
from ..tracking.sweep_tracker import SweepTracker

# An ordinary process has ended this long after its task.
SECONDS_TO_EXIT = 5.0


class Chain(NamedTuple):
    # They have Slurm's conditions in place of the sweeps that Slurm can follow.
    options: Layer
    # What Slurm cannot be trusted to judge, and launch.sh checks: see ``Request.awaited``.
    elements: tuple[str, ...] = ()
    success_counts: tuple[tuple[str, int], ...] = ()
    # The paths of each sweep whose jobs are not all known yet. A keeper waits for those.
    fed: tuple[tuple[str, ...], ...] = ()


def resolve(options: Layer, backend: str) -> Chain:
    """A sweep that has succeeded leaves no condition, since Slurm may have forgotten it."""
    parts: list[str] = []
    awaited: list[str] = []
    success_counts: list[tuple[str, int]] = []
    fed: dict[str, tuple[str, ...]] = {}
    allow_failed = options.get("allow_failed", False)
    for part in options.get("dependency", ()):
        if not os.path.isabs(part):
            parts.append(part)
            continue
        tracker = SweepTracker(SweepFolder(Path(part)), trusted=False)
        unfinished = _unfinished(sweep := tracker.refresh(), allow_failed)
        if backend == "local":  # The supervisor watches the sweep itself.
            parts += [part] if unfinished or tracker.finishing() else []
            continue
        if unfinished:
            if options.get("kill_on_invalid_dep") in (False, "no"):
                raise OptionError(
                    "kill_on_invalid_dep=False could leave a chain pending for ever. Leave it out."
                )
            for number, tasks in sweep.by_owner(unfinished).items():
                owner = sweep.submissions[number]
                require_same_queue(owner, options, f"dependency= names sweep {sweep.manifest.name!r}")
                there = owner.submission.node_folder
                if owner.is_fed:
                    fed[part] = part, str(there.sweep.path)
                elif allow_failed:
                    parts.append(f"afterany:{':'.join(_jobs_in_use(sweep, owner, tasks))}")
                elif owner.submission.shares_tasks:
                    # Its spare elements are cancelled, so it can succeed though Slurm says otherwise.
                    parts.append(f"afterany:{':'.join(_arrays(sweep, owner))}")
                    success_counts.append((str(there.claims), _needed_successes(owner)))
                else:
                    jobs, elements = _jobs(sweep, owner, tasks)
                    parts.append(f"afterok:{':'.join(jobs)}")
                    awaited += [str(there.attempts / str(element)) for element in elements]
        if part not in fed and (finishing := _finishing_jobs(tracker, options)):
            parts.append(f"afterany:{':'.join(finishing)}")
    resolved = layers.merge(options, {"dependency": [*parts, *fed] or None})
    return Chain(resolved, tuple(awaited), tuple(success_counts), tuple(fed.values()))


def _finishing_jobs(tracker: SweepTracker, options: Layer) -> list[str]:
    """The elements whose tasks have ended, but whose processes may still be saving."""
    attempts, give_up_at = tracker.finishing(), time.monotonic() + SECONDS_TO_EXIT
    # One that names no wait is about to end, and Slurm may refuse a job that it has forgotten.
    while tracker.snapshot.has_ended() and time.monotonic() < give_up_at:
        if all(attempt.finishing for attempt in attempts.values()):
            break
        time.sleep(0.05)
        attempts = tracker.finishing()
    owned = [(tracker.snapshot.submissions[number], element) for number, element in attempts]
    for owner, _ in owned:
        require_same_queue(owner, options, f"dependency= names sweep {tracker.manifest.name!r}")
    jobs = ((owner.elements[element].job, element) for owner, element in owned)
    return list(dict.fromkeys(job.id if job.heterogeneous else job.id_of(e) for job, e in jobs if job))


def _arrays(sweep: SweepSnapshot, owner: SubmissionSnapshot) -> tuple[str, ...]:
    if not owner.job_ids:
        raise _not_queued(sweep)
    return owner.job_ids


def _jobs_in_use(sweep: SweepSnapshot, owner: SubmissionSnapshot, unfinished: list[int]) -> Sequence[str]:
    return _arrays(sweep, owner) if owner.submission.shares_tasks else _jobs(sweep, owner, unfinished)[0]


def _needed_successes(owner: SubmissionSnapshot) -> int:
    """A task that has failed already must have been retried or hidden, or the chain had been refused."""
    return sum(count for verdict, count in owner.tasks.counts().items() if not verdict.cause)


def _not_queued(sweep: SweepSnapshot) -> OptionError:
    return OptionError(f"dependency= names sweep {sweep.manifest.name!r}, which has not been queued.")


def _unfinished(sweep: SweepSnapshot, allow_failed: bool) -> list[int]:
    for index, task in enumerate(() if allow_failed else sweep.rows):
        if (verdict := sweep.verdict(task)).cause:
            raise OptionError(
                f"dependency= can never be met: {sweep.title(task, index)} is {verdict.state}. "
                "Nothing was queued. Retry that sweep first, then submit this one; or pass allow_failed=True."
            )
    return [task for task in sweep.rows if not sweep.verdict(task).final]


def require_same_queue(owner: SubmissionSnapshot, options: Layer, naming: str) -> None:
    """``naming`` begins a sentence, and ends with the earlier sweep's name."""
    theirs = owner.submission
    if theirs.backend != "slurm" or any(
        theirs.options.get(n) != options.get(n) for n in ("host", "clusters")
    ):
        raise OptionError(
            f"{naming}, which runs elsewhere, where Slurm cannot follow it. "
            "Wait for it first, then submit this one."
        )
    if not owner.is_answered:
        raise SubmitError(f"{naming}. Slurm does not tell how that stands, so nothing was queued. Try again.")


def _jobs(
    sweep: SweepSnapshot, owner: SubmissionSnapshot, unfinished: list[int]
) -> tuple[list[str], list[int]]:
    """The ids to wait for, and the elements among them that are named singly.

    An array is named whole, unless a task of it that was since retried or hidden could make it fail.
    """
    shown = set(sweep.rows)
    spoilt = {
        owner.element(task).job
        for task, own in owner.tasks.items()
        if (task not in shown or sweep.owner(task) is not owner) and not own.values
    }
    jobs, single = [], []
    for element in sorted({owner.tasks.element_of(task) for task in unfinished}):
        if (job := owner.elements[element].job) is None:
            raise _not_queued(sweep)
        jobs.append(job.id_of(element) if job in spoilt else job.id)
        if job in spoilt:
            single.append(element)
    return list(dict.fromkeys(jobs)), single
