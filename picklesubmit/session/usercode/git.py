"""Finding a folder's git repository, and asking git about it."""

from __future__ import annotations

import os
import subprocess

# Inside a git hook these variables are set, and would point git at the hook's repository.
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def repository_of(folder: str) -> str | None:
    while not os.path.lexists(os.path.join(folder, ".git")):
        if (parent := os.path.dirname(folder)) == folder:
            return None
        folder = parent
    return folder


def run(
    repository: str, *words: str, timeout: float, given: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    """It takes no lock, and starts no file watcher that the repository's configuration names."""
    return subprocess.run(
        ["git", "-C", repository, "--no-optional-locks", "-c", "core.fsmonitor=false", *words],
        input=given,
        env={name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY},
        capture_output=True,
        timeout=timeout,
    )
