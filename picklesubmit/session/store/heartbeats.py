"""Files by which a process shows that it lives: they name it, and it keeps touching them."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

SECONDS_BETWEEN_BEATS = 2.0


class Heartbeat(NamedTuple):
    facts: dict[str, Any]
    seconds_silent: float

    @classmethod
    def read(cls, path: Path) -> Heartbeat:
        """A file that cannot be parsed has no facts, which leaves only its silence to go by."""
        with path.open("rb") as file:  # Opening makes NFS fetch the true time.
            seconds_silent = time.time() - os.fstat(file.fileno()).st_mtime - SECONDS_BETWEEN_BEATS
            try:
                return cls(dict(json.load(file)), seconds_silent)
            except (ValueError, TypeError):
                return cls({}, seconds_silent)

    def is_running(self) -> bool | None:
        """``None`` where that cannot be seen from here, as for a process on another host."""
        if self.facts.get("host") != os.uname().nodename or not self.facts.get("started"):
            return None
        return bool(self.facts["started"] == _start_time(self.facts["pid"]))


def this_process() -> dict[str, Any]:
    return {"host": os.uname().nodename, "pid": os.getpid(), "started": _start_time(os.getpid())}


def _start_time(pid: int) -> str | None:
    """It tells a process from a later one with the same id. Only Linux shows it."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]
