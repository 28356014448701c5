"""The variables, exit codes, markers and settings that the scripts, the runner and the client share."""

from __future__ import annotations

import json
import os
import re
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from ..system.shared_disk import retry_io
from . import events, records

ELEMENT_VARIABLE = "PICKLESUBMIT_ELEMENT"
ATTEMPT_VARIABLE = "PICKLESUBMIT_ATTEMPT"
WARNED_VARIABLE = "PICKLESUBMIT_WARNED"
# helper.sh sets this if it runs Python as a child instead of with exec.
HELPER_STAYS_VARIABLE = "PICKLESUBMIT_HELPER_STAYS"
# The number that the runner gave OMP_NUM_THREADS, if the user had set none.
THREADS_VARIABLE = "PICKLESUBMIT_THREADS"
# The time at which a packed element is to requeue, or a local run ends.
DEADLINE_VARIABLE = "PICKLESUBMIT_DEADLINE"
# The packed task that a task process is running, for the processes that the task spawns.
CURRENT_TASK_VARIABLE = "PICKLESUBMIT_TURN"
# The launcher sets this for a packed element if it finds that it cannot requeue the job.
NO_REQUEUE_VARIABLE = "PICKLESUBMIT_NO_REQUEUE"
# The launcher sets this if a task that runs out of memory will be queued again with more.
MAY_GROW_VARIABLE = "PICKLESUBMIT_MAY_GROW"
# Variables with this prefix hold the submitter's environment, for a job that queues later jobs.
SUBMITTER_PREFIX = "PICKLESUBMIT_SUBMITTER_"
# Slurm's reasons for a pending job that never starts as it stands. Both Python and bash read the pattern.
UNFIT_REQUEST = (
    "Partition(Config|TimeLimit|NodeLimit)|BadConstraints|Invalid|NotAllowed|PerJob|PerNode|QOSMin"
    "|MaxMemPerLimit|not.permitted"
)
# The launcher sets this to Slurm's name for the element's first node.
NODE_VARIABLE = "PICKLESUBMIT_NODE"
# In a group, these have a word for each role: its list of nodes, and its first node's address.
ROLE_NODES_VARIABLE = "PICKLESUBMIT_ROLE_NODES"
ROLE_ADDRESSES_VARIABLE = "PICKLESUBMIT_ROLE_ADDRESSES"
# These lie below the ports that the kernel hands out, so no other program is given one before rank 0 listens.
MASTER_PORTS = range(20000, 30000)

# From sysexits.h. They tell the cause even where no file can be written.
EXIT_CANNOT_WRITE = 73
EXIT_REQUEUE = 75
EXIT_SETUP_FAILED = 78

# The last record of a rank. Each is one fixed line, so the batch script can test for it with `tail`.
FINISHED = bytes(records.encode(events.FINISHED)[0])
WANTS_REQUEUE = bytes(records.encode(events.REQUEUE)[0])
# A packer writes the first if all tasks have ended but some failed, and the second if some need a new job.
CONCLUDED = bytes(records.encode(events.CONCLUDED)[0])
WANTS_TO_CONTINUE = bytes(records.encode(events.CONTINUE)[0])
# Each of these lines is a whole note, so the batch script can write it.
HALTED = bytes(records.encode(events.HALTED)[0])
BAD_NODE = bytes(records.encode(events.BAD_NODE)[0])
# A node is suspected once this many tasks in a row have failed on it.
FAILURES_OF_A_BAD_NODE = 3

# This opens each attempt's part of the job log.
ATTEMPT_HEADING = "picklesubmit: attempt"
PREEMPTION_NOTICE = "picklesubmit: preempted"
# This is followed by what scontrol said.
SCONTROL_NOTICE = "picklesubmit: scontrol failed:"
# This is followed by the number of the role that failed first.
GROUP_NOTICE = "picklesubmit: the group ends with role"
BY_HAND = "by-hand"
# Slurm logs one of these if a step, or a process of it, was killed for its memory. grep -E takes it too.
MEMORY_KILL = "Exceeded job memory limit|oom[-_]kill event|: Out Of Memory"
# A submission with more elements than this has end flags.
MOST_ELEMENTS_WITHOUT_FLAGS = 16


def node_name() -> str:
    return os.environ.get(NODE_VARIABLE) or os.uname().nodename


class Fault(str, Enum):
    """Why the runner stored an error in place of a value."""

    RAISED = "raised"
    EXITED = "exited"
    MISSING_MODULE = "missing-module"
    UNLOADABLE_INPUT = "unloadable-input"
    LEFT_BEHIND = "left-behind"
    UNPICKLABLE_VALUE = "unpicklable-value"
    UNPICKLABLE_CHECKPOINT = "unpicklable-checkpoint"
    UNLOADABLE_CHECKPOINT = "unloadable-checkpoint"
    UNWRITABLE = "unwritable"


class Ending(str, Enum):
    """What the launcher made of an attempt."""

    DONE = "done"
    FAILED = "failed"
    RETRY = "retry"
    REQUEUE = "requeue"
    # These three are requeues that do not count towards ``max_requeues``.
    PREEMPTED = "preempted"
    CONTINUE = "continue"  # A packed element has ended some tasks and has more.
    OVERRAN = "overran"  # A packed element reached its time limit sooner than expected.
    STOPPED = "stopped"  # The attempt was ended from outside, and only the scheduler knows why.
    OUT_OF_REQUEUES = "out-of-requeues"
    REQUEUE_REFUSED = "requeue-refused"
    HALTED = "halted"  # Nothing was started, since ``max_failures`` was reached or a search had stopped.

    @classmethod
    def _missing_(cls, value: object) -> Ending:
        """An ending from a later release shows only that the attempt is over, so the scheduler decides."""
        return cls.STOPPED


RUNS_AGAIN = frozenset({Ending.RETRY, Ending.REQUEUE, Ending.PREEMPTED, Ending.CONTINUE, Ending.OVERRAN})
# Of several exit lines the last counts: a requeue is noted before it is tried, and may be refused.
_MARKER = re.compile(
    r"start (\S+)\n(?:holds (\d+\.?\d*) (\S+) (\d+)\n)?(?:exit (\d+) (\S+) (\d+)(?: (\d+\.?\d*))?\n)*"
)


class Allocation(NamedTuple):
    """What an attempt holds, and since when. The CPUs and GPUs are 0 if the launcher does not know them."""

    began: float
    # As in SLURM_JOB_CPUS_PER_NODE.
    cpus_by_node: str = "0"
    gpus: int = 0


class Marker(NamedTuple):
    """The launcher's account of one attempt: two lines at its start, and a line at its end."""

    job: str
    status: int | None = None
    ending: Ending | None = None
    # The size of the outcomes on the node, by which a client can tell "none" from "not visible yet".
    written: int = 0
    # The first releases noted neither.
    allocation: Allocation | None = None
    ended: float | None = None

    @classmethod
    def read(cls, path: Path) -> Marker | None:
        try:
            match = _MARKER.match(path.read_bytes().decode(errors="replace"))
        except FileNotFoundError:
            return None
        if not match:
            return None
        job, began, cpus, gpus, status, ending, written, ended = match.groups()
        allocation = Allocation(float(began), cpus, int(gpus)) if began else None
        if not status:
            return cls(job, allocation=allocation)
        return cls(
            job, int(status), Ending(ending), int(written), allocation, float(ended) if ended else None
        )

    def write(self, path: Path) -> None:
        lines: list[tuple[object, ...]] = [("start", self.job)]
        if self.allocation:
            lines.append(("holds", *self.allocation))
        if self.ending:
            lines.append(("exit", self.status, self.ending.value, self.written, *filter(None, [self.ended])))
        records.publish(path, ["".join(" ".join(map(str, line)) + "\n" for line in lines).encode()])


class RunnerSettings(NamedTuple):
    """All that the runner needs to know of a submission, beside the pickles."""

    working_directory: str
    # The submitter's own import path: the entries before and after those that its interpreter provides.
    path_before: list[str]
    path_after: list[str]
    # The submission whose code.rec is imported from, if any; and the text of cells and scripts, by file name.
    frozen_in: int | None
    sources: dict[str, str]
    ranks: int
    warning_signal: str | None
    requeue_exit_code: int | None
    print_environment_info: bool
    in_container: bool
    # Empty unless the sweep is a group, in which a task's number is its place in this list.
    roles: list[str]
    # This is None unless the element is packed. Only then does the runner use the rest.
    tasks_at_once: int | None
    retries: int
    max_requeues: int
    may_requeue: bool
    # The number of input files ("hands"), one for each element at first; and of all task ranges ("runs").
    hand_count: int = 0
    run_count: int = 0
    # The entries of ``path_before`` that came from PYTHONPATH, and the submitter's site-packages.
    path_inherited: list[str] | None = None
    path_installed: list[str] | None = None
    # The entries of those two lists that go behind the node's own, as the set-up may choose other libraries.
    path_last: list[str] | None = None
    # The submission that brought the function.
    code_from: int = 0
    # The fields of ``asha.Rule``; and by rung, the entries of earlier tasks that ran without that rule.
    prune: dict[str, Any] | None = None
    earlier_rungs: dict[str, list[Any]] | None = None
    # For each task that has reported in an earlier submission, its highest step.
    last_steps: dict[str, int] | None = None
    # For each of those tasks, the times between which it ran.
    earlier_spans: dict[str, list[float]] | None = None
    # For each task that has reported and was then retried, the submission from which its entries count.
    retried_in: dict[str, int] | None = None
    # The tasks that a resume has hidden, which ASHA and a search pass over.
    hidden: list[int] | None = None
    # For each task that has ever started afresh, the submission in which it last did.
    afresh_since: dict[str, int] | None = None
    # For each task whose cancelled run may not have ended yet, the fields of ``earlier_runs.Run``.
    dying_runs: dict[str, list[int]] | None = None
    # Each packed task gets a process of its own.
    fresh_process: bool = False
    # In seconds, for each packed task.
    task_time: int | None = None
    max_failures: int | None = None
    # The submissions that share ``max_failures``, since one call made them.
    counted_together: list[int] | None = None
    # A task that reaches its element's time limit may be rerun with a higher limit.
    may_get_more_time: bool = False
    # Each task's one argument is a ``search.space.Item``, from which the task chooses its keywords.
    is_search: bool = False
    # The metric of the sweep's search. Tasks that were added to a search have it too.
    objective: str | None = None
    has_gpus: bool = False

    @classmethod
    def read(cls, path: Path) -> RunnerSettings:
        """Skips the keys that a later release has added."""
        stored = json.loads(retry_io(path.read_bytes, path))
        return cls(**{key: stored[key] for key in cls._fields if key in stored})
