"""The CPU time and the memory that each task of one process has used."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import time
from collections import defaultdict

_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024
# A child that takes less, such as ``git rev-parse``, cannot have filled much memory.
_CPU_SECONDS_OF_A_SMALL_CHILD = 0.05
# Finding the children that still run means reading all of /proc, which a quick task must not pay for.
_SECONDS_OF_A_QUICK_TASK = 0.5


class Meter:
    def __init__(self) -> None:
        self._began = time.monotonic()
        # The first task is charged for Python's start, but not for the children of the set-up commands.
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._cpu_so_far = _cpu(self._children)
        self._cpu_of_live_children = 0.0
        self._last_peak = self._peak_of_earlier_tasks = 0

    def begin_task(self) -> None:
        self._began = time.monotonic()
        if self._last_peak:
            self._peak_of_earlier_tasks = 0 if _reset_peak() else self._last_peak

    def end_task(self) -> dict[str, object]:
        """The facts to store with the task's outcome. docs/internals/folder-format.md explains them."""
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._children, self._last_peak = self._children, children, own.ru_maxrss
        # A peak that has not risen may be an earlier task's.
        peak = own.ru_maxrss if own.ru_maxrss > self._peak_of_earlier_tasks else 0
        peak = max(peak, children.ru_maxrss if children.ru_maxrss > before.ru_maxrss else 0)
        facts: dict[str, object] = {"peak_memory": peak * _BYTES_PER_UNIT}
        if _cpu(children) - _cpu(before) > _CPU_SECONDS_OF_A_SMALL_CHILD:
            facts["unmeasured_children"] = True
        if _has_children():
            if time.monotonic() - self._began > _SECONDS_OF_A_QUICK_TASK and os.path.exists(
                "/proc/self/stat"
            ):
                self._cpu_of_live_children, facts["children_memory"] = _of_descendants()
            else:
                facts["unmeasured_children"] = True
        else:
            self._cpu_of_live_children = 0.0
        total = max(self._cpu_so_far, _cpu(own) + _cpu(children) + self._cpu_of_live_children)
        facts["cpu_seconds"], self._cpu_so_far = round(total - self._cpu_so_far, 6), total
        return facts


def _cpu(used: resource.struct_rusage) -> float:
    return used.ru_utime + used.ru_stime


def _reset_peak() -> bool:
    """Linux then counts the peak from the memory that the process has now."""
    try:
        descriptor = os.open("/proc/self/clear_refs", os.O_WRONLY)
        try:
            return bool(os.write(descriptor, b"5"))
        finally:
            os.close(descriptor)
    except OSError:
        return False


def _has_children() -> bool:
    if not hasattr(os, "waitid"):  # macOS has it only from Python 3.13 on.
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _of_descendants() -> tuple[float, int]:
    """The CPU seconds of the processes below this one, and the sum of their peaks in bytes."""
    ticks: dict[int, int] = {}
    children_of: dict[int, list[int]] = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            # After the command's name come the state and the parent, and from the twelfth field on the times.
            fields = file.read().rpartition(b")")[2].split()
            if fields:
                children_of[int(fields[1])].append(pid)
                ticks[pid] = sum(map(int, fields[11:15]))
    below, kibibytes = list(children_of[os.getpid()]), 0
    for pid in below:
        below += children_of[pid]
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
            kibibytes += sum(int(line.split()[1]) for line in file if line.startswith(b"VmHWM:"))
    return sum(map(ticks.__getitem__, below)) / os.sysconf("SC_CLK_TCK"), kibibytes * 1024
