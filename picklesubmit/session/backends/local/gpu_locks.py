"""Keeps one user's local sweeps off one another's GPUs."""

from __future__ import annotations

import contextlib
import os
from urllib.parse import quote

from ...hosts.private_folder import private_folder

# Each element has a scope of its own, so a sweep started by a task does not wait for that task's GPUs.
SCOPE_VARIABLE = "PICKLESUBMIT_GPU_SCOPE"


class GpuPool:
    def __init__(self, gpus: list[str]) -> None:
        self._gpus = gpus
        self._held: dict[str, int | None] = {}

    def take(self, count: int) -> list[str] | None:
        """All that are asked for, or none."""
        taken: list[str] = []
        for gpu in self._gpus:
            if len(taken) < count and gpu not in self._held:
                with contextlib.suppress(BlockingIOError):
                    self._held[gpu] = _lock(gpu)
                    taken.append(gpu)
        if len(taken) == count:
            return taken
        self.give_back(taken)
        return None

    def give_back(self, gpus: list[str]) -> None:
        for gpu in gpus:
            if (descriptor := self._held.pop(gpu)) is not None:
                os.close(descriptor)


def _lock(gpu: str) -> int | None:
    """Raises ``BlockingIOError`` if another sweep has the GPU. Without a safe place there is no lock."""
    import fcntl  # Windows lacks it, and must still be able to import this module.

    name = quote(f"gpu-{gpu}-{os.environ.get(SCOPE_VARIABLE, '')}", safe="")
    if (folder := private_folder()) is None:
        return None
    try:
        descriptor = os.open(os.path.join(folder, name), os.O_CREAT | os.O_RDWR, 0o600)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    return descriptor
