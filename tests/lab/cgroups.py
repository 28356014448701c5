"""Control groups for the nodes, in which the kernel kills what exceeds its memory."""

import contextlib
import os
import shlex
import signal
from pathlib import Path

from . import Unavailable

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "freezer", "cpuacct")


def own_groups():
    """By the controllers of each hierarchy, as they are written when it is mounted."""
    lines = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    found = {
        names: _ROOT / names / group.lstrip("/")
        for names, group in lines
        if set(names.split(",")) & set(_CONTROLLERS)
    }
    if len(found) < len(_CONTROLLERS) or not all(os.access(group, os.W_OK) for group in found.values()):
        raise Unavailable(f"cgroups: needs version 1, with {', '.join(_CONTROLLERS)} writable")
    return found


class NodeGroups:
    """They lie below our own, so that whatever limits us limits the jobs too."""

    def __init__(self, name):
        self._groups = {names: parent / name for names, parent in own_groups().items()}
        for group in self._groups.values():
            group.mkdir()

    def entering(self):
        """Shell commands."""
        return [f"echo $$ >{shlex.quote(str(group))}/cgroup.procs" for group in self._groups.values()]

    def mounting(self):
        """Shell commands for a new cgroup namespace. slurmd then takes these groups for the machine's."""
        commands = [f"mount -t tmpfs -o mode=755 none {_ROOT}"]
        for names in self._groups:
            commands.append(f"mkdir {_ROOT / names}; mount -t cgroup -o {names} none {_ROOT / names}")
            commands += [f"ln -s {names} {_ROOT / name}" for name in names.split(",") if name != names]
        return commands

    def remove(self):
        """Returns whether they are gone, which killed processes take a moment to allow."""
        for group in self._groups.values():
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    for pid in Path(folder, "cgroup.procs").read_text().split():
                        os.kill(int(pid), signal.SIGKILL)
                    os.rmdir(folder)
        return not any(group.exists() for group in self._groups.values())
