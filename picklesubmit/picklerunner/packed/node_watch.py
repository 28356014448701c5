"""Detecting a bad node, so that a packed element does not fail task after task there.

    three tasks fail in a row -> it pauses -> other elements try the tasks that would have been its next
        three succeed: the element is faulty, and stops     one fails in the same way: it goes on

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

# Elements that Slurm starts together may begin this far apart.
_SECONDS_FOR_OTHERS_TO_START = 10.0
_SECONDS_BETWEEN_LISTINGS, _SECONDS_BETWEEN_QUERIES = 4.0, 60.0
# The first word of a mark's name, which says something about an element. These words are stored.
_OK = "ok"  # A task has succeeded in it.
_FAILED = "failed"  # A task has failed in it since its last success.
_PASSED = "passed"  # It is paused, and another element has succeeded with one of its next tasks.
_FAULTY = "blamed"  # Its failures come from where it runs, so it must start no more tasks there.
_HARMLESS = "harmless"  # It has shown that a kind of failure comes from the tasks, and not from a node.


class Status(Enum):
    WORKS = auto()
    PAUSED = auto()
    FAULTY = auto()


class ElementOnNode(NamedTuple):
    """An element and its node. After a requeue the element may be on another node."""

    node: str
    element: int


class _Mark(NamedTuple):
    """An empty file in ``nodes/``. Its name holds these fields."""

    word: str
    where: ElementOnNode
    # For a failure: a number for the error's type and place, the task, and that task's input file.
    kind: int = 0
    task: int = 0
    input_file: int = 0

    @property
    def name(self) -> str:
        return ",".join(map(str, (self.word, *self.where, self.kind, self.task, self.input_file)))

    @classmethod
    def named(cls, name: str) -> _Mark | None:
        with contextlib.suppress(ValueError):
            word, node, element, kind, task, input_file = name.split(",")
            return cls(word, ElementOnNode(node, int(element)), int(kind), int(task), int(input_file))
        return None


class NodeWatch:
    """It ignores errors of the file system, after which the element keeps its status."""

    def __init__(self, assignment: Assignment) -> None:
        self._folder, self._element_count = assignment.folder, assignment.settings.hand_count
        self._me = ElementOnNode(protocol.node_name(), assignment.element)
        self._is_on = assignment.element < self._element_count > 1 and not assignment.by_hand
        self._is_on_slurm = protocol.NODE_VARIABLE in os.environ
        self._began = self._asked_slurm_at = time.monotonic()
        self._changed_at, self._listed_at = 0, -math.inf
        self._ended_attempts: set[tuple[int, int]] = set()
        self._marks: set[_Mark] = set()
        self._harmless: set[int] = set()
        # The failures that may come from a node, and the elements whose nodes have too many of them.
        self._failures: list[_Mark] = []
        self._suspects: set[ElementOnNode] = set()
        self._is_marked_ok = False
        self.status = Status.WORKS
        self.look(is_drained=False)
        # Whether a requeue has put the element back on the node where it was found faulty.
        self.has_come_back = self.status is Status.FAULTY

    def note_success(self, tried_for: ElementOnNode | None = None, task: int = 0) -> None:
        """``tried_for`` is the paused element whose next ``task`` this was."""
        if not self._is_on or (self._is_marked_ok and not tried_for):
            return
        with contextlib.suppress(OSError):
            self._add(_Mark(_OK, self._me))
            for mark in [mark for mark in self._marks if mark[:2] == (_FAILED, self._me)]:
                self._declare_harmless(mark.kind)
                (self._folder.nodes / mark.name).unlink(missing_ok=True)
            self._list()
            if tried_for and tried_for in self._suspects:
                self._add(_Mark(_PASSED, tried_for, task=task))
                self._list()
                if sum(mark[:2] == (_PASSED, tried_for) for mark in self._marks) >= FAILURES_OF_A_BAD_NODE:
                    self._declare_faulty(tried_for)
            self._is_marked_ok = True
        self.look(is_drained=False)

    def note_failure(self, task: int, input_file: int, kind: int, tried_for: ElementOnNode | None) -> bool:
        """Returns whether the node has already cost as many tasks as a bad one may."""
        if not self._is_on or kind in self._harmless:
            return False
        self._is_marked_ok = False
        if sum(mark.where == self._me for mark in self._failures) <= FAILURES_OF_A_BAD_NODE:
            with contextlib.suppress(OSError):
                if tried_for and kind in self._kinds_of(tried_for) and self._has_succeeded(self._me):
                    self._declare_harmless(kind)
                self._add(_Mark(_FAILED, self._me, kind, task, input_file))
                self._list()
            self.look(is_drained=False)
        count = len({mark.task for mark in self._failures if mark.where.node == self._me.node})
        return self.status is not Status.WORKS and count > FAILURES_OF_A_BAD_NODE

    def is_routine(self, kind: int) -> bool:
        """Whether more failures of that kind would tell nothing new."""
        is_past_pausing = self._me in self._suspects and self.status is Status.WORKS
        return not self._is_on or kind in self._harmless or is_past_pausing

    def input_files_to_try(self) -> dict[int, ElementOnNode]:
        """The input files that hold the next tasks of paused elements, each with its element."""
        if self._me in self._suspects:
            return {}
        others = {where for where in self._suspects if _Mark(_FAULTY, where) not in self._marks}
        return {mark.input_file: mark.where for mark in self._failures if mark.where in others}

    def look(self, *, is_drained: bool) -> None:
        """Brings ``status`` up to date. ``is_drained`` says that no task is left for others to try."""
        if not self._is_on or self.status is Status.FAULTY:
            return
        with contextlib.suppress(OSError):
            is_stale = time.monotonic() > self._listed_at + _SECONDS_BETWEEN_LISTINGS
            if is_stale or self._folder.nodes.stat().st_mtime_ns != self._changed_at:
                self._list()
            self.status = self._judge(is_drained) if self._me in self._suspects else Status.WORKS

    def _declare_faulty(self, where: ElementOnNode) -> None:
        # The node is excluded too, unless another element does well there: then one GPU may be at fault. A
        # healthy node must also be left, or the elements would be pending for ever.
        healthy = {other.node for other in self._healthy_elements()}
        if self._is_on_slurm and where.node not in healthy and healthy.difference(self._folder.bad_nodes()):
            records.publish(self._folder.bad_node(where.node), [protocol.BAD_NODE])
        self._add(_Mark(_FAULTY, where))

    def _judge(self, is_drained: bool) -> Status:
        if _Mark(_FAULTY, self._me) in self._marks:
            return Status.FAULTY
        own_kinds, healthy = self._kinds_of(self._me), self._healthy_elements()
        fails_alone = healthy and not any(own_kinds & self._kinds_of(where) for where in healthy)
        if is_drained and fails_alone and not self._has_succeeded(self._me):
            self._declare_faulty(self._me)
            return Status.FAULTY
        if self._may_others_do_better():
            return Status.PAUSED
        elsewhere = {mark.kind for mark in self._failures if mark.where.node != self._me.node}
        for kind in own_kinds & elsewhere:
            self._declare_harmless(kind)
        return Status.WORKS

    def _may_others_do_better(self) -> bool:
        # If two elements both keep failing, the one that has never succeeded waits for the other.
        has_succeeded = self._has_succeeded(self._me)
        no_better = {
            where.element for where in self._suspects if has_succeeded or not self._has_succeeded(where)
        }
        # An element that has since moved is judged by its new node.
        no_better = (no_better - {where.element for where in self._healthy_elements()}) | {self._me.element}
        parsed = filter(None, map(parse_attempt_file, os.listdir(self._folder.attempts)))
        latest = dict(sorted(name[:2] for name in parsed if name[0] < self._element_count))
        if any(self._is_running(element, latest[element]) for element in latest.keys() - no_better):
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

    def _has_succeeded(self, where: ElementOnNode) -> bool:
        return _Mark(_OK, where) in self._marks

    def _healthy_elements(self) -> set[ElementOnNode]:
        return {mark.where for mark in self._marks if mark.word == _OK} - self._suspects

    def _kinds_of(self, where: ElementOnNode) -> set[int]:
        return {mark.kind for mark in self._failures if mark.where == where}

    def _declare_harmless(self, kind: int) -> None:
        if kind not in self._harmless:
            self._add(_Mark(_HARMLESS, self._me, kind))

    def _add(self, mark: _Mark) -> None:
        if mark not in self._marks:
            (self._folder.nodes / mark.name).touch()

    def _list(self) -> None:
        changed_at = self._folder.nodes.stat().st_mtime_ns
        self._marks = set(filter(None, map(_Mark.named, os.listdir(self._folder.nodes))))
        self._changed_at, self._listed_at = changed_at, time.monotonic()
        self._harmless = {mark.kind for mark in self._marks if mark.word == _HARMLESS}
        self._failures = [
            mark for mark in self._marks if mark.word == _FAILED and mark.kind not in self._harmless
        ]
        by_node = Counter(node for node, _ in {(mark.where.node, mark.task) for mark in self._failures})
        self._suspects = {
            mark.where for mark in self._failures if by_node[mark.where.node] >= FAILURES_OF_A_BAD_NODE
        }
