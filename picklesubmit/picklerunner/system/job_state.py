"""Asking Slurm, from a node, whether another element has stopped, and when this one must."""

from __future__ import annotations

import os
import re
import subprocess

_SECONDS_FOR_REPLY = 10
_ELEMENT = re.compile(r"\d+_\d+")
# In none of these states is a process of the job left. COMPLETING is not among them.
_STOPPED = re.compile(
    r"PENDING|REQUEUED|REQUEUE_HOLD|SPECIAL_EXIT|COMPLETED|CANCELLED|FAILED|TIMEOUT|DEADLINE|PREEMPTED"
    r"|NODE_FAIL|OUT_OF_MEMORY"
)


def has_stopped(job: str) -> bool:
    """``False`` also where Slurm cannot be asked, as in a container, or its reply is not understood."""
    if not _ELEMENT.fullmatch(job):
        return False
    state, complaint = _ask(job, "%T")
    return bool(_STOPPED.fullmatch(state)) or "Invalid job id" in complaint


def is_being_killed(job: str) -> bool:
    """Whether Slurm says that it has yet to end the last processes of the job."""
    return bool(_ELEMENT.fullmatch(job)) and _ask(job, "%T")[0] == "COMPLETING"


def own_end_time() -> float:
    """When this job's time limit ends. Infinite if it has no limit, or if that cannot be learnt."""
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    end, _ = _ask(f"{array}_{index}" if array else os.environ["SLURM_JOB_ID"], "%e")
    return float(end if end.isdecimal() else os.environ.get("SLURM_JOB_END_TIME") or "inf")


def _ask(job: str, field: str) -> tuple[str, str]:
    command = ["squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", f"--format={field}"]
    # A user's defaults for squeue could hide the job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    environment["SLURM_TIME_FORMAT"] = "%s"
    try:
        reply = subprocess.run(command, env=environment, capture_output=True, timeout=_SECONDS_FOR_REPLY)
    except (OSError, subprocess.TimeoutExpired):
        return "", ""
    return reply.stdout.decode(errors="replace").strip(), reply.stderr.decode(errors="replace")
