"""Files by which a process shows that it lives: they name it, and it keeps touching them."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

SECONDS_BETWEEN_BEATS = 2.0
_SECONDS_TO_WAKE = 5 * SECONDS_BETWEEN_BEATS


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
        allowed = SECONDS_BETWEEN_BEATS + seconds
        if time.time() - self.last_beat < allowed or age_of(self.last_beat, self.path.parent) < allowed:
            return False
        # A laptop that has slept has a later clock, and its processes have had no chance to beat.
        # A Mac shows no start times, and may wake under another host name.
        may_have_slept = self.facts.get("started", "") is None and self.is_running() is None
        return not (may_have_slept and self._beats_again())

    def is_running(self) -> bool | None:
        """``None`` where that cannot be seen from here, as for a process on another host."""
        if not self._is_here():
            return None
        if self.facts.get("started"):
            return bool(self.facts["started"] == _start_time(self.facts["pid"]))
        try:
            os.kill(self.facts["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        return None  # The id may be a later process's.

    def _is_here(self) -> bool:
        return self.facts.get("host") == os.uname().nodename

    def _beats_again(self) -> bool:
        deadline = time.monotonic() + _SECONDS_TO_WAKE
        with contextlib.suppress(FileNotFoundError):  # Its owner has finished, which the next look will show.
            while self.path.stat().st_mtime == self.last_beat:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
        return True


def age_of(file_time: float, folder: Path) -> float:
    """Seconds since a file's time, by the file server's clock, which may differ from this host's.

    That clock is read by touching the folder. One who may not write there has only this host's.
    """
    with contextlib.suppress(OSError):
        os.utime(folder)
        return folder.stat().st_mtime - file_time
    return time.time() - file_time


def this_process() -> dict[str, Any]:
    return {"host": os.uname().nodename, "pid": os.getpid(), "started": _start_time(os.getpid())}


def _start_time(pid: int) -> str | None:
    """It tells a process from a later one with the same id. Only Linux shows it."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]
