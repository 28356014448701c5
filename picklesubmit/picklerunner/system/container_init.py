"""The first process inside a container. It passes signals to the task, which no runtime does reliably.

    helper.sh --(a pipe as stdin)--> runtime --> this process --(signals)--> the task

A line on the pipe is the warning: the runtimes are written in Go, which keeps SIGURG for itself. The pipe's
end means that the helper was killed, which a podman container would otherwise outlive. Forking also spares
the task from being process 1, for which SIGTERM does nothing.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from pathlib import Path
from typing import NoReturn

from . import processes


def write_directly_to(logs: list[Path]) -> None:
    """Replaces podman's pipes with the log files, since a packed task's output is found by its offset."""
    for descriptor, path in enumerate(logs, start=1):
        with contextlib.suppress(OSError):
            os.dup2(opened := os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
            os.close(opened)


def fork_task(warning_signal: str | None) -> None:
    """Returns in the child. The parent exits as the child does."""
    if task := os.fork():
        _forward_signals(task, signal.Signals[f"SIG{warning_signal}"] if warning_signal else 0)
    processes.die_with_parent()
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)


def _forward_signals(task: int, warning: int) -> NoReturn:
    watched = [processes.wake_on_signals(), 0]
    forwarded = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, warning}
    for number in forwarded - {0}:
        signal.signal(number, lambda number, _: os.kill(task, number))
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == task:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)
        for descriptor in select.select(watched, [], [], 0 if ended else None)[0]:
            received = os.read(descriptor, 4096)
            if descriptor == 0:
                os.kill(task, warning if received else signal.SIGKILL)
            if not received:
                watched.remove(descriptor)
