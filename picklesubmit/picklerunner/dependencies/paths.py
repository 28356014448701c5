"""Which paths are worth recording, and when a folder is recorded in place of its files."""

from __future__ import annotations

import mmap
import os
import sys

from ..system.user_modules import is_installed

MOST_RECORDED_SINGLY = 1000
MOST_IN_A_FOLDER = 32
MOST_WHOLE_SUBFOLDERS = 8

_SYSTEM_FOLDERS = (
    *("/proc", "/sys", "/dev", "/etc", "/run", "/System", "/Library"),
    *(f"/var/{name}" for name in ("cache", "lib", "log", "run", "spool")),
)
# Only these parts of a prefix are left out, since some sites keep their users' data below /usr.
_INSTALLED_FOLDERS = (
    "bin",
    "sbin",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    "etc",
    "ssl",
    "conda-meta",
)
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "MPLCONFIGDIR",
    "HF_HOME",
    "TORCH_HOME",
    "KERAS_HOME",
    "TRITON_CACHE_DIR",
)


class Scope:
    """Leaves out installed packages, system files and the caches of libraries."""

    def __init__(self, working_directory: str) -> None:
        self._home = os.path.expanduser("~")
        self._project = os.path.join(os.path.realpath(working_directory), "")
        prefixes = {"", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
        installed = (f"{prefix}/{name}" for prefix in prefixes for name in _INSTALLED_FOLDERS)
        system = (f"{folder}/" for folder in (*_SYSTEM_FOLDERS, *installed))
        self._system = tuple(folder for folder in system if not self._project.startswith(folder))
        caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        self._caches = tuple(os.path.join(os.path.abspath(folder), "") for folder in caches)

    def counts(self, path: str, *, is_users_choice: bool) -> bool:
        """A library keeps its caches and settings in hidden folders, but the user may keep data there."""
        inside = path + os.sep
        if inside.startswith(self._system) or is_installed(path) or "/__pycache__/" in inside:
            return False
        if is_users_choice:
            return True
        folder, name = os.path.split(path)
        is_hidden = "/." in "/" + (folder + os.sep).removeprefix(self._project)
        return not (
            is_hidden or (folder == self._home and name[:1] == ".") or inside.startswith(self._caches)
        )


class Limit:
    """Counts the paths of one task, and of the processes that it forks."""

    def __init__(self) -> None:
        self._count = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._children: dict[str, set[str]] = {}
        self.whole_folders: set[str] = set()

    def reset(self) -> None:
        self._count[0] = 0
        self._children.clear()
        self.whole_folders.clear()

    def covers(self, path: str) -> bool:
        """Whether a folder above the path has been recorded as a whole."""
        while self.whole_folders and path != (path := os.path.dirname(path)):
            if path in self.whole_folders:
                return True
        return False

    def add(self, path: str) -> str | None:
        """Returns the folder that is to be recorded in place of the path, if there is one."""
        self._count[0] += 1
        while path != (folder := os.path.dirname(path)):
            if path in (children := self._children.setdefault(folder, set())):
                break
            children.add(path)
            if self._count[0] > MOST_RECORDED_SINGLY and len(children) > MOST_IN_A_FOLDER:
                parent = os.path.dirname(folder)
                if len(self.whole_folders & self._children.get(parent, set())) >= MOST_WHOLE_SUBFOLDERS:
                    folder = parent  # A data set has many such folders, and each would cost its first files.
                self.whole_folders.add(folder)
                return folder
            path = folder
        return None
