"""Showing the output of a dry run's tasks in the script or notebook that waits for them."""

from __future__ import annotations

import codecs
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..state import Cause
from ..store.attempt_log import latest_of
from ..store.output import Cursor, Stream
from ..text import printable
from .explain import how_to_debug
from .snapshots import SubmissionSnapshot, SweepSnapshot
from .sweep_tracker import SweepTracker

# A notebook cannot bear much more.
MOST_BYTES = 1 << 20

_SECONDS_BETWEEN_LOOKS = 0.1
# A line without an end, such as a progress bar, is shown after so long.
_SECONDS_FOR_A_LINE = 1.0
_COLOUR_OR_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
# What was submitted before this, by another process, has been shown there.
_IMPORTED_AT = time.time()

# By sweep, so that a second wait or a second handle repeats nothing.
_echoes: dict[Path, Echo] = {}


def of(tracker: SweepTracker) -> Echo:
    return _echoes.setdefault(tracker.folder.path, Echo())


class Echo:
    def __init__(self) -> None:
        # Both are by submission and task: the logs of those that run, and those that are all shown.
        self._logs: dict[tuple[int, int], list[_Log]] = {}
        self._ended: set[tuple[int, int]] = set()
        self._seen: dict[int, SubmissionSnapshot] = {}
        self._next_look = 0.0
        self._lock = threading.Lock()

    def show_news(self, tracker: SweepTracker, sweep: SweepSnapshot, *, has_news: bool) -> None:
        """``has_news`` says that a task has ended, whose output must come before its result."""
        if not has_news and time.monotonic() < self._next_look:
            return
        with self._lock:
            for owner in sweep.submissions.values():
                if owner.submission.created >= _IMPORTED_AT:
                    ended = owner.ended_since(self._seen.get(owner.submission.number))
                    self._seen[owner.submission.number] = owner
                    for task in dict.fromkeys([*ended, *_running(owner)]):
                        self._show(tracker, sweep, owner, task)
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def _show(
        self, tracker: SweepTracker, sweep: SweepSnapshot, owner: SubmissionSnapshot, task: int
    ) -> None:
        number, verdict = owner.submission.number, owner.tasks.verdict(task)
        is_in_place = sweep.rows[task : task + 1] == [task]
        if sweep.owners[task] != number or (number, task) in self._ended:
            return
        if not (is_in_place or task in sweep.rows):
            return
        index = task if is_in_place else sweep.rows.index(task)
        if (number, task) not in self._logs:
            name, ranks = sweep.roles[task] if sweep.roles else f"task {index}", owner.submission.ranks
            self._logs[number, task] = [
                _Log(f"[{name}, rank {rank}]" if ranks > 1 else f"[{name}]", stream, rank)
                for rank in range(ranks)
                for stream in _STREAMS
            ]
        for log in self._logs[number, task]:
            log.show_new(tracker, task, is_last=verdict.final)
        if verdict.final:
            del self._logs[number, task]
            self._ended.add((number, task))
        if verdict.cause is Cause.OWN:
            _write("stderr", how_to_debug(sweep, index))


class _Log:
    """One stream of one rank."""

    def __init__(self, prefix: str, stream: Stream, rank: int) -> None:
        self._prefix, self._stream, self._rank = prefix, stream, rank
        self._cursor, self._size = Cursor(), 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # What follows the last end of a line, and when that began.
        self._rest, self._rest_since = "", 0.0

    def show_new(self, tracker: SweepTracker, task: int, *, is_last: bool) -> None:
        if self._size > MOST_BYTES:
            return
        for block in self._cursor.new_blocks(tracker.output(task, self._stream, self._rank)):
            room, self._size = MOST_BYTES - self._size, self._size + len(block)
            *lines, rest = (self._rest + self._decoder.decode(block[:room])).split("\n")
            if lines or not self._rest:
                self._rest_since = time.monotonic()
            self._rest = rest
            if self._size > MOST_BYTES:
                self._print([*lines, rest, f"picklesubmit: the rest is in task.{self._stream}()"])
                return
            self._print(lines)
        if self._rest and (is_last or time.monotonic() > self._rest_since + _SECONDS_FOR_A_LINE):
            self._print([self._rest])
            self._rest = ""

    def _print(self, lines: list[str]) -> None:
        # A progress bar draws itself again after each carriage return. Only its last drawing is shown.
        texts = (_COLOUR_OR_CURSOR.sub("", line).rstrip("\r").rpartition("\r")[2] for line in lines)
        if lines:
            _write(self._stream, "\n".join(printable(f"{self._prefix} {text}") for text in texts))


def _running(owner: SubmissionSnapshot) -> Iterator[int]:
    for number, element in owner.elements.items():
        if (attempt := latest_of(element.attempts)) and attempt.marker and not attempt.marker.ending:
            yield from (
                attempt.running if owner.submission.packed else owner.submission.tasks_by_element[number]
            )


def _write(stream: Stream, text: str) -> None:
    if file := getattr(sys, stream):
        encoding = getattr(file, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), file=file, flush=True)
