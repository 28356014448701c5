"""A sweep's JSON files: the manifest, and the description of each submission."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import NewerFormat, PickleSubmitError
from ...picklerunner import records
from ...picklerunner.layout import FORMAT_VERSION, SubmissionFolder, SweepFolder
from ...picklerunner.shared_disk import patiently


@dataclass(frozen=True)
class Manifest:
    """Written last, so a folder that has one is whole."""

    name: str
    created: float
    dry_run: bool

    def write(self, folder: SweepFolder) -> None:
        content = {"format": FORMAT_VERSION, **vars(self)}
        patiently(lambda: records.publish_json(folder.manifest, content), folder.path)

    @classmethod
    def read(cls, folder: SweepFolder) -> Manifest:
        content = _read_json(folder.manifest, "format")
        if content["format"] != FORMAT_VERSION:
            refusal = NewerFormat(
                f"{folder.path} has folder format {content['format']}, and this picklesubmit reads format "
                f"{FORMAT_VERSION}. Upgrade picklesubmit to open it."
            )
            refusal.name = content.get("name", "")
            raise refusal
        return cls(content["name"], content["created"], content["dry_run"])


@dataclass(frozen=True)
class Submission:
    """One hand-over of tasks to a back end. A task belongs to the latest submission that lists it."""

    folder: SubmissionFolder
    # Unique; it marks this submission's jobs in the queue.
    tag: str
    created: float
    # On the host where Slurm is asked.
    user: int
    backend: str
    # Where the nodes find the sweeps, if not where this process does.
    node_root: str | None
    # Which of the sweep's copies of the runner its scripts start.
    runner: str
    # Whether queueing the script is left to the user.
    by_hand: bool
    ranks: int
    packed: bool
    # Empty unless the sweep is a group. Each role is then a submission, and all have one tag.
    roles: list[str]
    # Before placement, and after it.
    asked: dict[str, Any]
    options: dict[str, Any]
    # The submission that brought the function and froze the code; it is this one unless it is a plain retry.
    code_from: int
    # Of that submission: its interpreter, and the function's positional parameters.
    python: str
    python_version: str
    parameters: list[str]
    # Checksums of the user's imported modules that were not frozen, so that a change to them is seen too.
    unfrozen: dict[str, int]
    tasks_by_element: dict[int, list[int]]
    # The sweep's tasks in the order shown. None keeps the order that an earlier submission gave.
    rows: list[int] | None

    @property
    def number(self) -> int:
        return int(self.folder.path.name)

    @property
    def local_job(self) -> str:
        return f"local-{self.tag[:6]}"

    @property
    def is_component(self) -> bool:
        """Of a heterogeneous job, which takes two roles or more."""
        return len(self.roles) > 1

    @property
    def node_folder(self) -> SubmissionFolder:
        if self.node_root is None:
            return self.folder
        return SweepFolder(Path(self.node_root, self.folder.sweep.path.name)).submission(self.number)

    def to_json(self) -> bytes:
        content = {name: value for name, value in vars(self).items() if name != "folder"}
        return json.dumps(content, separators=(",", ":")).encode()

    def write(self) -> None:
        records.publish(self.folder.description, [self.to_json()])

    @classmethod
    def read(cls, folder: SubmissionFolder) -> Submission:
        content = _read_json(folder.description, "tasks_by_element")
        elements = {int(element): tasks for element, tasks in content["tasks_by_element"].items()}
        return cls(folder=folder, **{**content, "tasks_by_element": elements})


def submission_numbers(folder: SweepFolder) -> list[int]:
    return sorted(int(name) for name in os.listdir(folder.submissions) if name.isdecimal())


def _read_json(path: Path, required: str) -> dict[str, Any]:
    try:
        content = json.loads(patiently(path.read_bytes, path))
    except (OSError, ValueError) as error:
        raise PickleSubmitError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict) or required not in content:
        raise PickleSubmitError(f"{path} was not written by picklesubmit, or has been altered.")
    return content
