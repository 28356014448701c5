"""The keeper: a job that waits in the queue until there is something to feed, and then feeds it."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...errors import SubmitError
from ...options import sbatch_flags, sbatch_names, units
from ...options.request import Request
from ...options.sbatch_flags import Flag
from ...picklerunner.format import events
from ..backends.slurm import later_parts
from ..backends.slurm.submit import reason_for
from ..scheduler import replies
from ..scheduler.controller import Controller
from ..store.descriptions import Submission
from .backlog import Backlog

MOST_SECONDS = 300
_MOST_CONDITIONS = 100
# A small keeper is charged as the tasks are. It is also placed as they are, unless keeper_flags moves it.
_BILLING = ("account", "wckey", "clusters", "cluster-constraint", "gid", "mcs-label", "extra")
_PLACEMENT = ("partition", "qos", "reservation", "constraint", "exclude", "nice")
_MEMORY = {"mem": "mem", "mem-per-cpu": "mem-per-cpu", "mem-per-gpu": "mem"}
# No keeper takes these from the tasks, whatever its size.
_OF_THE_TASKS_ALONE = (
    *("job-name", "mail-type", "signal", "deadline", "input", "kill-on-invalid-dep"),
    *("export", "export-file", "get-user-env", "requeue", "no-requeue"),
)


class Wake(NamedTuple):
    """A keeper starts once any of the conditions holds, but not within so many seconds."""

    conditions: Sequence[str]
    seconds: int


# A new keeper starts after 120 s unless it is told otherwise, so it runs even if its feeder is killed.
_BACKSTOP = Wake((), 120)


class KeeperJob:
    def __init__(self, job_id: str, submission: Submission) -> None:
        self.id = job_id
        self._controller = Controller.of(submission.options)

    @classmethod
    def queue(cls, backlog: Backlog, wake: Wake = _BACKSTOP) -> KeeperJob:
        """Queue the smallest keeper that Slurm takes. Raises ``SubmitError`` if it takes none."""
        submission = backlog.submission
        request = later_parts.request_for(submission, allowance=None, has_started=True)
        common = list(_common_flags(submission, request, wake))
        for flags, unwanted in _sizes(backlog, request):
            words = ["sbatch", "--parsable", *map(str, [*flags, *common])]
            words.append(str(submission.node_folder.keeper_script))
            reply = later_parts.sbatch(words, submission, backlog.notes.feeding, unwanted)
            if reply.ok and (parsed := replies.parse_sbatch(reply.stdout)):
                return cls(parsed[0], submission)
            if reason_for(reply) != "refused":
                break
        raise SubmitError(reply.words)._because(reason_for(reply))

    def wake_on(self, wake: Wake) -> bool:
        """Returns whether Slurm took the change."""
        changes = f"Dependency={'?'.join(wake.conditions)}", f"StartTime=now+{wake.seconds}"
        return self._controller.run("scontrol", "update", f"JobId={self.id}", *changes).ok

    def requeue_self(self, wake: Wake) -> bool:
        """For the keeper in which this process runs. Returns whether Slurm has requeued it."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A requeue sends TERM at once, and KILL later.
        if is_requeued := self._controller.run("scontrol", "requeue", self.id).ok:
            self.wake_on(wake)
        return is_requeued

    def dismiss(self) -> None:
        self._controller.run("scancel", self.id)


def dismiss_all(submission: Submission) -> None:
    """A pending keeper would leave by itself, but only after it has started on a node."""
    Controller.of(submission.options).run("scancel", "--state=PENDING", f"--name={submission.keeper_name}")


def on_any(kind: str, job_ids: Iterable[str]) -> list[str]:
    """A condition for each job. Of many jobs it samples the later half, so the keeper wakes less often."""
    ids = list(dict.fromkeys(job_ids))
    if len(ids) > _MOST_CONDITIONS:
        ids = ids[len(ids) // 2 :: math.ceil(len(ids) / 2 / _MOST_CONDITIONS)]
    return [f"{kind}:{job_id}" for job_id in ids]


def on_first(kind: str, job_ids: Iterable[str]) -> list[str]:
    """A condition for each job. Of many jobs it takes the first, so the keeper wakes soon."""
    return on_any(kind, list(dict.fromkeys(job_ids))[:_MOST_CONDITIONS])


def is_placed_apart(submission: Submission) -> bool:
    """Whether ``keeper_flags`` gives the keeper a partition of its own."""
    return any(flag.name == "partition" for flag in _own_flags(submission))


def _own_flags(submission: Submission) -> list[Flag]:
    return sbatch_flags.parse(submission.options.get("keeper_flags", []))


def _sizes(backlog: Backlog, request: Request) -> Iterator[tuple[list[Flag], str]]:
    """The requests to try, smallest first: the flags, and a pattern of the SBATCH_* variables to drop.

    The last size is the tasks' own request, which the site has accepted before.
    """
    seconds = min(MOST_SECONDS, request.time_limit or MOST_SECONDS)
    short = [Flag("time", units.slurm_duration(seconds)), Flag("requeue")]
    if events.FULL_KEEPER not in backlog.notes.findings:
        inherited = (*_BILLING, *(() if is_placed_apart(backlog.submission) else _PLACEMENT))
        own = _own_flags(backlog.submission)
        small = [*_small_flags(request, inherited, own), *short, *own]
        variables = "|".join(name.upper().replace("-", "_") for name in inherited)
        yield sbatch_flags.without_repeats(small), f"SBATCH_(?!({variables})$).*"
    full = [flag for flag in request.flags if flag.name not in _OF_THE_TASKS_ALONE]
    unwanted = "SBATCH_(ARRAY_INX|EXPORT|SIGNAL|NO_REQUEUE|WAIT)"
    yield [*(flag for flag in full if flag.name not in ("time", "time-min")), *short], unwanted
    yield full, unwanted


def _small_flags(request: Request, inherited: Sequence[str], own: Sequence[Flag]) -> Iterator[Flag]:
    yield from (Flag(name, "1") for name in ("nodes", "ntasks", "cpus-per-task"))
    has_own_memory = any(flag.name in _MEMORY for flag in own)
    for flag in request.flags:
        if flag.name in inherited or flag.name not in sbatch_names.NAMES:  # A site may demand its own flags.
            yield flag
        elif flag.name in _MEMORY and not has_own_memory:  # A site may allow only one kind of memory flag.
            yield Flag(_MEMORY[flag.name], "1G")


def _common_flags(submission: Submission, request: Request, wake: Wake) -> Iterator[Flag]:
    yield Flag("job-name", submission.keeper_name)
    yield Flag("comment", " ".join(filter(None, [request.comment, submission.keeper_name])))
    yield Flag("begin", f"now+{wake.seconds}")
    if wake.conditions:
        yield Flag("dependency", "?".join(wake.conditions))
    yield Flag("chdir", str(submission.node_folder.path))
    # Slurm ends a job whose log it cannot open, as on a full disk. So keeper.sh opens the log itself.
    yield Flag("output", "/dev/null")
    yield Flag("error", "/dev/null")
