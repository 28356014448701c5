"""For how long each attempt has held its CPUs and GPUs, going by the launcher's markers."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

from ...options import shape as shapes
from ...options.allowances import Allowance
from ...picklerunner.format.rank_info import expand_counts
from ..state import Cause
from ..store.attempt_log import Attempt
from ..tracking.snapshots import SubmissionSnapshot


class Held(NamedTuple):
    """One attempt's allocation."""

    element: int
    attempt: Attempt
    seconds: float
    cpus: int
    gpus: int
    # False if the attempt left no end. It then counts until its last sign of life.
    is_exact: bool


def of(owner: SubmissionSnapshot) -> Iterator[Held]:
    """Where the launcher has not noted what it got, the options tell what it asked for."""
    shape = shapes.resolve(owner.submission.options)
    asked_cpus, asked_gpus = (
        shape.ranks * (shape.cpus_per_rank or 1),
        shape.gpus_per_node * (shape.nodes or 1),
    )
    for number, element in owner.elements.items():
        for attempt in element.attempts:
            noted = attempt.marker.allocation if attempt.marker else None
            starts = [record.facts["time"] for record in attempt.first_starts.values()]
            if (began := noted.began if noted else min(starts, default=None)) is None:
                continue
            ended, is_exact = _end_of(owner, number, attempt, began)
            cpus, gpus = (sum(expand_counts(noted.cpus_by_node)), noted.gpus) if noted else (0, 0)
            yield Held(
                number, attempt, max(0, ended - began), cpus or asked_cpus, gpus or asked_gpus, is_exact
            )


def _end_of(owner: SubmissionSnapshot, number: int, attempt: Attempt, began: float) -> tuple[float, bool]:
    if attempt.marker and attempt.marker.ending:
        return attempt.marker.ended or attempt.marker_time, True
    element = owner.elements[number]
    tasks = attempt.running if owner.submission.packed else owner.submission.tasks_by_element[number]
    verdicts = [owner.tasks.verdict(task) for task in tasks] if attempt is element.attempts[-1] else []
    if any(not verdict.final for verdict in verdicts):
        return time.time(), True
    limit = (element.allowance or Allowance.at_first(owner.submission.options)).time
    if limit and any(verdict.cause is Cause.TIME_LIMIT for verdict in verdicts):
        return began + limit, True
    # After its last value, a process takes a moment to end. That attempt has not been cut off.
    is_ending = attempt is element.attempts[-1] and not any(verdict.cause for verdict in verdicts)
    return max(began, attempt.last_time), is_ending
