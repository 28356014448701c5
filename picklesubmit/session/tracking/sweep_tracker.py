"""Keeps a whole sweep's state current, and publishes it as snapshots."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import OptionError
from ...picklerunner.layout import SweepFolder
from ...picklerunner.records import SMALL_PAYLOAD, Record
from ..hosts import forks
from ..state import Cause
from ..store import output
from ..store.attempt_log import is_damaged
from ..store.descriptions import Manifest, is_copy
from ..store.history import History
from ..store.outage import Outages
from ..store.transactions import await_end_of_latest
from ..store.trust import require_trust
from .snapshots import SubmissionSnapshot, SweepSnapshot
from .submission_tracker import SubmissionTracker

# How long a question such as `task.state` may wait for the scheduler before it goes by the files alone.
_PATIENCE = 3.0
# Reading the folder may take this share of the time of a loop that asks about task after task.
_READING_SHARE = 0.2
_MOST_BYTES_CHECKED = 2**30

_all_trackers: weakref.WeakSet[SweepTracker] = weakref.WeakSet()


class SweepTracker:
    """Any thread may call it. Whatever changes is changed under its lock, and callers read only snapshots."""

    snapshot: SweepSnapshot

    def __init__(self, folder: SweepFolder, *, trusted: bool) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.outages = Outages(folder.path)
        # The rows of the call that made this handle. They hold until its first refresh, so that another
        # client's resume cannot make `submit_array(...).results()` give the values of other items.
        self.submitted_rows: Sequence[int] | None = None
        self._trusted = trusted
        self._lock = threading.RLock()
        self._forget()
        _all_trackers.add(self)
        self.find_submissions()

    @classmethod
    def at_any_of(cls, paths: Sequence[str]) -> SweepTracker:
        """The counterpart of ``paths``, in a process that may be on another host."""
        return cls(SweepFolder(Path(next(filter(os.path.isdir, paths), paths[0]))), trusted=False)

    def _forget(self) -> None:
        """Drop all that was read, so that the next refresh reads the folder from its start."""
        self._history = History(self.folder)
        self._trackers: dict[int, SubmissionTracker] = {}
        self._refreshed = False
        self._fresh_until = self._rows_fresh_until = 0.0

    def require_trust(self) -> None:
        if not self._trusted:
            require_trust(self.folder.path)
            self._trusted = True

    def paths(self) -> tuple[str, ...]:
        """Where this process finds the sweep, and where the nodes do."""
        there = (each.submission.node_folder.sweep.path for each in self.snapshot.submissions.values())
        return tuple(dict.fromkeys(map(str, [self.folder.path, *there])))

    def find_submissions(self) -> SweepSnapshot:
        """Take in what any client has added, without asking how it stands."""
        self.outages.outlast(self._find_submissions)
        return self.snapshot

    def rows(self) -> Sequence[int]:
        """As they are now, whichever client has changed them; or as they were, if the folder is away."""
        if time.monotonic() >= self._rows_fresh_until and not self.outages.is_deleted:
            started = time.monotonic()
            self.outages.outlast(self._find_submissions, may_skip=True)
            self._rows_fresh_until = _fresh_until(time.monotonic() - started)
        rows, submitted = self.snapshot.rows, self.submitted_rows
        if submitted is not None and rows is not submitted:
            if rows[: len(submitted)] != submitted:
                return submitted
            self.submitted_rows = rows
        return rows

    def refresh(self, patience: float = _PATIENCE, *, may_skip: bool = False) -> SweepSnapshot:
        """A folder that cannot be read is waited for; or with ``may_skip``, the old verdicts are kept."""
        self.submitted_rows = None
        self.outages.outlast(lambda: self._refresh(patience), may_skip=may_skip)
        return self.snapshot

    def refresh_anew(self, patience: float = _PATIENCE, *, may_skip: bool = False) -> SweepSnapshot:
        """Like ``refresh``, but it relies on no recent reading, nor on old word that a task has no job."""
        with self._lock:
            self._fresh_until = 0.0
            for tracker in self._trackers.values():
                tracker.recheck_unqueued()
        return self.refresh(patience, may_skip=may_skip)

    def begin_wait(self, timeout: float) -> SweepSnapshot:
        return self.refresh_anew(0.0 if self._refreshed else max(0.0, min(_PATIENCE, timeout)), may_skip=True)

    def seconds_since_last_event(self) -> float:
        """How long ago something last happened that the scheduler has to be asked about."""
        with self._lock:
            return time.monotonic() - max(
                (each.answer_needed_after for each in self._trackers.values()), default=0
            )

    def output(self, task: int, stream: output.Stream, rank: int) -> bytes:
        if rank not in range(ranks := self.snapshot.owner(task).submission.ranks):
            raise OptionError(f"rank={rank!r} is not valid. Expected a rank from 0 to {ranks - 1}.")

        def owner_now() -> SubmissionSnapshot:
            owner = self.snapshot.owner(task)
            with self._lock:
                self._tracker_of(owner).backend.fetch_logs(owner.element_of[task])
                self._fresh_until = 0.0
            return self.refresh(0.0).owner(task)

        # An open stretch takes in the next task's output if that task starts while it is being read.
        while True:
            before = (owner := owner_now()).stretches(task, stream, rank)
            printed = b"".join(stretch.read() for stretch in before)
            if not owner.submission.packed or owner_now().stretches(task, stream, rank) == before:
                return printed

    def cancel(self, tasks: Iterable[int] | None = None) -> int:
        """The default is every task. Returns how many of them had not ended yet."""
        if tasks is None:
            with contextlib.suppress(OSError):  # The tasks that another client is adding are meant too.
                await_end_of_latest(self.folder)
        with self._lock:
            snapshot = self.refresh_anew(may_skip=True)  # Jobs can be ended even while their folder is away.
            count, owned = 0, snapshot.by_owner(snapshot.owners if tasks is None else tasks)
            try:
                for number, each in snapshot.submissions.items():
                    # A job that arrived late may still hold tasks that a later submission has taken over.
                    chosen = each.tasks if tasks is None else owned.get(number, ())
                    unfinished = [task for task in chosen if not each.tasks[task].verdict.final]
                    doubted = [*owned.get(number, ()), *(t for t in chosen if not each.element(t).job)]
                    tracker = self._trackers[number]
                    tracker.cancel_presumed_ended(doubted, (Cause.LOST, Cause.CANCELLED))
                    tracker.cancel(unfinished)
                    count += len(unfinished)
            finally:
                self._publish()
            return count

    def cancel_earlier_jobs(self, seen: SweepSnapshot, tasks: Iterable[int]) -> None:
        """Make sure that the jobs which had the tasks in ``seen`` do not run them, as a new job will."""
        with self._lock:
            for number, owned in seen.by_owner(seen.owners.keys() & tasks).items():
                self._tracker_of(seen.submissions[number]).cancel_earlier_jobs(owned)
            self._publish()

    def fetch_again(self, owner: SubmissionSnapshot, record: Record) -> None:
        with self._lock:
            self._tracker_of(owner).backend.fetch_again(record.path)

    def reject(self, seen: SweepSnapshot, task: int, record: Record) -> SweepSnapshot:
        """Disown a value that has failed its checksum. The snapshot that is returned shows what is left."""
        with self._lock:
            self._tracker_of(seen.owner(task)).reject(task, record)
            self._publish()
            # A retry since then must not count, as the caller wants the outcome that it had waited for.
            return seen._replace(submissions={n: self.snapshot.submissions[n] for n in seen.submissions})

    def check_large_values(self) -> None:
        """Find damage that would otherwise show only on loading, unless there is too much to read."""
        snapshot = self.refresh()
        stored = ((task, record) for task in snapshot.owners for record in snapshot.task(task).values)
        large = [(task, record) for task, record in stored if record.payload_size > SMALL_PAYLOAD]
        if sum(record.payload_size for _, record in large) <= _MOST_BYTES_CHECKED:
            for task, record in large:
                if is_damaged(record):
                    self.fetch_again(snapshot.owner(task), record)
                    if is_damaged(record):
                        self.reject(snapshot, task, record)

    def delete_elsewhere(self) -> None:
        """Remove the sweep's folders on other hosts."""
        with self._lock:
            # For each folder there, the first submission that used it tells whose folder it is.
            newest_first = reversed(self._trackers.values())
            firsts = {(t.submission.options.get("host"), t.submission.node_root): t for t in newest_first}
            for tracker in firsts.values():
                if not is_copy(tracker.submission):
                    tracker.backend.delete()

    def _tracker_of(self, owner: SubmissionSnapshot) -> SubmissionTracker:
        if not self._refreshed:  # The trackers may have been forgotten.
            self.refresh(0.0)
        return self._trackers[owner.submission.number]

    def _find_submissions(self) -> None:
        with self._lock:
            (history := self._history).read_new()
            new = [each for number, each in history.submissions.items() if number not in self._trackers]
            self._trackers |= {each.number: SubmissionTracker(each, self.require_trust) for each in new}
            if not new and history.next_number == self.snapshot.next_number:
                return
            self._fresh_until = 0.0
            self.snapshot = SweepSnapshot(
                folder=self.folder,
                manifest=self.manifest,
                submissions={number: tracker.snapshot() for number, tracker in self._trackers.items()},
                owners=dict(history.owners),
                rows=history.rows,
                next_number=history.next_number,
                next_task=history.next_task,
            )

    def _refresh(self, patience: float) -> None:
        with self._lock:
            if time.monotonic() < self._fresh_until:
                return
            started = time.thread_time()
            self._find_submissions()
            try:
                for tracker in self._trackers.values():
                    tracker.refresh(patience)
            except KeyboardInterrupt:  # Records may have been read and not yet taken in.
                self._forget()
                raise
            self._publish()
            self._refreshed = True
            self._fresh_until = _fresh_until(time.thread_time() - started)

    def _publish(self) -> None:
        submissions = {number: tracker.snapshot() for number, tracker in self._trackers.items()}
        self.snapshot = self.snapshot._replace(submissions=submissions)


def _fresh_until(seconds_spent: float) -> float:
    return time.monotonic() + min(0.1, seconds_spent / _READING_SHARE)


def _forget_in_child() -> None:
    """Another thread may have held a tracker's lock at the fork, halfway through a change."""
    for tracker in list(_all_trackers):
        tracker._lock = threading.RLock()
        tracker._forget()


forks.in_every_child(_forget_in_child)
