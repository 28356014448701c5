"""Showing the output of a dry run's tasks in the script or notebook that waits for them."""

from __future__ import annotations

import codecs
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ...picklerunner.format.layout import SweepFolder
from ..backends.local.backend import is_own_dry_run
from ..state import Cause
from ..store.attempt_log import latest_of
from ..store.output import Cursor, Stream
from ..text import printable
from .explain import Failure
from .snapshots import SubmissionSnapshot, SweepSnapshot
from .sweep_tracker import SweepTracker

# For each stream of a task. More would slow a notebook down.
MOST_BYTES = 1 << 20

_SECONDS_BETWEEN_LOOKS = 0.1
# A line without an end, such as a progress bar, is shown after so long.
_SECONDS_FOR_A_LINE = 1.0
_COLOUR_OR_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
# A submission that is older than this was made by another process, which has shown its output.
_IMPORTED_AT = time.time()

# By sweep, so that a second wait or a second handle repeats nothing.
_echoes: dict[Path, Echo] = {}


def show_news(tracker: SweepTracker, *, has_news: bool) -> None:
    """For a dry run of this process, and the earlier stages that it waits for.

    ``has_news`` says that a task has ended, whose output must come before its result.
    """
    if is_own_dry_run(tracker.folder):
        _echoes.setdefault(tracker.folder.path, Echo()).show_news(tracker, has_news=has_news)


class Echo:
    def __init__(self) -> None:
        # By submission and task, for the tasks that have not ended.
        self._logs: dict[tuple[int, int], list[_Log]] = {}
        # The submission and the task of each whose output is all shown.
        self._ended: set[tuple[int, int]] = set()
        self._seen: dict[int, SubmissionSnapshot] = {}
        self._stages: dict[Path, SweepTracker] = {}
        self._next_look = 0.0
        self._lock = threading.Lock()

    def show_news(self, tracker: SweepTracker, *, has_news: bool) -> None:
        if not has_news and time.monotonic() < self._next_look:
            return
        sweep = tracker.snapshot
        for stage in self._earlier_stages(sweep):
            stage.refresh(0.0, may_skip=True)
            show_news(stage, has_news=has_news)
        with self._lock:
            for owner in sweep.submissions.values():
                if owner.submission.created >= _IMPORTED_AT:
                    ended = owner.ended_since(self._seen.get(owner.submission.number))
                    for task in dict.fromkeys([*ended, *_running(owner)]):
                        self._show(tracker, sweep, owner, task)
                    self._seen[owner.submission.number] = owner  # Only now, so an error loses nothing.
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def _earlier_stages(self, sweep: SweepSnapshot) -> list[SweepTracker]:
        """Only older sweeps count, so two sweeps that follow each other's tasks make no loop."""
        for owner in sweep.submissions.values():
            for folder in (SweepFolder(Path(earlier.paths[0])) for earlier in owner.submission.upstream):
                if folder.path not in self._stages and is_own_dry_run(folder) and folder.manifest.exists():
                    self._stages[folder.path] = SweepTracker(folder, trusted=False)
        stages = list(self._stages.values())
        return [
            s for s in stages if s.manifest.created < sweep.manifest.created and s.folder.manifest.exists()
        ]

    def _show(
        self, tracker: SweepTracker, sweep: SweepSnapshot, owner: SubmissionSnapshot, task: int
    ) -> None:
        number, verdict = owner.submission.number, owner.tasks.verdict(task)
        if sweep.owners[task] != number or (number, task) in self._ended or not owner.attempts(task):
            return
        is_in_place = sweep.rows[task : task + 1] == [task]  # That usually spares a search of the rows.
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
            _write("stderr", Failure(sweep, task, index).how_to_debug())


class _Log:
    """One stream of one rank."""

    def __init__(self, prefix: str, stream: Stream, rank: int) -> None:
        self._prefix, self._stream, self._rank = prefix, stream, rank
        self._cursor, self._room = Cursor(), MOST_BYTES
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # What follows the last end of a line, and when that began.
        self._rest, self._rest_since = "", 0.0

    def show_new(self, tracker: SweepTracker, task: int, *, is_last: bool) -> None:
        if self._room < 0:
            return
        for block in self._cursor.new_blocks(tracker.output(task, self._stream, self._rank)):
            *lines, rest = (self._rest + self._decoder.decode(block)).split("\n")
            if lines or not self._rest:
                self._rest_since = time.monotonic()
            self._rest = rest
            self._print(lines)
            if self._room < 0:
                return
        if self._rest and (is_last or time.monotonic() > self._rest_since + _SECONDS_FOR_A_LINE):
            self._print([self._rest])
            self._rest = ""

    def _print(self, lines: list[str]) -> None:
        if not lines:
            return
        # A progress bar draws itself again after each carriage return. Only its last drawing is shown.
        text = "\n".join(_COLOUR_OR_CURSOR.sub("", line).rstrip("\r").rpartition("\r")[2] for line in lines)
        shown, self._room = text[: self._room].split("\n"), self._room - len(text)
        if self._room < 0:
            shown.append(f"picklesubmit: the rest is in task.{self._stream}()")
        _write(self._stream, "\n".join(printable(f"{self._prefix} {line}") for line in shown))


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
