"""A sweep's folder is named after the sweep, the time, and a random suffix."""

from __future__ import annotations

import contextlib
import os
import re
import time

_TIME_FORMAT = "%Y%m%d-%H%M%S"


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.")[:60] or "sweep"


def new(name: str) -> str:
    return f"{slug(name)}-{time.strftime(_TIME_FORMAT)}-{os.urandom(3).hex()}"


def parse(folder_name: str) -> tuple[str, float]:
    """The slug, and the end of the second in which the folder was made. It is 0 if it was renamed."""
    with contextlib.suppress(ValueError):
        name, day, second, _ = folder_name.rsplit("-", 3)
        return name, time.mktime(time.strptime(f"{day}-{second}", _TIME_FORMAT)) + 1
    return folder_name, 0.0
