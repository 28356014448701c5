"""A pickle is code, as are ssh's options. So both are used only if nobody else could have written them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ...errors import PickleSubmitError
from ...picklerunner.system.shared_disk import retry_io


def require_trust(folder: Path) -> None:
    retry_io(lambda: _check(folder), folder)


def _check(folder: Path) -> None:
    for path in _reachable_by_others(folder):
        details = path.stat()
        if details.st_uid != os.getuid():
            problem = f"belongs to another user (uid {details.st_uid})"
        elif details.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            problem = "can be written by other users"
        else:
            continue
        raise PickleSubmitError(
            f"{path} {problem}, and what it holds can run any code. "
            f"If you trust them, use ps.load({str(folder)!r}, trust=True), or --trust in a shell."
        )


def _reachable_by_others(path: Path) -> Iterator[Path]:
    yield path
    if path.is_dir() and path.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        for child in path.iterdir():
            if not child.is_symlink():  # Only logs are links.
                yield from _reachable_by_others(child)
