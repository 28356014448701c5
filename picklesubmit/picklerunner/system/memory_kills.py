"""Telling which process the kernel has killed for memory. Slurm says only that one was, as the step ends."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Iterable
from pathlib import Path


class MemoryKills:
    """Follows the count of kills in this process's cgroup. Where there is none, it knows of no victim."""

    def __init__(self) -> None:
        self.victims: set[int] = set()
        self._counter = _open_counter()
        self._count = self._read()

    def note_victims(self, children: Iterable[int | None]) -> None:
        """Call it often, and before reaping. A new kill is attributed to the children that are dying now."""
        before, self._count = self._count, self._read()
        if self._count > before:
            self.victims.update(pid for pid in children if pid and _is_being_killed(pid))

    def _read(self) -> int:
        with contextlib.suppress(OSError):
            text = b"" if self._counter is None else os.pread(self._counter, 1024, 0)
            if match := re.search(rb"^oom_kill (\d+)", text, re.MULTILINE):
                return int(match[1])
        return 0


def _open_counter() -> int | None:
    """Opens the cgroup's count of kills. In cgroup v2, only a parent group may have one."""
    with contextlib.suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text(errors="replace")
        if match := re.search(r"^\d+:memory:(.*)", groups, re.MULTILINE):
            return os.open(f"/sys/fs/cgroup/memory{match[1]}/memory.oom_control", os.O_RDONLY)
        if match := re.search(r"^0::(.*)", groups, re.MULTILINE):
            for group in (Path(match[1]), *Path(match[1]).parents):
                with contextlib.suppress(FileNotFoundError):
                    return os.open(f"/sys/fs/cgroup{group}/memory.events", os.O_RDONLY)
    return None


def _is_being_killed(pid: int) -> bool:
    """The signal shows as pending from the moment of the kill until the process is reaped."""
    with contextlib.suppress(OSError):
        masks = re.findall(
            rb"^(?:Sig|Shd)Pnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE
        )
        return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)
    return False
