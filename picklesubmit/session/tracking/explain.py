"""The exception for a task that did not succeed: its own, or one of ours with the cause and the next step."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import shutil
import signal
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ... import errors
from ...options import allowances, units
from ...options.keywords import MEMORY_OPTIONS
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.format.protocol import BY_HAND, EXIT_CANNOT_WRITE, SCONTROL_NOTICE, Fault
from ...picklerunner.format.records import Record
from ...picklerunner.pickling import load_errors, pickles
from ...picklerunner.system.shared_disk import is_there, retry_io
from ..settings import settings
from ..state import ABSENT, DROPPED, Cause, State, signal_in
from ..store.attempt_log import latest_of
from ..store.output import LogSlice
from ..text import printable
from . import joblog
from .evidence import job_log
from .joblog import RankExit
from .snapshots import SweepSnapshot

_TAIL_LINES = 20
_LONGEST_LINE, _END_OF_LINE = 400, 100
_RETRY = "Run it again with sweep.retry()."
# The runner's entry logs this, at a point where it cannot yet write a record.
_WRONG_PYTHON = b"Pickled code needs the same minor version"
# What conda, mamba and bash say when `activate` is not the shell function that it must be.
_CANNOT_ACTIVATE = re.compile(
    rb"(conda|mamba)( shell)? init\b|Shell not initialized|(conda|mamba)\w*: command not found"
)
# How `subprocess`, and other code that runs programs, words the way in which one has ended.
_PROGRAM_ENDING = re.compile(
    r"(?i:\b(?:(?:exit|return)(?:ed)?[ _]?(?:with )?(?:status|code)|signal)\W{0,3}?)(-?\d+)"
    r"|\b(SIG[A-Z]{2,6}\d?)\b"
)
_ACTIVATION_ADVICE = (
    "Activating needs conda's shell function, in the shell that runs the set-up commands. "
    'Before it, add "source /path/to/conda/etc/profile.d/conda.sh", or put conda or mamba on PATH, as with '
    '"module load conda". Or leave it out, and give python="/path/to/env/bin/python".'
)


class Summary(NamedTuple):
    type: str
    line: str
    # What failures of one kind have in common: the place of the raise, or the words of our own error.
    origin: str
    detail: str


class _Explanation(NamedTuple):
    """One of our own errors, in its parts."""

    kind: type[errors.PickleSubmitError]
    # The rest of a sentence that begins with the task.
    what: str
    advice: str
    quotes_output: bool = True
    reason: errors.Reason | None = None


class Failure:
    """One failed or cancelled task."""

    def __init__(self, sweep: SweepSnapshot, task: int, index: int, submission: int | None = None) -> None:
        """``submission`` chooses an earlier failure of a task that has since been retried."""
        self._owner = owner = sweep.owner(task) if submission is None else sweep.submissions[submission]
        self._sweep, self._sweep_folder = sweep, sweep.folder
        self._task_id, self._index, self._title = task, index, sweep.title(task, index)
        self._submission, self._options = owner.submission, owner.submission.options
        self._task, self._element = owner.tasks[task], owner.element(task)
        if allowance := self._element.allowance:
            self._options = self._options | allowance.as_changes(self._options)
        # The runner's word on a packed task that failed by itself, perhaps some attempts ago.
        self._failure_facts = self._task.failure.facts if self._task.failure else {}
        failed_in = self._failure_facts.get("attempt")
        own = (attempt for attempt in self._element.attempts if attempt.number == failed_in)
        self._attempt = next(own, None) or latest_of(self._element.current_attempts)
        self._marker = self._attempt.marker if self._attempt else None
        self._job_id = self._marker.job if self._marker else self._element.job_id
        if self._failure_facts:
            crashed = "status" in self._failure_facts
            self._first_exit = RankExit(0, self._failure_facts["status"]) if crashed else None
            self._rank, record = 0, None if crashed else self._task.error
        else:
            self._first_exit = joblog.first_exit(self._job_log)
            self._rank, record = self._first_to_fail()
        # The error that the task stored, if that is why it failed.
        self._record = record if self._task.verdict.cause is Cause.OWN else None
        self._facts = record.facts if record else {}

    def exception(self) -> BaseException:
        error = (
            self._raised(self._record) if self._record and self._has_raised else self._error(self._explain())
        )
        if self._record:
            lines = [
                f"{self._subject()} failed. Log: {self._log_path()}",
                "",
                self._facts["traceback"].rstrip(),
            ]
            if not self._failure_facts and joblog.ranks_out_of_memory(self._job_log):
                lines.append(
                    "\nBefore that, the kernel killed one of its processes for exceeding the memory limit."
                )
            error.__cause__ = errors.RemoteTraceback(printable("\n".join(lines)))
        if self._sweep.manifest.dry_run and self._task.verdict.cause is Cause.OWN:
            # From Python 3.11 on, a traceback ends with these notes.
            notes = [*getattr(error, "__notes__", ()), self.how_to_debug()]
            vars(error)["__notes__"] = notes
        return error

    def how_to_debug(self) -> str:
        folder, index = str(self._sweep_folder.path), self._index
        lines = [f"To open the debugger from a shell: picklesubmit debug {shlex.quote(folder)} {index}"]
        if self._has_raised:  # A crash would take the user's own Python with it.
            lines.append(
                f"Or in Python, followed by %debug or pdb.pm(): ps.load({folder!r})[{index}].debug()"
            )
        return printable("\n".join(lines))

    def summary(self) -> Summary:
        """Nothing is unpickled for it."""
        facts, traceback = self._facts, self._facts.get("traceback", "").rstrip()
        if self._has_raised:
            places = re.findall(r'^  File ".*', traceback, re.MULTILINE) or [facts["summary"]]
            line = facts["summary"].partition("\n")[0]
            # Programs that end in different ways raise at one place, and that error may be only the cause.
            messages = "\n".join(re.findall(r"^\S.*", traceback, re.MULTILINE))
            ending = _PROGRAM_ENDING.findall(messages)[-1:]
            kind, origin, detail = facts["type"], f"{places[-1]} {ending}", traceback
        else:
            explanation = self._explain()
            kind, what = explanation.kind.__name__, explanation.what.partition("\n")[0].rstrip(".")
            line, origin = f"{kind}: {what}", re.sub(r"/\S+|Task \d+ of", "", what)
            detail = "\n".join(filter(None, [traceback, str(self._error(explanation))]))
        if len(line) > _LONGEST_LINE:  # After a long command comes its exit status.
            line = f"{line[: _LONGEST_LINE - _END_OF_LINE]} [...] {line[-_END_OF_LINE:]}"
        return Summary(printable(kind), printable(line), origin, printable(detail))

    @property
    def node(self) -> str | None:
        """Where the task failed. It is None for a task that was cancelled, or that no node has taken."""
        start = self._task.start
        if self._task.verdict.state is not State.FAILED or (self._submission.packed and not start):
            return None
        if start and (self._submission.packed or (self._attempt and start.attempt == self._attempt.number)):
            return str(start.record.facts["host"]) if not self._rank else None
        return joblog.node_of_first_exit(self._job_log)

    @property
    def has_recurred_elsewhere(self) -> bool:
        """Whether a retry of the task has ended in the same way on another node."""
        latest = Failure(self._sweep, self._task_id, self._index)
        if latest.node in (None, self.node):
            return False
        then, now = self.summary(), latest.summary()
        return (then.type, then.origin) == (now.type, now.origin)

    @property
    def _has_started(self) -> bool:
        """In any attempt or submission. A lone task may have, even if its record of that has been lost."""
        for owner in self._sweep.submissions.values():
            if self._task_id in owner.tasks:
                attempts = () if owner.submission.packed else owner.element(self._task_id).attempts
                if owner.tasks[self._task_id].start or any(
                    attempt.damaged_files or (attempt.marker and attempt.marker.written)
                    for attempt in attempts
                ):
                    return True
        return False

    @functools.cached_property
    def _job_log(self) -> str:
        return job_log(self._submission, self._attempt) if self._attempt else ""

    @property
    def _has_raised(self) -> bool:
        return self._record is not None and self._facts["fault"] == Fault.RAISED

    def _explain(self) -> _Explanation:
        cause = self._task.verdict.cause
        assert cause is not None
        return {
            Cause.OWN: self._faulted if self._record else self._crashed,
            Cause.SETUP: self._setup,
            Cause.OUT_OF_MEMORY: self._out_of_memory,
            Cause.TIME_LIMIT: self._time_limit,
            Cause.DEADLINE: self._deadline,
            Cause.PREEMPTED: self._preempted,
            Cause.NODE_FAILURE: self._node_failure,
            Cause.CANCELLED: self._cancelled,
            Cause.HALTED: self._halted,
            Cause.OUT_OF_REQUEUES: self._out_of_requeues,
            Cause.REQUEUE_REFUSED: self._requeue_refused,
            Cause.FOLDER_UNUSABLE: self._folder_unusable,
            Cause.SCRIPT_KILLED: self._script_killed,
            Cause.REFUSED: self._refused,
            Cause.DAMAGED: self._damaged,
            Cause.LOST: self._lost,
        }[cause]()

    def _first_to_fail(self) -> tuple[int, Record | None]:
        """Ranks often raise only because a neighbour has died."""
        by_rank = self._attempt.errors if self._attempt else {}
        if killed := [rank for rank in joblog.ranks_out_of_memory(self._job_log) if rank not in by_rank]:
            return killed[0], None
        first = self._first_exit
        if first and (not by_rank or (first.rank not in by_rank and first.status != -signal.SIGTERM)):
            return first.rank, None
        return min(by_rank.items(), key=lambda item: item[1].facts["time"], default=(0, None))

    def _raised(self, record: Record) -> BaseException:
        facts, sweep = self._facts, self._sweep_folder
        problem = f"could not be pickled{_at(facts)}: {facts.get('unpicklable')}"
        if record.payload_size:
            loader = pickles.Loader(sweep)
            try:
                error = loader.load(record)
                if isinstance(error, BaseException):
                    return error
                problem = f"was loaded as a {type(error).__name__}"
            except Exception as trouble:
                facts = load_errors.locate(trouble, "exception")
                problem = f"cannot be loaded here from {record.path}{_at(facts)}: {trouble!r}"
        what = f"raised {record.facts['summary']}\nThat exception {problem}"
        advice = f"Its traceback is this error's cause. {version_advice(facts)}".rstrip()
        return self._error(_Explanation(errors.SerializationError, what, advice, quotes_output=False))

    def _faulted(self) -> _Explanation:
        kind, what, advice = {
            Fault.EXITED: (
                errors.TaskCrashed,
                "crashed: it called sys.exit",
                "Return a value or raise an exception instead.",
            ),
            Fault.MISSING_MODULE: (
                errors.SetupFailed,
                "could not import what it needs on the node",
                "Install it for the node's Python, or set python= or setup_commands=.",
            ),
            Fault.UNLOADABLE_INPUT: (
                errors.SerializationError,
                "could not load its function or arguments on the node",
                "Create that object inside the function, or pass what is needed to make it."
                if "where" in self._facts
                else "The traceback is this error's cause.",
            ),
            Fault.LEFT_BEHIND: (errors.SerializationError, *_left_behind(self._facts)),
            Fault.UNPICKLABLE_VALUE: (
                errors.SerializationError,
                "returned a value that cannot be pickled",
                "Return plain data, or save the object to a file and return its path.",
            ),
            Fault.UNPICKLABLE_CHECKPOINT: (
                errors.SerializationError,
                "saved a checkpoint that cannot be pickled",
                "Leave that object out of the checkpoint, and create it again after loading.",
            ),
            Fault.UNLOADABLE_CHECKPOINT: (
                errors.SerializationError,
                "could not load its checkpoint",
                "Keep plain data in checkpoints. To start afresh, delete this one from the task's workdir.",
            ),
            Fault.UNWRITABLE: (
                errors.TaskLost,
                "could not store its value",
                f"Free some space or quota. {_RETRY}",
            ),
        }.get(self._facts["fault"], (errors.TaskError, "failed", _RETRY))
        what = f"{what}{_at(self._facts)}: {self._facts['summary']}"
        return _Explanation(kind, what, version_advice(self._facts) or advice, quotes_output=False)

    def _crashed(self) -> _Explanation:
        advice = "It left no exception, so the log is the place to look."
        if self._status() == EXIT_CANNOT_WRITE:
            return self._folder_unusable()
        if self._status() == -signal.SIGKILL:
            # The log speaks of a whole element, so it counts only if the runner did not see the task die.
            if (
                "out_of_memory" not in self._failure_facts
                and joblog.implied_state(self._job_log) == "OUT_OF_MEMORY"
            ):
                return self._out_of_memory()
            advice = "That is often the kernel's answer to a lack of memory. Try sweep.retry(mem=...)."
        return _Explanation(errors.TaskCrashed, f"crashed: it {_how_it_exited(self._status())}", advice)

    def _setup(self) -> _Explanation:
        if self._attempt and self._attempt.first_starts and not self._submission.packed:
            # The launcher saw no outcomes only because the folder was away.
            what = f"was lost: it {_how_it_exited(self._status())} while its node could not reach the folder"
            return _Explanation(errors.TaskLost, what, _RETRY)
        advice = "Mend the step that is named above: a set-up command, python=, chdir=, a log or a flag."
        stderr = self._stderr().read(joblog.TAIL_BYTES)
        if _CANNOT_ACTIVATE.search(stderr) and b"this set-up command failed" in stderr:
            advice = _ACTIVATION_ADVICE
        elif "container" in self._options:
            advice = (
                "Check the set-up commands, container= and its options, and that python= is in the image."
            )
        elif self._status() == 127:
            advice = "A program is missing on the node. Check python=, command_prefix= and command_template=."
        what = "could not start again" if self._has_started else "never started"
        what += f": its set-up {_how_it_exited(self._status())}"
        lacks_python = self._status() == 127 or _WRONG_PYTHON in stderr
        return _Explanation(
            errors.SetupFailed, what, advice, reason="no-fitting-python" if lacks_python else None
        )

    def _out_of_memory(self) -> _Explanation:
        asked = [
            f"{name}={units.slurm_size(self._options[name])}"
            for name in MEMORY_OPTIONS
            if name in self._options
        ]
        limit = asked[0] if asked else "the cluster's default, as no mem was given"
        return _Explanation(
            errors.TaskOutOfMemory,
            f"exceeded its memory limit ({limit})",
            f"Ask for more: sweep.retry(mem=...{', max_mem=...' if 'max_mem' in self._options else ''}).",
        )

    def _time_limit(self) -> _Explanation:
        if seconds := self._failure_facts.get("task_time"):
            what = f"reached its time limit (task_time={units.human_duration(seconds)})"
            return _Explanation(errors.TaskTimedOut, what, "Ask for more with sweep.retry(task_time=...).")
        seconds = self._options.get("time")
        limit = (
            f"time={units.human_duration(seconds)}" if seconds else "the partition's, as no time was given"
        )
        is_unstarted = self._submission.packed and not self._task.start
        return _Explanation(
            errors.TaskTimedOut,
            f"{'never had its turn: its element ' if is_unstarted else ''}reached its time limit ({limit})",
            "Ask for more with sweep.retry(time=...), or checkpoint and requeue through ps.context().",
        )

    def _deadline(self) -> _Explanation:
        deadline = self._options.get("deadline")
        return _Explanation(
            errors.TaskTimedOut, f"could not end by deadline={deadline}", "Retry with a later one."
        )

    def _preempted(self) -> _Explanation:
        advice = "With requeue=True, Slurm would have run it again, where the site allows that."
        return _Explanation(errors.TaskPreempted, f"was preempted and {self._sequel}", f"{advice} {_RETRY}")

    def _node_failure(self) -> _Explanation:
        return _Explanation(errors.TaskLost, f"was lost when its node failed, and {self._sequel}", _RETRY)

    @property
    def _sequel(self) -> str:
        """A job that is requeued and then cancelled may leave no trace of either."""
        return "was not requeued" if self._options.get("requeue") is False else "did not run again"

    def _halted(self) -> _Explanation:
        if halt := self._owner.halt:
            what = f"was cancelled, because {halt['why']}"
            return _Explanation(errors.TaskCancelled, what, halt["advice"], quotes_output=False)
        what = f"was cancelled, because max_failures={self._options.get('max_failures')} had been reached"
        if self._element.allowance:
            what += ". It had run out of memory or time, and was waiting to run again with more"
        advice = (
            "See sweep.failures(), and go on with sweep.retry(). Add max_failures=None to lift the limit."
        )
        return _Explanation(errors.TaskCancelled, what, advice, quotes_output=False)

    def _cancelled(self) -> _Explanation:
        submission = self._submission
        if failure := self._owner.blocked.get(self._task_id):
            advice = (
                "If that input can be retried, retry it and then this sweep; or start without its result, "
                "with sweep.retry(allow_failed=True). Otherwise submit this stage again with today's inputs."
            )
            what = f"was cancelled, because it needs an input that has no result: {failure}"
            return _Explanation(errors.TaskCancelled, what, advice, quotes_output=False)
        # A job that was cancelled as it began may have had no time, or no room, to write its marker.
        has_begun = bool(self._element.attempts) or self._has_started
        what = "was cancelled" if has_begun else "was cancelled before it started"
        if (role := joblog.role_that_ended_the_group(self._job_log)) is not None:
            what += f", because role {submission.roles[role]!r} failed or was cancelled"
        elif "dependency" in submission.options and not self._element.attempts:
            named = ",".join(map(os.path.basename, submission.asked["dependency"]))
            what += f", by someone or because dependency={named!r} could no longer be met"
        return _Explanation(errors.TaskCancelled, what, _RETRY, quotes_output=False)

    def _out_of_requeues(self) -> _Explanation:
        return _Explanation(
            errors.TaskError,
            f"asked to be requeued once more than max_requeues={self._options.get('max_requeues', 0)} allows",
            "Any checkpoint is kept: go on with sweep.retry(max_requeues=...).",
        )

    def _requeue_refused(self) -> _Explanation:
        if self._submission.roles:
            what = "asked to be requeued, which a group never is"
            return _Explanation(errors.TaskError, what, f"Any checkpoint is kept. {_RETRY}")
        asked, way_on = self._options.get("requeue"), "sweep.retry(requeue=True), or with more time"
        if asked is False:
            why = "which requeue=False forbids"
        elif SCONTROL_NOTICE in self._job_log:
            said = self._job_log.rpartition(SCONTROL_NOTICE)[2].strip().partition("\n")[0]
            why, way_on = f"but scontrol failed on its node: {said or 'it said nothing'}", "sweep.retry()"
        elif asked:
            why, way_on = "which this site forbids", "sweep.retry()"
        else:
            why = "but on this site requeues are off by default"
        return _Explanation(
            errors.TaskError, f"asked to be requeued, {why}", f"Any checkpoint is kept: go on with {way_on}."
        )

    def _script_killed(self) -> _Explanation:
        end = self._element.end
        how = _how_it_exited(-signal_in(end.exit_code)) if end else "was killed"
        return _Explanation(errors.TaskLost, f"was lost: its batch script {how}", _RETRY)

    def _folder_unusable(self) -> _Explanation:
        folder = self._submission.node_folder.sweep.path
        if self._status() == EXIT_CANNOT_WRITE:
            return _Explanation(
                errors.TaskLost,
                f"could not store its outcome in {folder}",
                f"Free some space or quota. {_RETRY}",
            )
        return _Explanation(
            errors.SetupFailed,
            f"could not write to {folder} from its node",
            "The folder must be on a file system that is shared with the nodes, "
            f"and has space and quota left. Pass {self._submission.folder_option}= to put it elsewhere.",
            reason="folder-not-shared",
        )

    def _refused(self) -> _Explanation:
        when = "when its turn came"
        if self._element.allowance:
            when = f"again after it had run out, with more as {allowances.spelt_out(self._options)} allows"
        what = f"could not be queued {when}:\n{textwrap.indent(self._element.refusal or '', '    ')}"
        advice = "Mend the cause or change the options, with sweep.retry(...)."
        return _Explanation(errors.TaskError, what, advice, quotes_output=False)

    def _damaged(self) -> _Explanation:
        in_attempt = self._attempt.damaged_files if self._attempt else ()
        files = ", ".join(map(str, [self._task.damaged.path] if self._task.damaged else in_attempt))
        return _Explanation(
            errors.TaskLost,
            f"has a damaged outcome: {files} was cut short or altered",
            _RETRY,
            quotes_output=False,
        )

    def _lost(self) -> _Explanation:
        folder, end = self._submission.folder, self._element.end
        if self._attempt and self._marker and self._marker.ending and not self._attempt.caught_up:
            path = folder.outcomes(
                self._owner.tasks.element_of(self._task_id), self._attempt.number, self._rank
            )
            what = f"ended, but {path} is missing or cut short"
        elif self._submission.backend == "local":
            what = (
                "was lost: the local supervisor is gone, perhaps killed or ended by a restart of the machine"
            )
        else:
            known = end and end.state not in (ABSENT, DROPPED)
            job = (
                f"its job ended as {end.state} ({end.exit_code})"
                if end and known
                else "Slurm has forgotten it"
            )
            what = f"was lost: {job}, and no outcome appeared within {settings.grace:g} s"
        reason: errors.Reason | None = None
        if retry_io(lambda: shutil.disk_usage(folder.path), folder.path).free == 0:
            what += f". The disk of {folder.sweep.path} has no space left, so nothing could be written"
        elif not self._marker and self._submission.backend != "local":
            there = self._submission.node_folder.sweep.path
            what += f". It left no trace in {there}, which must be shared with the nodes"
            reason = "folder-not-shared"
        advice = f"A result that appears late still counts. {_RETRY}"
        if self._submission.backend != "local":
            advice = f"The shared folder may lag: to wait longer, raise ps.settings.grace (seconds). {advice}"
        return _Explanation(errors.TaskLost, what, advice, reason=reason)

    def _status(self) -> int:
        status = (self._marker.status if self._marker else None) or 0
        first = self._first_exit or RankExit(0, 128 - status if 128 < status < 160 else status)
        return first.status

    def _subject(self) -> str:
        details = [f"job {self._job_id}"] if self._job_id else []
        details += [f"rank {self._rank}"] if self._submission.ranks > 1 and self._marker else []
        return f"{self._title} ({', '.join(details)})" if details else self._title

    def _stderr(self) -> LogSlice:
        """A packed task that never had its turn has the element's, where the set-up commands write."""
        own, element = (
            self._owner.log_slices(self._task_id, "stderr", self._rank),
            self._owner.tasks.element_of(self._task_id),
        )
        return own[-1] if own else LogSlice(self._submission.folder.stderr(element, 0))

    def _log_path(self) -> Path | None:
        folder = self._submission.folder
        if not self._marker:
            return None
        start, element = self._task.start, self._owner.tasks.element_of(self._task_id)
        where = (start.element, start.writer) if start and self._submission.packed else (element, self._rank)
        try:
            return _stderr_of(folder, *where, self._attempt and self._attempt.number)
        except FileNotFoundError:
            return folder.job_log(self._marker.job)

    def _error(self, explanation: _Explanation) -> Exception:
        lines = [f"{self._subject()} {explanation.what.rstrip('.')}."]
        if explanation.quotes_output and self._marker:
            stderr = self._stderr().read(joblog.TAIL_BYTES).decode(errors="replace")
            # The launcher knows nothing of task_time, and reports only the element's exit.
            said = "" if "task_time" in self._failure_facts else self._job_log
            lines += _quoted("The end of its stderr", stderr) or _quoted("The launcher said", said)
        if path := self._log_path():
            lines.append(f"Log: {path}")
        error = explanation.kind(printable("\n".join([*lines, explanation.advice])))
        if isinstance(error, errors.TaskError):
            error.index, error.log = self._index, path
            error.job_id = None if self._job_id == BY_HAND else self._job_id
        return error._because(explanation.reason)


@functools.lru_cache(1024)
def _stderr_of(folder: SubmissionFolder, element: int, rank: int, attempt: int | None) -> Path:
    """Thousands of packed tasks may fail into one log. A link can lead elsewhere in the next ``attempt``."""
    if not is_there(log := folder.stderr(element, rank)):
        raise FileNotFoundError(log)
    return log.resolve()


def version_advice(facts: Mapping[str, Any]) -> str:
    """Empty unless an installed library lacked something that a pickle names."""
    if "library" not in facts:
        return ""
    return f"The installed {facts['library']} lacks that name: use the version of it that made the pickle."


def _left_behind(facts: Mapping[str, Any]) -> tuple[str, str]:
    name = facts.get("left_behind")
    if library := facts.get("registered_with"):
        return (
            f"needs {name}, which the script has registered with {library}, but that does not travel",
            "Register it inside the function, or in a module of yours that the function imports.",
        )
    return (
        f"needs the script's {name}, which did not travel, because the function's code does not name it",
        f"Name {name} inside the function, pass it as an argument, or move it to a module of yours.",
    )


def _at(facts: Mapping[str, Any]) -> str:
    return f", at {facts['where']}" if "where" in facts else ""


def _how_it_exited(status: int) -> str:
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with code {status}"


def _quoted(heading: str, text: str) -> list[str]:
    # faulthandler puts the innermost frame first, and ends with a long list of extension modules.
    _, fatal, stack = text.rpartition("Fatal Python error")
    lines = (fatal + stack).splitlines()[:_TAIL_LINES] if fatal else text.strip().splitlines()[-_TAIL_LINES:]
    shown = [line[-_LONGEST_LINE:] for line in lines if not line.startswith("Extension modules:")]
    return [f"{heading}:", textwrap.indent("\n".join(shown).strip("\n"), "    ")] if shown else []
