"""Choosing which unstarted tasks a packed element takes next, and whether it waits for more."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Collection

from ..assignment import Assignment
from ..format import events
from ..format.packed_inputs import PackedInputs, Place
from ..format.protocol import Marker
from ..format.records import DamagedRecord
from ..system.shared_disk import is_there, retry_write
from . import claims
from .claims import Claim, Holder

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 2.5
# A holder renames its claim this often, so that waiting elements can see that it is at work.
_SECONDS_BETWEEN_UPDATES = 3.0
# How long a claim may stay unchanged before we read its holder's marker, before we ask Slurm about the
# holder, and before we stop waiting for it. No claim is ever taken merely because time has passed.
_SECONDS_BEFORE_MARKER, _SECONDS_BEFORE_SLURM, _SECONDS_OF_WAITING = 1.0, 8.0, 30.0
_TRIES_FOR_A_LISTING = 4
_SECONDS_FOR_A_RELEASE = 0.3
_TAKES_A_TASK = {events.START, events.FAILED, events.SETBACK, events.PAUSED}


class UnstartedTasks:
    def __init__(self, assignment: Assignment, inputs: PackedInputs) -> None:
        self._assignment, self._folder, self._inputs = assignment, assignment.folder, inputs
        self._me = Holder(assignment.element, assignment.attempt)
        self._ranges = functools.cache(self._ranges_of)
        # By input file and task range: each claim as it was last seen, and since when it has been so.
        self._claims: dict[tuple[int, int], tuple[Claim, float]] = {}
        self._damaged_input_files: set[int] = set()
        # For each claim, how long it had been unchanged when Slurm was last asked.
        self._asked_slurm_after: dict[Claim, float] = {}
        self._idle_since: float | None = None
        self._next_listing = 0.0
        self.is_drained = False
        self._list()

    def places(self, claim: Claim, most: int) -> list[Place]:
        """The next tasks of a claim's range."""
        positions = self._ranges(claim.input_file)[claim.task_range][-claim.left :]
        return [Place(claim.input_file, position) for position in positions[:most]]

    def take_from(self, input_file: int) -> Claim | None:
        """Claims the free range that has the earliest task left in that input file."""
        own = [
            claim
            for claim in self._free()
            if claim.input_file == input_file and self._is_readable(input_file)
        ]
        for claim in sorted(own, key=lambda claim: self.places(claim, 1)):
            if taken := self._take(claim):
                return taken
        return None

    def take_from_first(self, input_files: Collection[int]) -> Claim | None:
        """Waits a moment if their ranges are all held, since a holder frees its range during a slow task."""
        give_up_at = time.monotonic() + _SECONDS_FOR_A_RELEASE
        while True:
            self.look_if_due()
            left = {
                claim.input_file
                for claim, _ in self._claims.values()
                if claim.left and claim.holder != self._me
            }
            wanted = [input_file for input_file in input_files if input_file in left]
            taken = next(filter(None, map(self.take_from, wanted)), None)
            if taken or not wanted or time.monotonic() > give_up_at:
                return taken
            time.sleep(_SHORTEST_PAUSE)

    def take_any(self) -> Claim | None:
        if not self._free():
            self.look_if_due()
        for _ in range(_TRIES_FOR_A_LISTING):
            if not (free := self._free()):
                return None
            # The choice among the long ranges is random, or all idle elements would try for the same one.
            longest = max(claim.left for claim in free)
            long = [claim for claim in free if 2 * claim.left > longest]
            if taken := self._take(long[int.from_bytes(os.urandom(4), "big") % len(long)]):
                return taken
        self._list()
        return None

    def advance(self, claim: Claim, count: int, *, keep: bool) -> Claim | None:
        """Notes that ``count`` more of a range's tasks were taken. Returns the claim if it is still ours."""
        on_disk, since = self._claims[claim[:2]]
        left = claim.left - count
        new = Claim(claim.input_file, claim.task_range, left, self._me if keep and left else None)
        if new.holder and time.monotonic() < since + _SECONDS_BETWEEN_UPDATES:
            return new
        return new if self._change(on_disk, new) and new.holder else None

    def pause(self) -> float | None:
        """How long to wait for a range to become free, or None if no other element is likely to free one."""
        now = time.monotonic()
        # A listing can miss a claim, but a claim that stays missing has been removed.
        may_show = len(self._claims) < self._assignment.settings.run_count
        is_hopeful = (may_show and now < (self._idle_since or now) + _SECONDS_OF_WAITING) or any(
            claim.left
            and claim.input_file not in self._damaged_input_files
            and (claim.holder is None or now < since + _SECONDS_OF_WAITING)
            for claim, since in self._claims.values()
        )
        return max(0.0, self._next_listing - now) if is_hopeful else None

    def look_again(self) -> None:
        if not self.is_drained:
            self._list()

    def look_if_due(self) -> None:
        if time.monotonic() >= self._next_listing:
            self.look_again()

    def _free(self) -> list[Claim]:
        return [
            claim
            for claim, _ in self._claims.values()
            if claim.left and not claim.holder and claim.input_file not in self._damaged_input_files
        ]

    def _ranges_of(self, input_file: int) -> list[range]:
        return claims.ranges_of(len(self._inputs[input_file]), self._assignment.settings.tasks_at_once or 1)

    def _is_readable(self, input_file: int) -> bool:
        """A damaged input file is left to its own element, which fails with an error that names the file."""
        try:
            self._ranges(input_file)
        except DamagedRecord:
            self._damaged_input_files.add(input_file)
        return input_file not in self._damaged_input_files

    def _take(self, claim: Claim) -> Claim | None:
        taken = claim._replace(holder=self._me)
        if not (self._is_readable(claim.input_file) and self._change(claim, taken)):
            return None
        self._idle_since, self._next_listing = None, 0.0
        return taken

    def _change(self, old: Claim, new: Claim) -> bool:
        has_changed = claims.change(self._folder, old, new)
        # If the rename failed, the claim counts as another element's until a listing tells whose it is.
        self._claims[old[:2]] = new if has_changed else old._replace(holder=Holder(-1, 0)), time.monotonic()
        return has_changed

    def _list(self) -> None:
        now = time.monotonic()
        for claim in claims.listing(self._folder):
            known, since = self._claims.get(claim[:2], (None, now))
            if known is None or (known != claim and known.holder != self._me and known.left):
                self._claims[claim[:2]] = claim, (since := now)
            if claim.holder and self._is_over(claim, claim.holder, now - since, is_new=known is None):
                self._recover(claim, claim.holder)
        self._idle_since = self._idle_since or now
        self._next_listing = now + min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (now - self._idle_since) / 4))
        ended = sum(not claim.left for claim, _ in self._claims.values())
        if ended == self._assignment.settings.run_count:
            retry_write(self._folder.drained.touch, self._folder.path)
            self.is_drained = True

    def _is_over(self, claim: Claim, holder: Holder, seconds_unchanged: float, *, is_new: bool) -> bool:
        if holder.element == self._me.element:  # A step that could not start is repeated as the same attempt.
            return holder.attempt < self._me.attempt or (holder == self._me and is_new)
        if seconds_unchanged < _SECONDS_BEFORE_MARKER:
            return False
        with contextlib.suppress(OSError):
            if is_there(path := self._folder.marker(*holder)) and (marker := Marker.read(path)):
                if marker.ending:
                    return True
                if seconds_unchanged > max(
                    _SECONDS_BEFORE_SLURM, 1.5 * self._asked_slurm_after.get(claim, 0)
                ):
                    from ..system import job_state

                    self._asked_slurm_after[claim] = seconds_unchanged
                    return job_state.has_stopped(marker.job)
        return False

    def _recover(self, claim: Claim, holder: Holder) -> None:
        """Frees the tasks that a dead attempt had not started. Its outcomes tell how far it came."""
        if self._is_readable(claim.input_file):
            stored = self._assignment.outcomes_of(*holder)
            taken = {record.number for record in stored if record.event in _TAKES_A_TASK}
            tasks = [self._inputs.input_at(place).number for place in self.places(claim, claim.left)]
            left = next((count for count, task in enumerate(reversed(tasks)) if task in taken), claim.left)
            self._change(claim, Claim(claim.input_file, claim.task_range, left))
