"""Laying elements out in arrays, the flags that queue each, and recognising them afterwards."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ....options.request import Request
from ....options.sbatch_flags import Flag
from ...scheduler.replies import ArrayLimits, Row, compress_indices
from ...store.descriptions import Submission
from ...store.scheduler_log import Job


def split(elements: Iterable[int], limits: ArrayLimits) -> list[list[int]]:
    """Groups that each fit in one array once its first element is taken as index 0."""
    groups: list[list[int]] = []
    for element in sorted(elements):
        if not groups or element - groups[-1][0] >= limits.indices or len(groups[-1]) >= limits.tasks:
            groups.append([])
        groups[-1].append(element)
    return groups


def flags(
    request: Request,
    submission: Submission,
    elements: list[int],
    offset: int = 0,
    after: Job | None = None,
    first_attempt: int = 0,
) -> list[Flag]:
    """All of sbatch's flags for one array or role. ``after`` is an array that must end before this one."""
    throttle = f"%{request.array_parallelism}" if request.array_parallelism else ""
    array = Flag("array", compress_indices(element - offset for element in elements) + throttle)
    last = len(submission.roles) - 1 if submission.roles else elements[-1]
    tag = f"picklesubmit:{submission.tag}:{offset}-{last}" + (f":{first_attempt}" if first_attempt else "")
    dependency = ",".join(filter(None, [request.dependency, after and f"afterany:{after.id}"]))
    before, _, rest = str(submission.node_folder.job_log("\0")).replace("%", "%%").partition("\0")
    log = f"{before}{'%j' if submission.is_component else '%A_%a'}{rest}"
    return [
        *request.flags,
        *([Flag("dependency", dependency)] if dependency else []),
        *([] if submission.is_component else [array]),
        Flag("comment", f"{request.comment} {tag}" if request.comment else tag),
        Flag("chdir", request.working_directory),
        Flag("output", log),
        Flag("error", log),
        Flag("open-mode", "append"),
    ]


def tagged_job(row: Row, submission: Submission, cluster: str | None) -> Job | None:
    match = re.search(rf"picklesubmit:{submission.tag}:(\d+)-(\d+)(?::(\d+))?", row.origin)
    if not match:
        return None
    return Job(row.array, cluster, int(match[1]), int(match[2]), submission.is_component, int(match[3] or 0))


def is_ours(row: Row | str, submission: Submission) -> bool:
    """An id alone proves nothing, since Slurm reuses them. A site may replace the comment or the script."""
    # The folder's name is ASCII and unique, where the whole path may be neither.
    text = row if isinstance(row, str) else row.origin
    return submission.tag in text or submission.folder.sweep.path.name in text


def is_foreign(row: Row, submission: Submission) -> bool:
    """For a row of squeue. One that is cut short, or names no file, could be anybody's."""
    return not is_ours(row, submission) and "|/" in row.origin and row.origin.rstrip().endswith("|")
