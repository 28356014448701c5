"""``sweep.provenance``: where each submission came from, and what it ran on."""

from __future__ import annotations

import contextlib
from datetime import datetime, timezone
from typing import Any

from ...options import layers
from ...picklerunner.dependencies.packages import versions_in
from ...picklerunner.format import events, records
from ...picklerunner.format.records import DamagedRecord
from ..tracking.snapshots import SubmissionSnapshot, SweepSnapshot
from ..usercode import origin


def of(sweep: SweepSnapshot) -> list[dict[str, Any]]:
    return [_of_submission(sweep, owner) for owner in sweep.submissions.values()]


def _of_submission(sweep: SweepSnapshot, owner: SubmissionSnapshot) -> dict[str, Any]:
    submission, node = owner.submission, _node_of(owner)
    options = submission.origin.get("options") or origin.options_without_secrets(
        layers.readable(submission.asked)
    )
    return {
        "submission": submission.number,
        "time": datetime.fromtimestamp(submission.created, timezone.utc).isoformat(timespec="seconds"),
        **{name: submission.origin.get(name) for name in ("user", "host", "directory", "command")},
        # A plain retry runs the code of an earlier submission, whatever has been checked out since.
        "code_from": submission.code_from,
        "git": sweep.submissions[submission.code_from].submission.origin.get("git"),
        "tasks": len(owner.tasks),
        "backend": submission.backend,
        "job_ids": list(owner.job_ids),
        "options": options,
        **{name: node.get(name) for name in ("node", "python", "picklesubmit")},
        "packages": _packages(node["installed"]) if node else None,
    }


def _node_of(owner: SubmissionSnapshot) -> dict[str, Any]:
    """It is empty until a task has started."""
    with contextlib.suppress(OSError, DamagedRecord):
        for record in records.RecordReader(owner.submission.folder.node_note).read_new():
            if record.event == events.NODE:
                return record.facts
    return {}


def _packages(info_folders: list[str]) -> dict[str, str]:
    # Of two versions of a package, Python takes the one that comes first on its path.
    versions = versions_in(reversed(info_folders))
    return {name.replace("_", "-"): version for name, (version, _) in sorted(versions.items())}
