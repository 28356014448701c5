"""The names of the files in a sweep's folder. docs/internals/folder-format.md describes their contents."""

from __future__ import annotations

import functools
import re
from pathlib import Path

FORMAT_VERSION = 1
DEFAULT_FOLDER = ".picklesubmit"
# A sweep's folder is renamed with this prefix while it is being deleted.
DELETED_PREFIX = ".deleted-"

# A cancel flag's range is cut off here, which is above the number of tasks that a sweep can have.
_LONGEST_RANGE = 4_000_000
_THAWED = re.compile(r".*/submissions/\d+/thawed/[^/]+(?=/)")
_ATTEMPT_FILE = re.compile(r"(\d+)\.(\d+)\.(?:marker|over|(\d+)\.rec)")


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "manifest.json"
        self.submissions = path / "submissions"
        self.rungs = path / "rungs"
        self.trials = path / "trials"
        self.work = path / "work"
        self.slots = path / "slots"
        self.feeding = path / "feeding"
        self.followers = path / "followers"
        # The name in the queue of the job that feeds the sweep.
        self.keeper_name = f"keeper-{path.name}"

    def submission(self, number: int) -> SubmissionFolder:
        return SubmissionFolder(self.submissions / str(number))

    def runner(self, version: str) -> RunnerFolder:
        return RunnerFolder(self.path / "runners" / version)

    def workdir(self, task: int, since: int = 0) -> WorkFolder:
        """``since`` is the submission in which the task last started afresh.

        A fresh start gets a new folder, so that the paths in earlier results stay valid and a dying run
        cannot write into the new one.
        """
        return WorkFolder(self.path / "work" / (f"{task}.{since}" if since else str(task)))

    def choice(self, task: int) -> Path:
        """What a task of a search has chosen. It outlasts the task's submissions and its workdirs."""
        return self.path / "choices" / f"{task}.rec"

    def failures(self, first_submission: int) -> Path:
        """With ``max_failures``, this folder has a file for each failed task of the whole transaction."""
        return self.path / "failures" / str(first_submission)

    def rank_sync(self, task: int, submission: int, attempt: int) -> Path:
        """The file in which rank 0 tells the other ranks whether the task is pruned."""
        return self.workdir(task).path / f".agreement.{submission}.{attempt}.rec"


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Over SSH, this lists what has been copied from the folder on the far side.
        self.fetched_list = path.with_name(f"{path.name}.fetched.json")

    def checkpoint(self, rank: int) -> Path:
        return self.path / f".checkpoint.{rank}.rec"

    def resubmission(self, code_from: int) -> Path:
        """The call that a ``Checkpointable`` has returned. It holds code, so new code must not find it."""
        return self.path / f".resubmission.{code_from}.rec"

    def lightning_file(self, code_from: int, name: str, kind: str) -> Path:
        """The checkpoint of one fit, or the version of one logger."""
        return self.path / f".lightning.{code_from}.{name}.{kind}"


class RunnerFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entry = path / "start.py"
        self.archive = path / "runner.zip"


class SubmissionFolder:
    """Where a number is expected, the scripts pass the name of a shell variable instead.

    A packed element has one rank, and the numbers of its task processes replace the rank in these names.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.description = path / "submission.json"
        self.runner_settings = path / "runner.json"
        self.function = path / "function.rec"
        self.shared = path / "shared.rec"
        self.code = path / "code.rec"
        self.inherited = path / "inherited.rec"
        self.thawed = path / "thawed"
        self.launch_script = path / "launch.sh"
        self.helper_script = path / "helper.sh"
        self.group_script = path / "group.sh"
        self.keeper_script = path / "keeper.sh"
        self.upload_stamp = path / "uploaded"
        self.supervisor = path / "supervisor.json"
        self.inputs = path / "inputs"
        self.attempts = path / "attempts"
        self.used = path / "used"
        self.notes = path / "notes"
        self.logs = path / "logs"
        self.nodes = path / "nodes"
        self.halted = self.notes / "once-halted.rec"
        self.node_note = self.notes / "once-node.rec"
        self.stranded = self.notes / "once-stranded.rec"
        self.all_queued = path / "all-queued"
        self.backoff = path / "backoff.json"
        self.good_passes = path / "good-passes"
        self.no_python = self.notes / "once-no-python.rec"
        self.succeeded = path / "succeeded.json"
        self.keeper_log = self.logs / "job-keeper.log"
        # Only a packed submission has these.
        self.claims = path / "claims"
        self.drained = self.claims / "drained"

    @functools.cached_property
    def sweep(self) -> SweepFolder:
        return SweepFolder(self.path.parent.parent)

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def subfolders(self) -> tuple[Path, ...]:
        return self.inputs, self.attempts, self.notes, self.logs, self.nodes

    def transaction(self, phase: str) -> Path:
        return self.path / f"transaction.{phase}"

    def input(self, element: int) -> Path:
        return self.inputs / f"{element}.rec"

    def marker(self, element: int | str, attempt: int | str) -> Path:
        return self.attempts / f"{element}.{attempt}.marker"

    def outcomes(self, element: int | str, attempt: int | str, rank: int | str) -> Path:
        return self.attempts / f"{element}.{attempt}.{rank}.rec"

    def used_by(self, element: int, attempt: int, rank: int) -> Path:
        return self.used / f"{element}.{attempt}.{rank}.jsonl"

    @staticmethod
    def parse_used(name: str) -> tuple[int, ...]:
        """Element, attempt and rank; or nothing, for a file of another kind."""
        match = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)\.jsonl", name)
        return tuple(map(int, match.groups())) if match else ()

    def end_flag(self, element: int | str, attempt: int | str) -> Path:
        """In a submission of many elements, this lets a client see from a listing that an attempt is over."""
        return self.attempts / f"{element}.{attempt}.over"

    def success_count(self, element: int | str, succeeded: int | str, need: str) -> Path:
        """``need`` is "needed" or "spare". "tally" is the stored word for a success count."""
        return self.claims / f"tally.{element}.{succeeded}.{need}"

    def deadline(self, element: int | str) -> Path:
        """This file exists only if the time limit of a packed element has been extended."""
        return self.path / f"deadline-{element}"

    def notes_of(self, writer: str) -> Path:
        return self.notes / f"{writer}.rec"

    def bad_node(self, node: str) -> Path:
        return self.notes / f"once-bad-node-{node}.rec"

    def bad_nodes(self) -> list[str]:
        before, after = self.bad_node("*").name.split("*")
        return [path.name[len(before) : -len(after)] for path in self.notes.glob(f"{before}*{after}")]

    def cancel_flag(self, what: str, first: int, last: int) -> Path:
        """An empty file, for which even a full disk has room. ``what`` is "tasks" or "elements"."""
        return self.notes / f"cancel.{what}.{first}-{last}"

    @staticmethod
    def cancelled_by(name: str, what: str) -> range:
        """The tasks or elements that the file cancels: none, unless it is a flag for ``what``."""
        match = re.fullmatch(rf"cancel\.{what}\.(\d+)-(\d+)", name)
        return range(int(match[1]), int(match[2]) + 1)[:_LONGEST_RANGE] if match else range(0)

    def stdout(self, element: int | str, rank: int | str) -> Path:
        return self.logs / f"{element}.{rank}.out"

    def stderr(self, element: int | str, rank: int | str) -> Path:
        return self.logs / f"{element}.{rank}.err"

    def job_log(self, job: str) -> Path:
        """What Slurm, or the local supervisor, says about the element whose id is ``job``."""
        return self.logs / f"job-{job}.log"

    def sbatch_reply(self, token: str) -> Path:
        """Over SSH, sbatch's reply is kept here, so that a repeated call does not submit twice."""
        return self.path / f"sbatch-{token}.json"

    def next_attempt(self, element: int, attempt: int = 0) -> int:
        """The first attempt that has not begun, from ``attempt`` on."""
        while self.marker(element, attempt).exists() or self.outcomes(element, attempt, 0).exists():
            attempt += 1
        return attempt


def original_of(path: str) -> str:
    """For a file in a thawed copy of a package, the path of the user's own file. Any other path stays."""
    return _THAWED.sub("", path) if "/thawed/" in path else path


def parse_attempt_file(name: str) -> tuple[int, int, int | None] | None:
    """Element, attempt and rank of a file in ``attempts``. Only outcomes have a rank."""
    match = _ATTEMPT_FILE.fullmatch(name)
    if not match:
        return None
    return int(match[1]), int(match[2]), None if match[3] is None else int(match[3])
