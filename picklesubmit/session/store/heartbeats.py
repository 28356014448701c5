"""Files by which a process shows that it lives: they name it, and it keeps touching them."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

SECONDS_BETWEEN_BEATS = 2.0


class Heartbeat(NamedTuple):
    path: Path
    facts: dict[str, Any]
    last_beat: float

    @classmethod
    def read(cls, path: Path) -> Heartbeat:
        """A file that cannot be parsed has no facts, which leaves only its silence to go by."""
        with path.open("rb") as file:  # Opening makes NFS fetch the true time.
            last_beat = os.fstat(file.fileno()).st_mtime
            try:
                return cls(path, dict(json.load(file)), last_beat)
            except (ValueError, TypeError):
                return cls(path, {}, last_beat)

    def is_silent_for(self, seconds: float) -> bool:
        limit = self.last_beat + SECONDS_BETWEEN_BEATS + seconds
        if time.time() < limit:
            return False
        # This host's clock may be ahead of the file server's, so the folder is touched to read that one.
        with contextlib.suppress(OSError):
            os.utime(self.path.parent)
            return self.path.parent.stat().st_mtime >= limit
        return True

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
