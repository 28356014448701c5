"""Detecting a bad node, so that a packed element does not fail task after task there.

    two tasks fail in a row -> the third comes from another input file -> it fails too: the location pauses
    other locations try its next tasks -> three succeed: it is faulty    one fails in the same way: it goes on

The elements tell one another through the names of empty files in ``nodes/``.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from ..assignment import Assignment
from ..format import protocol, records
from ..format.layout import parse_attempt_file
from ..format.protocol import FAILURES_OF_A_BAD_NODE, Marker
from ..system.shared_disk import log

# Elements that Slurm starts together may begin this far apart.
_SECONDS_FOR_OTHERS_TO_START = 10.0
_SECONDS_BETWEEN_LISTINGS, _SECONDS_BETWEEN_QUERIES = 4.0, 60.0
# The first word of a mark's name, which says something about a location. These words are stored.
_HOSTS = "hosts"  # An attempt of an element runs there.
_OK = "ok"  # A task has succeeded there.
_HARMLESS = "harmless"  # It has shown that a kind of failure can come from the tasks.
_FAILED = "failed"  # A task has failed there since its last success.
_PASSED = "passed"  # It is paused, and another location has succeeded with one of its next tasks.
_BLAMED = "blamed"  # It has only failed, others have succeeded, and no task is left to try.


class Status(Enum):
    WORKS = auto()
    PAUSED = auto()
    FAULTY = auto()


class Location(NamedTuple):
    """What may be faulty: a node, or one element's GPUs on it. For a whole node, ``element`` is -1."""

    node: str
    element: int


class _Mark(NamedTuple):
    """An empty file in ``nodes/``. Its name holds these fields."""

    word: str
    location: Location
    # A number for an error's type and place. In a "hosts" mark it is the attempt.
    kind: int = 0
    task: int = 0
    # Where the element's next tasks are. In a "hosts" mark it is the element.
    input_file: int = 0

    @property
    def name(self) -> str:
        return ",".join(map(str, (self.word, *self.location, self.kind, self.task, self.input_file)))

    @classmethod
    def named(cls, name: str) -> _Mark | None:
        with contextlib.suppress(ValueError):
            word, node, element, kind, task, input_file = name.split(",")
            return cls(word, Location(node, int(element)), int(kind), int(task), int(input_file))
        return None


class NodeWatch:
    """It ignores errors of the file system, after which the element keeps its status."""

    def __init__(self, assignment: Assignment) -> None:
        self._folder, self._element_count = assignment.folder, assignment.settings.hand_count
        self._element, has_gpus = assignment.element, bool(assignment.rank_info.gpus)
        self._me = Location(protocol.node_name(), self._element if has_gpus else -1)
        self._presence = _Mark(_HOSTS, self._me, assignment.attempt, input_file=self._element)
        self._is_on_slurm = protocol.NODE_VARIABLE in os.environ
        has_others = self._element < self._element_count > 1 and not assignment.by_hand
        self._is_on = has_others and (self._is_on_slurm or has_gpus)
        self._began = self._asked_slurm_at = time.monotonic()
        self._changed_at, self._listed_at = 0, -math.inf
        self._ended_attempts: set[tuple[int, int]] = set()
        self._own_kinds: set[int] = set()
        # Failures at other locations that this one has repeated. That excuses them once it has a success.
        self._repeated: set[_Mark] = set()
        self._learn(set())
        self.status = Status.WORKS
        self.look(is_drained=False)
        # Whether a requeue has put the element back on the node where it was found faulty.
        self.has_come_back = self.status is Status.FAULTY

    @property
    def is_in_doubt(self) -> bool:
        """Whether the last task here has failed, but too few have to judge the location."""
        return self._me in self._failing and self._me not in self._suspects

    def note_success(self, tried_for: Location | None = None, task: int = 0) -> None:
        """``tried_for`` is the location that ``input_files_to_try`` gave for this ``task``."""
        is_news = self._me not in self._succeeded or self._me in self._accused or self._own_kinds
        if not self._is_on or not (is_news or tried_for):
            return
        with contextlib.suppress(OSError):
            self._add(_Mark(_OK, self._me))
            while self._own_kinds:
                self._declare_harmless(self._own_kinds.pop())
            self._clear(self._me)
            self._excuse_others()
            if tried_for and tried_for in self._suspects:
                self._add(_Mark(_PASSED, tried_for, task=task))
        self.look(is_drained=False)

    def note_failure(self, task: int, input_file: int, kind: int, tried_for: Location | None) -> bool:
        """Returns whether the node has already cost as many tasks as a bad one may."""
        if not self._is_on:
            return False
        # Once task after task fails here too, any failure of the same kind counts as repeated.
        peers = self._suspects - self._faulty if self._me in self._suspects else {tried_for}
        alike = (mark for mark in self._failures if mark.kind == kind and mark.location != self._me)
        self._repeated.update(mark for mark in alike if mark.task == task or mark.location in peers)
        with contextlib.suppress(OSError):
            if self._me in self._succeeded and self._me not in self._suspects:
                self._excuse_others()
            if self._is_excused(self._me, kind):
                return False
            self._own_kinds.add(kind)
            if self._failing[self._me] <= FAILURES_OF_A_BAD_NODE:
                self._add(_Mark(_FAILED, self._me, kind, task, self._element if tried_for else input_file))
                self._list()
                self.look(is_drained=False)
        return self.status is not Status.WORKS and self._streaks[self._me.node] > FAILURES_OF_A_BAD_NODE

    def is_routine(self, kind: int) -> bool:
        """Whether more failures of that kind would tell nothing new."""
        is_past_pausing = self._me in self._suspects and self.status is Status.WORKS
        return not self._is_on or self._is_excused(self._me, kind) or is_past_pausing

    def input_files_to_try(self) -> dict[int, Location]:
        """The input files whose next task would tell most, best first, each with the location it tests."""
        if self.is_in_doubt and self._streaks[self._me.node] == FAILURES_OF_A_BAD_NODE - 1:
            # Bad arguments often share an input file, so the last chance is a task from another.
            failing = {mark.input_file for mark in self._failures}
            own = {mark.input_file for mark in self._failures if mark.location == self._me}
            others = (number for number in range(self._element_count) if number not in own)
            return dict.fromkeys(sorted(others, key=failing.__contains__), self._me)
        paused = () if self._me in self._suspects else self._suspects - self._faulty
        return {mark.input_file: mark.location for mark in self._failures if mark.location in paused}

    def look(self, *, is_drained: bool) -> None:
        """Brings ``status`` up to date. ``is_drained`` says that no task is left for others to try."""
        if not self._is_on:
            return
        with contextlib.suppress(OSError):
            is_stale = time.monotonic() > self._listed_at + _SECONDS_BETWEEN_LISTINGS
            if is_stale or self._folder.nodes.stat().st_mtime_ns != self._changed_at:
                self._list()
            if self._failures:  # A sweep without failures is spared this file.
                self._add(self._presence)
            if is_drained and self._me in self._suspects - self._succeeded and self._healthy_nodes():
                self._add(_Mark(_BLAMED, self._me))
            if self._me in self._faulty:
                self.status = Status.FAULTY
            else:
                must_wait = self._me in self._suspects and self._may_others_do_better()
                self.status = Status.PAUSED if must_wait else Status.WORKS

    def leave(self) -> None:
        """Call this once a faulty element is idle, since until then a success may still clear it."""
        node, healthy = self._me.node, self._healthy_nodes()
        log(f"picklesubmit: this element leaves {node}, where tasks fail in a row while others succeed.")
        # If another element does well on the node, one GPU may be at fault. A healthy node must also be
        # left, or the elements would be pending for ever.
        with contextlib.suppress(OSError):
            if self._is_on_slurm and node not in healthy and healthy.difference(self._folder.bad_nodes()):
                records.publish(self._folder.bad_node(node), [protocol.BAD_NODE])

    def _may_others_do_better(self) -> bool:
        """An element waits only for one at a strictly better location, so no two wait for each other."""

        def badness(location: Location | None) -> int:
            return (
                3
                if location in self._faulty
                else (location in self._suspects) * (2 - (location in self._succeeded))
            )

        locations = {
            (mark.input_file, mark.kind): mark.location for mark in self._marks if mark.word == _HOSTS
        }
        parsed = filter(None, map(parse_attempt_file, os.listdir(self._folder.attempts)))
        latest = dict(sorted(name[:2] for name in parsed if name[0] < self._element_count))
        better = (run for run in latest.items() if badness(locations.get(run)) < badness(self._me))
        if any(element != self._element and self._is_running(element, number) for element, number in better):
            return True
        is_early = time.monotonic() < self._began + _SECONDS_FOR_OTHERS_TO_START
        return is_early and self._is_on_slurm and len(latest) < self._element_count

    def _is_running(self, element: int, attempt: int) -> bool:
        if (element, attempt) in self._ended_attempts:
            return False
        marker = Marker.read(self._folder.marker(element, attempt))
        is_over = bool(marker and marker.ending)
        # A node that has died leaves its markers without an end.
        if not is_over and time.monotonic() > self._asked_slurm_at + _SECONDS_BETWEEN_QUERIES:
            from ..system import job_state

            is_over = marker is None or job_state.has_stopped(marker.job)
            self._asked_slurm_at = time.monotonic()
        if is_over:
            self._ended_attempts.add((element, attempt))
        return not is_over

    def _healthy_nodes(self) -> set[str]:
        return {location.node for location in self._succeeded - self._suspects - self._faulty}

    def _is_excused(self, location: Location, kind: int) -> bool:
        """A bad node may raise the same error as a bad argument, so only a success there excuses it."""
        return kind in self._harmless and location in self._succeeded

    def _declare_harmless(self, kind: int) -> None:
        if kind not in self._harmless:
            self._add(_Mark(_HARMLESS, self._me, kind))

    def _excuse_others(self) -> None:
        repeated, self._repeated = self._repeated, set()
        for mark in repeated:
            self._remove({mark})
            self._declare_harmless(mark.kind)
        for location in {mark.location for mark in repeated} - self._failing.keys():
            self._clear(location)

    def _clear(self, location: Location) -> None:
        if location in self._faulty:
            self._folder.bad_node(location.node).unlink(missing_ok=True)
        self._remove({mark for mark in self._charges if mark.location == location})

    def _add(self, mark: _Mark) -> None:
        if mark not in self._marks:
            (self._folder.nodes / mark.name).touch()
            self._learn(self._marks | {mark})

    def _remove(self, marks: set[_Mark]) -> None:
        for mark in marks:
            (self._folder.nodes / mark.name).unlink(missing_ok=True)
        self._learn(self._marks - marks)

    def _list(self) -> None:
        changed_at = self._folder.nodes.stat().st_mtime_ns
        self._learn(set(filter(None, map(_Mark.named, os.listdir(self._folder.nodes)))))
        self._changed_at, self._listed_at = changed_at, time.monotonic()

    def _learn(self, marks: set[_Mark]) -> None:
        self._marks = marks
        self._succeeded = {mark.location for mark in marks if mark.word == _OK}
        self._harmless = {mark.kind for mark in marks if mark.word == _HARMLESS}
        self._charges = [mark for mark in marks if mark.word in (_FAILED, _PASSED, _BLAMED)]
        self._accused = {mark.location for mark in self._charges}
        self._failures = [
            mark for mark in marks if mark.word == _FAILED and not self._is_excused(mark.location, mark.kind)
        ]
        self._failing = Counter(
            location for location, _ in {(mark.location, mark.task) for mark in self._failures}
        )
        # Counted by node, or each of its GPUs would cost three tasks.
        self._streaks = Counter(location.node for location in self._failing.elements())
        self._suspects = {
            location for location in self._failing if self._streaks[location.node] >= FAILURES_OF_A_BAD_NODE
        }
        passes = Counter(mark.location for mark in marks if mark.word == _PASSED)
        self._faulty = {location for location, count in passes.items() if count >= FAILURES_OF_A_BAD_NODE}
        self._faulty.update(mark.location for mark in marks if mark.word == _BLAMED)
