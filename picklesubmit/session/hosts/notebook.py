"""The variables that a Jupyter kernel sets for itself, which are no part of the user's environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

# The launcher ties a kernel to its server with these. A kernel that a task starts would watch that process.
_TIES = ("JPY_PARENT_PID", "JPY_SESSION_NAME", "JPY_INTERRUPT_EVENT", "IPY_INTERRUPT_EVENT")
# matplotlib cannot even be imported with one of these, unless the notebook's packages are installed.
_INLINE_BACKENDS = ("module://matplotlib_inline.backend_inline", "module://ipykernel.pylab.backend_inline")
# A kernel and its debugger write these over whatever the user had. They would fill a log with colour codes.
_OVERWRITTEN = {
    "TERM": "xterm-color",
    "CLICOLOR": "1",
    "CLICOLOR_FORCE": "1",
    "FORCE_COLOR": "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "PYDEVD_USE_FRAME_EVAL": "NO",
}


def without_kernel(environment: Mapping[str, str]) -> dict[str, str]:
    """Also serves a script that a cell has started, which inherits the kernel's variables."""
    kept = {name: value for name, value in environment.items() if name not in _TIES}
    is_kernel = "ipykernel.zmqshell" in sys.modules
    is_inline = kept.get("MPLBACKEND") in _INLINE_BACKENDS
    if is_inline:
        del kept["MPLBACKEND"]
    if is_kernel or is_inline or "JPY_PARENT_PID" in environment:
        original = at_start() if is_kernel else {}
        for name in [name for name, value in _OVERWRITTEN.items() if kept.get(name) == value]:
            del kept[name]
            if name in original:
                kept[name] = original[name]
    return kept


def at_start() -> dict[str, str]:
    """The environment with which this process began, where the system keeps it."""
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)
