"""The command that prints what tasks have printed."""

from __future__ import annotations

import codecs
import collections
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

from .._support import output_reader, printable
from .common import ABOUT_NAME, EXIT_NEGATIVE, folder_option, name_argument, task_named, trust_option

_SECONDS_BETWEEN_LOOKS = 0.5
# A longer line is handled in pieces, so that memory stays small.
_LONGEST_LINE = 4_000_000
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
    # Pieces of a long line are put together again, unless each is searched or drawn by itself.
    writer = _LineWriter(joins_pieces=not (grep or is_terminal))
    with _live_bars() if follow and is_terminal else contextlib.nullcontext() as live:
        while unfinished:
            for log in unfinished:
                for line, is_ended in log.new_lines(follow):
                    if not pattern.search(line):
                        continue
                    matched = True
                    if not live:
                        writer.write(log.prefix, _for_terminal(line) if is_terminal else line, is_ended)
                    elif not line.endswith(_CURSOR_UP):
                        live.console.out(log.prefix + _for_terminal(line), highlight=False)
                if follow:
                    sys.stdout.flush()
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
        self._task = task
        self._new_blocks = output_reader(task, "stderr" if stderr else "stdout")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_pending = False
        # What follows the last line break.
        self._open_line = ""
        self._errors = None if stderr else _Log(task, True, prefix)

    def new_lines(self, follow: bool) -> Iterator[tuple[str, bool]]:
        """Each comes with ``True``, or with ``False`` if it is a piece of a long line that goes on."""
        self._is_pending = follow and self._task.state == "pending"
        if self._is_pending:
            return
        self.is_whole = not follow or self._task.done()
        for block in self._new_blocks():
            *lines, self._open_line = (self._open_line + self._decoder.decode(block)).split("\n")
            yield from ((line, True) for line in lines)
            while len(self._open_line) > _LONGEST_LINE:
                piece, self._open_line = self._open_line[:_LONGEST_LINE], self._open_line[_LONGEST_LINE:]
                yield piece, False
        if self.is_whole and (rest := self._open_line + self._decoder.decode(b"", final=True)):
            self._open_line = ""
            yield rest, True

    def bars(self) -> Iterator[str]:
        """The lines that are still being redrawn. tqdm writes to the error stream, so that always counts."""
        if self._is_pending:
            return
        if "\r" in self._open_line and (drawing := _for_terminal(self._open_line)).strip():
            yield drawing
        if self._errors:
            collections.deque(self._errors.new_lines(follow=True), maxlen=0)
            yield from self._errors.bars()


class _LineWriter:
    def __init__(self, *, joins_pieces: bool) -> None:
        self._joins_pieces = joins_pieces
        # The prefix of the line that has been begun and not ended.
        self._begun: str | None = None

    def write(self, prefix: str, text: str, is_ended: bool) -> None:
        is_ended = is_ended or not self._joins_pieces
        start = prefix if self._begun is None else "" if self._begun == prefix else f"\n{prefix}"
        sys.stdout.write(f"{start}{text}\n" if is_ended else start + text)
        self._begun = None if is_ended else prefix


def _live_bars() -> Live:
    """The bars stay below the printed lines, and go once their tasks have ended."""
    return Live(console=Console(), auto_refresh=False, transient=True, redirect_stdout=False)


def _for_terminal(line: str) -> str:
    """Drop colours, keep the last drawing of a progress bar, and spell out other control characters."""
    return printable(_COLOUR.sub("", line).replace(_CURSOR_UP, "\r").rstrip("\r").rpartition("\r")[2])
