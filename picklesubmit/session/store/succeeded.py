"""The elements that a keeper has seen succeed.

Later keepers pass over their files. Otherwise each keeper would take longer than the last.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Collection

from ...picklerunner.format import records
from ...picklerunner.format.layout import SubmissionFolder
from .descriptions import Submission


def add(folder: SubmissionFolder, elements: Collection[int]) -> None:
    if elements:
        records.publish_json(folder.succeeded, {"elements": sorted({*_read(folder), *elements})})


def without_succeeded(submission: Submission) -> Submission:
    done = _read(submission.folder)
    left = {element: tasks for element, tasks in submission.tasks_by_element.items() if element not in done}
    return dataclasses.replace(submission, tasks_by_element=left)


def _read(folder: SubmissionFolder) -> set[int]:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # It only saves time.
        return set(json.loads(folder.succeeded.read_bytes())["elements"])
    return set()
