"""A sweep's JSON files: the manifest, and the description of each submission."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...errors import NewerFormat, PickleSubmitError
from ...picklerunner.format import records
from ...picklerunner.format.layout import FORMAT_VERSION, SubmissionFolder, SweepFolder
from ...picklerunner.format.protocol import RunnerSettings
from ...picklerunner.system.shared_disk import exists, retry_io
from .links import nearest_first
from .transactions import facts_of

T = TypeVar("T")

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# A file lists under "requires" whatever a reader must know of to read it rightly.
SHARED_TASKS, GROWTH, SEARCH, STAGES = "claims", "growth", "search", "stages"
_KNOWN_FEATURES = (SHARED_TASKS, GROWTH, SEARCH, STAGES)
# Where the first release, which noted it nowhere else, names a submission's folder in its batch script.
_FOLDER_LINE = re.compile(rb"^folder=(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Manifest:
    """It is written after the first submission's files, so a folder that has one is whole."""

    name: str
    created: float
    dry_run: bool

    def write(self, folder: SweepFolder) -> None:
        # Only the first release reads the number.
        content = {"format": FORMAT_VERSION, **vars(self)}
        retry_io(lambda: records.publish_json(folder.manifest, content), folder.path)

    @classmethod
    def read(cls, folder: SweepFolder) -> Manifest:
        return _read_json(folder.manifest, lambda c: cls(str(c["name"]), float(c["created"]), c["dry_run"]))


class Upstream(NamedTuple):
    """An earlier sweep whose tasks are among the arguments of a submission."""

    # Its path here, and on the nodes.
    paths: Sequence[str]
    # By the id of each follower, as text, the ids of its inputs in that sweep.
    inputs: Mapping[str, Sequence[int]]

    def only(self, followers: Iterable[int]) -> Upstream:
        keys = filter(self.inputs.__contains__, map(str, followers))
        return self._replace(inputs={key: self.inputs[key] for key in keys})


@dataclass(frozen=True)
class Submission:
    """One hand-over of tasks to a back end. A task belongs to the latest submission that lists it.

    The fields are stored keys, so none is ever renamed, and a new one needs a default.
    """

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
    # The tasks that each element was given at first.
    tasks_by_element: Mapping[int, Sequence[int]]
    # The sweep's tasks in the order shown. None keeps the order that an earlier submission gave.
    rows: list[int] | None
    requires: Sequence[str] = ()
    has_end_flags: bool = False
    # Where ``resources=`` has changed ``asked``: the options of the call itself.
    asked_by_call: dict[str, Any] | None = None
    # Sweeps that must succeed before this submission is queued. Each has its path here and on the nodes.
    awaited_sweeps: Sequence[Sequence[str]] = ()
    # As for ``changes.environment.Environment``. Earlier releases stored neither.
    variables: dict[str, str] | None = None
    setup_files: dict[str, Any] = field(default_factory=dict)
    # The full version of ``python``, such as "3.12.4".
    python_release: str | None = None
    # The flags of ``python`` that the tasks get too, and their PYTHONHASHSEED.
    python_flags: Sequence[str] | None = None
    hash_seed: str | None = None
    # As for ``RunnerSettings``.
    afresh_since: dict[str, int] = field(default_factory=dict)
    # Changes to the program, and the earlier tasks whose results the user has kept in spite of them.
    accepted_changes: Sequence[Sequence[str]] = ()
    accepted_for: Sequence[int] = ()
    # The number of the first submission that the same call has made.
    first_of_call: int | None = None
    # A keeper holds one submitter's variables. So it serves only the submissions with the same digest of
    # them, and its name has a suffix unless they are those of the sweep's first submission.
    environment_digest: str | None = None
    keeper_suffix: str = ""
    # If its tasks choose their own arguments: the search's "metric", "mode" and "n".
    search: dict[str, Any] | None = None
    upstream: Sequence[Upstream] = ()
    # As ``origin.capture`` gives it.
    origin: dict[str, Any] = field(default_factory=dict)

    @property
    def waits_for_inputs(self) -> bool:
        """Whether some tasks among its arguments had not succeeded when it was submitted."""
        return STAGES in self.requires

    @property
    def allows_failed(self) -> bool:
        return bool(self.options.get("allow_failed"))

    @property
    def keeper_name(self) -> str:
        return self.folder.sweep.keeper_name + self.keeper_suffix

    @property
    def has_records_of_use(self) -> bool:
        """Whether its runner records what each task uses."""
        return self.variables is not None

    @property
    def shares_tasks(self) -> bool:
        """Whether any packed element may run any task. Otherwise each runs only its initial tasks."""
        return SHARED_TASKS in self.requires

    @property
    def number(self) -> int:
        return self.folder.number

    @property
    def local_job(self) -> str:
        return f"local-{self.tag[:6]}"

    @property
    def is_component(self) -> bool:
        """Of a heterogeneous job, which takes two roles or more."""
        return len(self.roles) > 1

    @property
    def folder_option(self) -> str:
        """The option that chooses where the nodes find the sweep."""
        return "remote_folder" if "host" in self.options else "folder"

    @property
    def node_folder(self) -> SubmissionFolder:
        if self.node_root is None:
            return self.folder
        return SweepFolder(Path(self.node_root, self.folder.sweep.path.name)).submission(self.number)

    def to_json(self) -> bytes:
        content = {name: value for name, value in vars(self).items() if name != "folder"}
        return json.dumps(content, separators=(",", ":"), default=list).encode()

    def write(self) -> None:
        records.publish(self.folder.description, [self.to_json()])

    @classmethod
    def read(cls, folder: SubmissionFolder) -> Submission:
        def convert(content: dict[str, Any]) -> Submission:
            # An array takes a fifth of the memory of a list.
            elements = {
                int(element): array("q", tasks) for element, tasks in content["tasks_by_element"].items()
            }
            for name, kind in {"options": dict, "asked": dict, "roles": list, "rows": list | None}.items():
                if not isinstance(content[name], kind):
                    raise TypeError(f"{name} is {content[name]!r}")
            stored = content.get("upstream", ())
            upstream = [Upstream(nearest_first(paths, folder.sweep), inputs) for paths, inputs in stored]
            converted = {"folder": folder, "tasks_by_element": elements, "upstream": upstream}
            return cls(**known_fields(cls, content | converted))

        return _read_json(folder.description, convert)

    def runner_settings(self) -> RunnerSettings:
        return _read_json(
            self.folder.runner_settings,
            lambda content: RunnerSettings(**known_fields(RunnerSettings, content)),
        )


def is_copy(submission: Submission) -> bool:
    """Whether it was written in another folder that is still there. Its jobs then belong to that one."""
    here = submission.folder
    try:
        if origin := facts_of(here).get("sweep"):
            original = SweepFolder(Path(origin)).submission(here.number).path
        elif submission.node_root is None and (line := _FOLDER_LINE.search(here.launch_script.read_bytes())):
            original = Path(*shlex.split(os.fsdecode(line[1])))
        else:
            return False
        # The device is left out, since one folder may be mounted in two places.
        return original.stat().st_ino != here.path.stat().st_ino
    except (OSError, ValueError):
        return False


def _read_json(path: Path, convert: Callable[[dict[str, Any]], T]) -> T:
    def read_once() -> bytes | None:
        """A file that the listing lacks is gone, where a folder that is missing may only be away."""
        return path.read_bytes() if exists(path) or path.name in os.listdir(path.parent) else None

    try:
        text = retry_io(read_once, path.parent)
    except OSError as error:
        raise PickleSubmitError(f"Cannot read {path}: {error}") from error
    if not text:
        raise damaged(path, "is missing" if text is None else "is empty")
    try:
        content = json.loads(text)
        if unknown := [feature for feature in content.get("requires", ()) if feature not in _KNOWN_FEATURES]:
            raise NewerFormat(
                f"{path} requires {unknown[0]!r}, which this picklesubmit lacks. "
                "Upgrade picklesubmit to open the sweep."
            )
        return convert(content)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise damaged(path, f"has been altered or cut short ({type(error).__name__}: {error})") from None


def damaged(path: Path, problem: str) -> PickleSubmitError:
    return PickleSubmitError(
        f"{path} {problem}. Restore it from a backup; or scancel the sweep's jobs, and remove its folder."
    )


def known_fields(cls: type, content: Mapping[str, Any]) -> dict[str, Any]:
    """A later release may store more, which this one can do without."""
    return {name: value for name, value in content.items() if name in cls.__annotations__}
