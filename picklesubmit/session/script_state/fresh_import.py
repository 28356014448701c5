"""Importing the user's modules afresh in a child process, to learn what the node's own import will give."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from ...errors import SubmitError, warn
from ...picklerunner.system.user_modules import user_modules
from ..usercode import pinning
from . import fresh_child
from .fresh_child import Fresh, Request

SECONDS_TO_IMPORT = 60
_CHILD_VARIABLE = "PICKLESUBMIT_FRESH_IMPORT"
_MOST_KEPT = 16
# Each import gets a clock that is off by one of these, so that a name made from the time is seen to vary.
_CLOCK_SHIFTS = ("23:37:11", "-23:41:29")
_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "../../../.."))


_kept: dict[Request, tuple[Fresh, list[object]]] = {}


def of(modules: Sequence[str], packages: Sequence[str], argv: Sequence[str], *, again: bool = False) -> Fresh:
    """Import the modules in a child, or reuse the last result if nothing that the import reads has changed.

    ``again`` asks for a second, separate import, which shows the values that differ every time.
    """
    sources = []
    for name in modules:
        with contextlib.suppress(OSError):
            sources.append((name, file := user_modules()[name], pinning.read(file).content))
    if not sources:
        return Fresh()
    request = Request(tuple(sources), tuple(packages), tuple(argv), os.getcwd(), _CLOCK_SHIFTS[again])
    fresh, inputs = _kept.pop(request, (None, []))
    if fresh is None or fresh.inputs() != inputs:
        fresh = _run_child(request)
        if fresh.has_timed_out and not again:
            slow = next(name for name, _, _ in sources if name not in fresh.modules)
            warn(
                f"Importing {slow} takes more than {SECONDS_TO_IMPORT} s, so all its values travel to the "
                "tasks as they are here, even a device. Move the slow work into a function."
            )
    _kept[request] = fresh, fresh.inputs()
    for old in list(_kept)[:-_MOST_KEPT]:
        _kept.pop(old, None)
    return fresh


def refuse_in_child() -> None:
    """A module may submit on import. The child's import of it must not submit a second time."""
    if os.environ.get(_CHILD_VARIABLE):
        raise SubmitError("This process only imports modules for comparison, and must not submit.")


def _run_child(request: Request) -> Fresh:
    """The child answers through a file, since a process that an import leaves behind would hold a pipe."""
    program = f"import sys; sys.path[:] = sys.argv[2:]; import {fresh_child.__name__} as child"
    program += "; child.serve(int(sys.argv[1]))"
    path = [entry for entry in sys.path if isinstance(entry, str)]
    with tempfile.TemporaryFile() as file, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        pickle.dump((request, SECONDS_TO_IMPORT, scratch), file)
        file.flush()
        flags = ["-B", f"-Xutf8={sys.flags.utf8_mode}", *["-O"] * sys.flags.optimize]
        child = subprocess.Popen(
            [sys.executable, *flags, "-c", program, str(file.fileno()), *path, _PACKAGE_PARENT],
            env=os.environ | {_CHILD_VARIABLE: "1", "TZ": f"XXX{request.clock_shift}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[file.fileno()],
            start_new_session=True,
        )
        try:
            child.wait(2 * SECONDS_TO_IMPORT)
        except subprocess.TimeoutExpired:
            return Fresh(has_timed_out=True)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        file.seek(0)
        pickle.load(file)
        try:
            fresh: Fresh = pickle.load(file)
        except (EOFError, pickle.UnpicklingError):  # An import has ended the process.
            return Fresh()
        return fresh
