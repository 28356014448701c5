"""How many tasks of a search run at once, if the user has not said. All at once would be a random search."""

from __future__ import annotations

import dataclasses
import sys

from ..store.descriptions import Submission
from ..text import printable
from .staging import PlannedJob

_SHARE_AT_ONCE = 10
_FEWEST_AT_ONCE = 2


def throttled(job: PlannedJob) -> PlannedJob:
    """The limit stays out of ``asked``, so that a list which is added later does not inherit it."""
    search, spec = job.batches[0].search, job.specs[0]
    if not search or spec.dry_run or spec.request.workers or spec.request.array_parallelism:
        return job
    at_once = max(_FEWEST_AT_ONCE, search["n"] // _SHARE_AT_ONCE)
    request = dataclasses.replace(spec.request, array_parallelism=at_once)
    return job._replace(
        specs=[spec._replace(options=spec.options | {"array_parallelism": at_once}, request=request)]
    )


def announce(submission: Submission) -> None:
    at_once = submission.options.get("array_parallelism")
    if not (submission.search and at_once) or "array_parallelism" in submission.asked:
        return
    if sys.stderr and len(submission.tasks_by_element) > at_once:
        line = (
            f"picklesubmit: at most {at_once:,} tasks of the search {submission.options['name']!r} run at "
            "once, so that later ones learn from earlier ones. array_parallelism= or workers= changes that."
        )
        print(printable(line), file=sys.stderr)
