"""One feeder at a time. Should two ever overlap, launch.sh still lets only one job run each element."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ...picklerunner.format.layout import SweepFolder
from ..settings import settings
from ..store.heartbeats import Heartbeat, this_process

_LONGEST_PAUSE = 0.5


@contextlib.contextmanager
def feeding_lock(sweep: SweepFolder, patience: float) -> Iterator[Path | None]:
    """Gives a file to touch while the work goes on, or None if another feeder holds the lock all that time.

    A feeder holds the lock if its file is the only one in the folder. That needs neither ``flock`` nor a
    rename over a folder, which some shared file systems lack.
    """
    own, deadline = sweep.feeding / os.urandom(8).hex(), time.monotonic() + patience
    sweep.feeding.mkdir(exist_ok=True)
    try:
        while not (is_held := _try_to_take(own)) and time.monotonic() < deadline:
            own.unlink(missing_ok=True)
            time.sleep(_LONGEST_PAUSE * os.urandom(1)[0] / 255)  # At random, or two could clash for ever.
        yield own if is_held else None
    finally:
        with contextlib.suppress(OSError):
            own.unlink()


def _try_to_take(own: Path) -> bool:
    own.write_text(json.dumps(this_process()))
    return all(_remove_if_abandoned(path) for path in own.parent.iterdir() if path != own)


def _remove_if_abandoned(path: Path) -> bool:
    """Returns whether the file is gone."""
    with contextlib.suppress(FileNotFoundError):
        heartbeat = Heartbeat.read(path)
        if heartbeat.is_running() is not False and not heartbeat.is_silent_for(2 * settings.command_timeout):
            return False
        path.unlink()
    return True
