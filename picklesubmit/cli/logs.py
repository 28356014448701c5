"""The command that prints what tasks have printed."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

import picklesubmit as ps

from .._support import printable
from .common import ABOUT_NAME, EXIT_NEGATIVE, folder_option, name_argument, task_named, trust_option

_SECONDS_BETWEEN_LOOKS = 0.5
_COLOUR = re.compile(r"\x1b\[[\d;]*m|\x1b\[[012]?K")
# tqdm draws an inner bar on the next line, and then moves the cursor up again with this.
_CURSOR_UP = "\x1b[A"


@click.command(epilog=f"{ABOUT_NAME} INDEX is one task or role. Without it, each line names its task.")
@name_argument
@click.argument("index", required=False)
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the tasks end.")
@click.option("--grep", metavar="RE", help="Only lines that match.")
@click.option("--stderr", is_flag=True, help="The error stream, not the output.")
@folder_option
@trust_option
def logs(
    name: str,
    index: str | None,
    follow: bool,
    grep: str | None,
    stderr: bool,
    folder: Path | None,
    trust: bool,
) -> None:
    """Print what the tasks have printed."""
    sweep = ps.load(name, folder=folder, trust=trust)
    try:
        pattern = re.compile(grep or "")
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}", param_hint="--grep") from None
    matched, is_terminal = False, sys.stdout.isatty()
    tasks = list(sweep) if index is None else [task_named(sweep, index)]
    unfinished = [_Log(task, stderr, f"[{task.index}] " if index is None else "") for task in tasks]
    with _live_bars() if follow and is_terminal else contextlib.nullcontext() as live:
        while unfinished:
            for log in unfinished:
                for line in filter(pattern.search, log.new_lines(follow)):
                    matched = True
                    if live and not line.endswith(_CURSOR_UP):
                        live.console.out(log.prefix + _for_terminal(line), highlight=False)
                    elif not live:
                        print(log.prefix + (_for_terminal(line) if is_terminal else line), flush=follow)
            unfinished = [log for log in unfinished if not log.is_whole]
            if live:
                bars = (log.prefix + bar for log in unfinished for bar in log.bars() if pattern.search(bar))
                live.update(
                    Group(*(Text(bar, no_wrap=True, overflow="ellipsis") for bar in bars)), refresh=True
                )
            time.sleep(_SECONDS_BETWEEN_LOOKS if unfinished else 0)
    sys.exit(EXIT_NEGATIVE if grep and not matched else 0)


class _Log:
    """One stream of one task, and how much of it has been printed."""

    def __init__(self, task: ps.Task[Any], stderr: bool, prefix: str) -> None:
        self.prefix = prefix
        self.is_whole = False
        self._task, self._stderr = task, stderr
        self._printed = 0
        # What follows the last line break, or None while the task is pending.
        self._open_line: str | None = None

    def new_lines(self, follow: bool) -> list[str]:
        if follow and self._task.state == "pending":
            self._open_line = None
            return []
        self.is_whole = not follow or self._task.done()
        text = (self._task.stderr() if self._stderr else self._task.stdout())[self._printed :]
        end = len(text) if self.is_whole else text.rfind("\n") + 1
        self._printed, self._open_line = self._printed + end, text[end:]
        return text[:end].removesuffix("\n").split("\n") if end else []

    def bars(self) -> Iterator[str]:
        """The lines that are still being redrawn. tqdm writes to the error stream, so that always counts."""
        if self._open_line is not None:
            errors = [] if self._stderr else [self._task.stderr().rpartition("\n")[2]]
            drawings = (_for_terminal(line) for line in (self._open_line, *errors) if "\r" in line)
            yield from filter(str.strip, drawings)


def _live_bars() -> Live:
    """The bars stay below the printed lines, and go once their tasks have ended."""
    return Live(console=Console(), auto_refresh=False, transient=True, redirect_stdout=False)


def _for_terminal(line: str) -> str:
    """Drop colours, keep the last drawing of a progress bar, and spell out other control characters."""
    return printable(_COLOUR.sub("", line).replace(_CURSOR_UP, "\r").rstrip("\r").rpartition("\r")[2])
