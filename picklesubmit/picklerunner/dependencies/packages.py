"""Which installed packages a process has imported, and what was installed beside them."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ..system.user_modules import is_third_party, namespace_of

# Each distribution has such a folder, whose name has its version. Asking importlib.metadata would be slow.
INFO_ENDINGS = (".dist-info", ".egg-info")
_INSTALLED_FILE = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")


class ImportedPackages:
    def __init__(self) -> None:
        # What Python has imported at its start belongs to no task.
        self._modules = set(sys.modules)
        self._count = len(sys.modules)
        self._told: dict[str, set[str]] = {}
        # This is looked up now, as an upgrade while the task runs does not change what it has imported.
        self._installed = {folder: _installed_in(folder) for folder in filter(is_third_party, sys.path)}

    def installed(self) -> list[str]:
        """The name of each distribution's folder, in the order of the import path."""
        return [name for names in self._installed.values() for name in names]

    def news(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """For each site-packages folder, the new top-level names; and the first time, what is installed."""
        if len(sys.modules) == self._count:
            return
        modules = sys.modules.copy()
        found: dict[str, set[str]] = {}
        for name in modules.keys() - self._modules:
            path = namespace_of(modules[name]).get("__file__")
            if isinstance(path, str) and (match := _INSTALLED_FILE.match(path)):
                found.setdefault(os.path.abspath(match[1]), set()).add(match[2])
        self._modules, self._count = set(modules), len(modules)
        for folder, names in found.items():
            facts = (
                {}
                if folder in self._told
                else {"installed": self._installed.get(folder) or _installed_in(folder)}
            )
            if new := names - self._told.setdefault(folder, set()):
                self._told[folder] |= new
                yield folder, facts | {"imported": sorted(new)}


def versions_in(info_folders: Iterable[str] | None) -> dict[str, tuple[str, str]]:
    """By the distribution's name: its version, and the folder that tells of it."""
    versions = {}
    for folder in info_folders or ():
        name, version, *_ = *folder.rpartition(".")[0].split("-"), ""
        versions[re.sub(r"[_.]+", "_", name).lower()] = version, folder
    return versions


def _installed_in(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(INFO_ENDINGS)]
    except OSError:
        return []
