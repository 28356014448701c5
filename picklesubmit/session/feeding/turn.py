"""One feeder at a time. Should two ever overlap, launch.sh still lets only one job run each element."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ...picklerunner.layout import SweepFolder
from ..settings import settings
from ..store.heartbeats import Heartbeat, this_process

_PAUSE_SECONDS = 0.2


@contextlib.contextmanager
def taking_turn(sweep: SweepFolder, patience: float) -> Iterator[Path | None]:
    """Gives a file to touch while the work goes on, or None if another feeder has the turn all that time.

    A folder with that file is renamed into place, which fails as long as another's file is there.
    """
    token, deadline = os.urandom(8).hex(), time.monotonic() + patience
    draft, own = sweep.feeding.with_name(f".{token}"), sweep.feeding / token
    try:
        draft.mkdir()
        (draft / token).write_text(json.dumps(this_process()))
        while not (has_turn := _move_in(draft, own)) and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            os.utime(draft / token)
        yield own if has_turn else None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            own.unlink()


def _move_in(draft: Path, own: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        for path in own.parent.iterdir():
            heartbeat = Heartbeat.read(path)
            if heartbeat.is_running() is False or heartbeat.is_silent_for(2 * settings.command_timeout):
                path.unlink()
    with contextlib.suppress(OSError):
        draft.rename(own.parent)
    return own.name in os.listdir(own.parent)  # NFS can report a failure for a rename that has worked.
