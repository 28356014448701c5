"""What Slurm's lines in a job log say about how an attempt ended."""

from __future__ import annotations

import re
import signal
from pathlib import Path
from typing import NamedTuple

from ...picklerunner.format.protocol import ATTEMPT_HEADING, GROUP_NOTICE, PREEMPTION_NOTICE
from ..scheduler.replies import expand_indices
from ..store.output import LogSlice

TAIL_BYTES = 32_768
# Slurm says this as the step ends, if the kernel has killed any process of it at any time.
_KERNEL_KILL = re.compile(r"oom[-_]kill event|tasks? ([\d,-]+): Out Of Memory")
# In order of precedence.
_STATE_BY_LINE = {
    rf"Exceeded job memory limit|{_KERNEL_KILL.pattern}": "OUT_OF_MEMORY",
    r"DUE TO TIME LIMIT": "TIMEOUT",
    rf"DUE TO PREEMPTION|{PREEMPTION_NOTICE}": "PREEMPTED",
    r"DUE TO NODE FAILURE|srun: error: Node failure on": "NODE_FAIL",
    r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*\*\*": "CANCELLED",
    GROUP_NOTICE: "CANCELLED",
}
# srun calls a rank a task.
_RANK_EXIT = re.compile(r"\b(?:tasks?|rank) (\d+)[\d,-]*: (.+?)(?: \(core dumped\))?$", re.MULTILINE)


class RankExit(NamedTuple):
    rank: int
    # As subprocess gives it: negative for a signal.
    status: int

    def __str__(self) -> str:
        how = f"Exited with exit code {self.status}" if self.status >= 0 else signal.strsignal(-self.status)
        return f"rank {self.rank}: {how}"


def section(path: Path, attempt: int) -> str:
    """What was logged during one attempt, as far as the log's tail reaches back."""
    try:
        tail = LogSlice(path).read(TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    before, *numbered = re.split(rf"{ATTEMPT_HEADING} (\d+)\n", tail)
    return dict(zip(numbered[::2], numbered[1::2], strict=True)).get(str(attempt), "" if numbered else before)


def implied_state(log: str) -> str | None:
    return next((state for pattern, state in _STATE_BY_LINE.items() if re.search(pattern, log)), None)


def without_kernel_kills(log: str) -> str:
    return _KERNEL_KILL.sub("", log)


def ranks_out_of_memory(log: str) -> list[int]:
    """The kernel has killed each of these ranks, or only a child of it."""
    return expand_indices(",".join(_KERNEL_KILL.findall(log)))


def role_that_ended_the_group(log: str) -> int | None:
    match = re.search(rf"{GROUP_NOTICE} (\d+)", log)
    return int(match[1]) if match else None


def node_of_first_exit(log: str) -> str | None:
    match = re.search(r"srun: error: (\S+): tasks? \d", log)
    return match[1] if match else None


def first_exit(log: str) -> RankExit | None:
    """The rank that failed first. srun's own status may be that of a neighbour which it then killed."""
    for rank, how in _RANK_EXIT.findall(log):
        if match := re.fullmatch(r"Exited with exit code (\d+)", how):
            return RankExit(int(rank), int(match[1]))
        for number in signal.Signals:
            if how == signal.strsignal(number):
                return RankExit(int(rank), -number)
    return None
