"""The ``picklesubmit`` command: a thin adapter over the library."""

from __future__ import annotations

import os
import sys
import warnings

import picklesubmit as ps

from . import (  # noqa: F401
    cluster,
    doctor,
    sweeps,
)
from .common import EXIT_ERROR, app


def main() -> None:
    warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.path.append(os.getcwd())  # Results may be of classes from the modules here.
    try:
        app()
    except (ps.PickleSubmitError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_ERROR)
