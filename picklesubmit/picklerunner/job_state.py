"""Asking Slurm, from a node, whether another element has stopped."""

from __future__ import annotations

import os
import re
import subprocess

_SECONDS_FOR_REPLY = 10
# In none of these states is a process of the job left. COMPLETING is not among them.
_STOPPED = re.compile(
    r"PENDING|REQUEUED|REQUEUE_HOLD|SPECIAL_EXIT|COMPLETED|CANCELLED|FAILED|TIMEOUT|DEADLINE|PREEMPTED"
    r"|NODE_FAIL|OUT_OF_MEMORY"
)


def has_stopped(job: str) -> bool:
    """``False`` also where Slurm cannot be asked, as in a container, or its reply is not understood."""
    if not re.fullmatch(r"\d+_\d+", job):
        return False
    command = ["squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", "--format=%T"]
    # A user's defaults for squeue could hide the job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        reply = subprocess.run(command, env=environment, capture_output=True, timeout=_SECONDS_FOR_REPLY)
    except (OSError, subprocess.TimeoutExpired):
        return False
    state = reply.stdout.decode(errors="replace").strip()
    return bool(_STOPPED.fullmatch(state)) or b"Invalid job id" in reply.stderr
