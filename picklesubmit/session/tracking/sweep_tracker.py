"""Keeps a whole sweep's state current, and publishes it as snapshots."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path

from ...errors import OptionError, PickleSubmitError
from ...picklerunner.format.layout import SweepFolder
from ...picklerunner.format.protocol import ELEMENT_VARIABLE
from ...picklerunner.format.records import SMALL_PAYLOAD, Record
from ...picklerunner.pickling import pickles
from ...picklerunner.system import after_fork
from ...picklerunner.system.shared_disk import is_there, retry_io, surely_exists
from ..feeding.backlog import Backlog, by_keeper
from ..feeding.client_feeding import ClientFeeding
from ..feeding.feeder import Feeder, OwnJob
from ..hosts.connection import connection_for, host_for
from ..settings import settings
from ..state import Cause, State
from ..store import links, output, succeeded
from ..store.attempt_log import Attempt, is_damaged
from ..store.descriptions import Manifest, Submission, is_copy
from ..store.history import History
from ..store.outage import Outages, is_gone_for_good
from ..store.read_schedule import ReadSchedule
from ..store.transactions import await_end_of_latest
from ..store.trust import require_trust
from . import awaiting
from .followers import Missing, View
from .run_warnings import RunWarnings
from .snapshots import SubmissionSnapshot, SweepSnapshot
from .submission_tracker import SubmissionTracker

# How long a question such as `task.state` may wait for the scheduler before it goes by the files alone.
_PATIENCE = 3.0
# Reading the folder may take this share of the time of a loop that asks about task after task.
_READING_SHARE = 0.2
_PATIENCE_OF_FEEDER = 10.0
_MOST_BYTES_CHECKED = 2**30
_SECONDS_BETWEEN_NOTES_OF_USE = 1.0
# A submission that was refused leaves a gap in the numbers, so this many are looked for on another host.
_NUMBERS_AHEAD = 100

_all_trackers: weakref.WeakSet[SweepTracker] = weakref.WeakSet()


class SweepTracker:
    """Any thread may call it. Whatever changes is changed under its lock, and callers read only snapshots."""

    snapshot: SweepSnapshot

    def __init__(
        self, folder: SweepFolder, *, trusted: bool, is_keeper: bool = False, only: Set[int] | None = None
    ) -> None:
        """A keeper's tracker leaves out the elements that an earlier keeper has seen succeed.

        With ``only``, it reads just what those tasks need, and must be asked about no others.
        """
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.outages = Outages(folder.path)
        # The rows of the call that made this handle. They hold until its first refresh, so that another
        # client's resume cannot make `submit_array(...).results()` give the values of other items.
        self.submitted_rows: Sequence[int] | None = None
        self.run_warnings = RunWarnings()
        # It is turned off for a handle that must only look, as in a listing.
        self.may_feed = not is_keeper and only is None
        self._trusted, self._is_keeper, self._only = trusted, is_keeper, only
        self._next_note_of_use = 0.0
        self._lock = threading.RLock()
        self._forget()
        _all_trackers.add(self)
        links.note_reference(folder)
        self.find_submissions()

    @classmethod
    def at_any_of(cls, paths: Sequence[str], only: Set[int] | None = None) -> SweepTracker:
        """The counterpart of ``paths``, in a process that may be on another host."""
        return cls(SweepFolder(located(paths)), trusted=False, only=only)

    @property
    def follows_all(self) -> bool:
        return self._only is None

    def _forget(self) -> None:
        """Drop all that was read, so that the next refresh reads the folder from its start."""
        self._history = History(self.folder)
        self._trackers: dict[int, SubmissionTracker] = {}
        # Submissions that have ended with a failure. Those that have succeeded are not looked at again.
        self._ended: ReadSchedule[int] = ReadSchedule(few=0, opens_a_second=1)
        self._feeder = Feeder(self.folder, self._survey)
        self._client_feedings: dict[str, ClientFeeding] = {}
        self._recent_views: Mapping[str, View | Missing] = {}
        self._refreshed = False
        self._fresh_until = self._rows_fresh_until = 0.0

    @property
    def has_refreshed(self) -> bool:
        """Until then, the snapshot has the submissions but no outcomes."""
        return self._refreshed

    def require_trust(self) -> None:
        if not self._trusted:
            require_trust(self.folder.path)
            self._trusted = True

    def note_use(self) -> None:
        """Somebody still wants the sweep. The manifest's time tells that to whoever cleans up."""
        if (now := time.monotonic()) >= self._next_note_of_use:
            self._next_note_of_use = now + _SECONDS_BETWEEN_NOTES_OF_USE
            with contextlib.suppress(OSError):  # Another user's sweep may be read-only.
                os.utime(self.folder.manifest)

    def paths(self) -> tuple[str, ...]:
        """Where this process finds the sweep, and where the nodes do."""
        links.note_reference(self.folder)
        roots = (snapshot.submission.node_root for snapshot in self.snapshot.submissions.values())
        there = (os.path.join(os.path.normpath(root), self.folder.path.name) for root in roots if root)
        return tuple(dict.fromkeys([str(self.folder.path), *there]))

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

    def refresh(
        self, patience: float = _PATIENCE, *, may_skip: bool = False, tasks: Collection[int] = ()
    ) -> SweepSnapshot:
        """A folder that cannot be read is waited for; or with ``may_skip``, the old verdicts are kept.

        Of many running elements only some are read each time, but those of ``tasks`` always are.
        """
        self.submitted_rows = None
        self.outages.outlast(lambda: self._refresh(patience, tasks), may_skip=may_skip)
        return self.snapshot

    def refresh_and_feed(
        self, patience: float = _PATIENCE, *, may_skip: bool = False, tasks: Collection[int] = ()
    ) -> SweepSnapshot:
        """For a caller that waits for the sweep, and so must do the keeper's work if nobody else does."""
        snapshot = self.refresh(patience, may_skip=may_skip, tasks=tasks)
        if self.may_feed and any(submission.is_fed for submission in snapshot.submissions.values()):
            with contextlib.suppress(OSError, PickleSubmitError), self._lock:  # The next look tries again.
                needed = by_keeper(self.backlogs())
                for name, backlogs in needed.items():
                    if self._client_feeding(name).is_needed(backlogs):
                        with self._feeding():
                            self._client_feeding(name).feed(backlogs, patience=0)
                for name in self._client_feedings.keys() - needed.keys():
                    self._dismiss_keeper(name)
        return self.snapshot

    def refresh_anew(self, patience: float = _PATIENCE, *, may_skip: bool = False) -> SweepSnapshot:
        """Read every file that may have changed, for a caller that is going to act on what it finds."""
        self.submitted_rows = None
        self._distrust_recent_reading()
        self.outages.outlast(lambda: self._refresh(patience, None), may_skip=may_skip)
        return self.snapshot

    def finishing(self) -> dict[tuple[int, int], Attempt]:
        """By submission and element, the attempts that have outlived their tasks and may still be saving.

        No wait looks for these, since a task is done as soon as its value is stored.
        """
        found: dict[tuple[int, int], Attempt] = {}

        def look() -> None:
            with self._lock:
                for number in set(self.snapshot.owners.values()):
                    for element, attempt in self._trackers[number].finishing(_PATIENCE).items():
                        found[number, element] = attempt
                self._publish()

        self.refresh_anew()
        self.outages.outlast(look)
        return found

    def view(self) -> View:
        """For whoever decides on this sweep's followers."""
        with self._lock:
            self.refresh_and_feed()
            finishing = self.finishing()
            return View(self.snapshot, finishing)

    def begin_wait(self, timeout: float, tasks: Collection[int]) -> SweepSnapshot:
        patience = 0.0 if self._refreshed else max(0.0, min(_PATIENCE, timeout))
        self._distrust_recent_reading()
        return self.refresh_and_feed(patience, may_skip=True, tasks=tasks)

    def _distrust_recent_reading(self) -> None:
        with self._lock:
            self._fresh_until = 0.0
            for tracker in self._trackers.values():
                tracker.recheck_unqueued()

    def begin_feeding(self, first_number: int, views: Mapping[str, View | Missing]) -> None:
        """For the client that has just added the submissions from that number on.

        It has just taken ``views`` of earlier sweeps, which spare the first pass from reading those again.
        """
        with contextlib.suppress(OSError, PickleSubmitError), self._lock:  # A later look tries again.
            for name, backlogs in by_keeper(self.backlogs()).items():
                # A keeper that is in the queue already knows nothing of the new jobs.
                if any(backlog.submission.number >= first_number for backlog in backlogs):
                    with self._feeding(views):
                        self._client_feeding(name).begin(backlogs, settings.command_timeout)

    def feed_from_job(self, keeper_name: str, own_job: OwnJob, patience: float) -> None:
        """See ``Feeder.feed``."""
        with self._lock, self._feeding():
            self._feeder.feed(keeper_name, patience=patience, own_job=own_job)

    @contextlib.contextmanager
    def _feeding(self, views: Mapping[str, View | Missing] | None = None) -> Iterator[None]:
        self.require_trust()
        before = {backlog.submission.number: backlog.notes.state_of_feeding for backlog in self.backlogs()}
        self._recent_views = views or {}
        try:
            yield
        finally:
            self._recent_views = {}
            for backlog in self.backlogs():
                if backlog.notes.state_of_feeding != before.get(backlog.submission.number):
                    self._trackers[backlog.submission.number].judge_all()
            self._publish()

    def _client_feeding(self, keeper_name: str) -> ClientFeeding:
        return self._client_feedings.setdefault(keeper_name, ClientFeeding(self._feeder, keeper_name))

    def _dismiss_keeper(self, name: str) -> None:
        self._client_feedings.pop(name, None)
        self.require_trust()
        served = [tracker for tracker in self._trackers.values() if tracker.submission.keeper_name == name]
        served[-1].canceller.dismiss_keeper()

    def backlogs(self) -> list[Backlog]:
        trackers = self._trackers.values()
        # What one call has waited for, such as a dependency, has come for all of its submissions.
        started = {tracker.submission.first_of_call for tracker in trackers if tracker.has_started} - {None}
        found = (tracker.backlog(tracker.submission.first_of_call in started) for tracker in trackers)
        return [backlog for backlog in found if backlog]

    def _survey(self) -> list[Backlog]:
        self.find_submissions()
        for tracker in self._trackers.values():
            tracker.answer_needed_after = time.monotonic()
        self.refresh_anew(settings.command_timeout if self._is_keeper else _PATIENCE_OF_FEEDER)
        own = [
            backlog
            for backlog in self.backlogs()
            if backlog.submission.user == host_for(backlog.submission.options).facts().uid
            if not is_copy(backlog.submission)
        ]
        narrowed = (awaiting.narrowed(b, self._trackers[b.submission.number], self._view_of) for b in own)
        return list(filter(None, narrowed))

    def _view_of(self, paths: Sequence[str], only: Set[int] | None) -> View | Missing:
        if paths[0] in self._recent_views:
            return self._recent_views[paths[0]]
        # A client feeds the earlier sweep too, unless that is this very sweep.
        may_feed = self.may_feed and os.path.basename(paths[0]) != self.folder.path.name
        return view_at(paths, None if may_feed else only, may_feed=may_feed)

    def seconds_since_last_event(self) -> float:
        """How long ago something last happened that the scheduler has to be asked about."""
        with self._lock:
            return time.monotonic() - max(
                (tracker.answer_needed_after for tracker in self._trackers.values()), default=0
            )

    def output(self, task: int, stream: output.Stream, rank: int) -> list[output.LogSlice]:
        """The log slices that hold what the task has printed so far. None of them has an open end."""
        if rank not in range(ranks := self.snapshot.owner(task).submission.ranks):
            raise OptionError(f"rank={rank!r} is not valid. Expected a rank from 0 to {ranks - 1}.")

        def owner_now() -> SubmissionSnapshot:
            owner = self.snapshot.owner(task)
            with self._lock:
                self._tracker_of(owner).backend.fetch_logs(owner.tasks.element_of(task))
                self._fresh_until = 0.0
            return self.refresh(0.0, tasks=[task]).owner(task)

        # Reading the logs of many packed tasks must not read the folder's state for each of them.
        self.rows()
        owner = self.snapshot.owner(task)
        if owner.tasks.verdict(task).state is State.DONE and not owner.submission.node_root:
            log_slices = owner.log_slices(task, stream, rank)
            if all(log_slice.end is not None for log_slice in log_slices):
                return log_slices
        # An open slice takes in the next task's output if that task starts just before it is closed.
        while True:
            before = (owner := owner_now()).log_slices(task, stream, rank)
            closed = [log_slice.closed() for log_slice in before]
            if not owner.submission.packed or owner_now().log_slices(task, stream, rank) == before:
                return closed

    def cancel(self, tasks: Iterable[int] | None = None, *, must_note: bool = True) -> int:
        """The default is every task. Returns how many of them had not ended yet."""
        if tasks is None:
            with contextlib.suppress(OSError):  # The tasks that another client is adding are meant too.
                await_end_of_latest(self.folder)
        with self._lock:
            snapshot = self.refresh_anew(may_skip=True)  # Jobs can be ended even while their folder is away.
            count, owned = 0, snapshot.by_owner(snapshot.owners if tasks is None else tasks)
            try:
                for number, submission in snapshot.submissions.items():
                    # A job that arrived late may still hold tasks that a later submission has taken over.
                    chosen = submission.tasks if tasks is None else owned.get(number, ())
                    unfinished = [task for task in chosen if not submission.tasks.verdict(task).final]
                    doubted = [*owned.get(number, ()), *(t for t in chosen if not submission.element(t).job)]
                    tracker = self._trackers[number]
                    tracker.canceller.cancel_presumed_ended(doubted, (Cause.LOST, Cause.CANCELLED))
                    tracker.canceller.cancel(unfinished, must_note=must_note)
                    count += len(unfinished)
            finally:
                self._publish()
            if count and self.follows_all:
                self.note_use()
                fed = {own.submission.keeper_name for own in snapshot.submissions.values() if own.is_fed}
                for name in fed - by_keeper(self.backlogs()).keys():
                    self._dismiss_keeper(name)
            return count

    def prune(self, tasks: Iterable[int]) -> int:
        """Returns how many of the tasks had not ended yet. The others stay as they are."""
        with self._lock:
            snapshot = self.refresh_anew()
            live = [task for task in tasks if not snapshot.verdict(task).final]
            for number, owned in snapshot.by_owner(live).items():
                self._trackers[number].canceller.prune(owned)
            self._publish()
            return len(live)

    def fetch_workdir(self, task: int, only: str | None = None) -> None:
        """Make the task's workdir, or ``only`` that file of it, current on this machine."""
        with self._lock:
            backend = self._tracker_of(self.find_submissions().owner(task)).backend
        backend.fetch_workdir(task, only)  # It can take long, so other threads must not have to wait.

    def cancel_earlier_jobs(self, seen: SweepSnapshot, tasks: Iterable[int]) -> None:
        """Make sure that the jobs which had the tasks in ``seen`` do not run them, as a new job will."""
        with self._lock:
            for number, owned in seen.by_owner(seen.owners.keys() & tasks).items():
                self._tracker_of(seen.submissions[number]).canceller.cancel_earlier_jobs(owned)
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
        snapshot = self.refresh_anew()
        stored = ((task, record) for task in snapshot.owners for record in snapshot.task(task).values)
        large = [(task, record) for task, record in stored if record.payload_size > SMALL_PAYLOAD]
        if sum(record.payload_size for _, record in large) <= _MOST_BYTES_CHECKED:
            for task, record in large:
                if is_damaged(record):
                    self.fetch_again(snapshot.owner(task), record)
                    if is_damaged(record):
                        self.reject(snapshot, task, record)

    def host_with_more(self) -> str | None:
        """The host, if the sweep was retried or added to there. This mirror does not show that work."""
        if not (submission := self.snapshot.latest).node_root or is_copy(submission):
            return None
        self.require_trust()
        there = submission.node_folder.sweep
        folders = map(there.submission, range(1, self.snapshot.next_number + _NUMBERS_AHEAD))
        signs = [
            [str(path.relative_to(there.path)) for path in (folder.description, folder.upload_stamp)]
            for folder in folders
        ]
        names = [name for pair in signs for name in pair]
        missing = set(
            connection_for(submission.options).request("missing", root=str(there.path), names=names)
        )
        has_more = any(description not in missing and stamp in missing for description, stamp in signs)
        return submission.options["host"] if has_more else None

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
            new = [
                submission
                for number, submission in history.submissions.items()
                if number not in self._trackers
            ]
            self._trackers |= {
                own.number: SubmissionTracker(own, self.require_trust, self._followed(own)) for own in new
            }
            if not new and history.next_number == self.snapshot.next_number:
                return
            self._fresh_until = 0.0
            self.snapshot = SweepSnapshot(
                folder=self.folder,
                manifest=self.manifest,
                submissions={number: tracker.snapshot() for number, tracker in self._trackers.items()},
                owners=history.owners,
                rows=history.rows,
                next_number=history.next_number,
                next_task=history.next_task,
                is_trusted=self._trusted,
            )

    def _followed(self, submission: Submission) -> Submission:
        if self._is_keeper:
            return succeeded.without_succeeded(submission)
        if self._only is None or submission.packed:
            return submission
        elements = submission.tasks_by_element.items()
        return dataclasses.replace(
            submission, tasks_by_element={e: tasks for e, tasks in elements if tasks[0] in self._only}
        )

    def _refresh(self, patience: float, tasks: Collection[int] | None) -> None:
        with self._lock:
            if time.monotonic() < self._fresh_until:
                return
            started = time.thread_time()
            self._find_submissions()
            try:
                for tracker, elements in self._due(tasks):
                    tracker.refresh(patience, elements)
            except KeyboardInterrupt:  # Records may have been read and not yet taken in.
                self._forget()
                raise
            self._publish()
            self._refreshed = True
            self._fresh_until = _fresh_until(time.thread_time() - started)
            if self.follows_all and not self._is_keeper:
                self.run_warnings.check(self.snapshot)

    def _due(
        self, tasks: Collection[int] | None
    ) -> Iterator[tuple[SubmissionTracker, Collection[int] | None]]:
        """The submissions to read now, each with the elements that must not be left for later."""
        owned, due = self.snapshot.by_owner(tasks or ()), self._ended.due()
        for number, tracker in self._trackers.items():
            if tasks is None:
                yield tracker, None
            elif not tracker.has_ended or (number in (*due, *owned) and not tracker.has_succeeded):
                table = self.snapshot.submissions[number].tasks
                yield tracker, {table.element_of(task) for task in owned.get(number, ())}
            if tracker.has_ended and not tracker.has_succeeded:
                self._ended.add(number)

    def _publish(self) -> None:
        submissions = {number: tracker.snapshot() for number, tracker in self._trackers.items()}
        self.snapshot = self.snapshot._replace(submissions=submissions)


def located(paths: Sequence[str]) -> Path:
    """Where the sweep is that ``SweepTracker.paths`` has described."""
    if follower := pickles.loading_from.get():
        paths = links.nearest_first(paths, follower)
    if path := links.locate(paths):
        return path
    path = Path(paths[0])
    # A task would fail for it, so there the folder is waited for, in case it is only away.
    if ELEMENT_VARIABLE not in os.environ and retry_io(
        lambda: not is_there(path) and is_there(path.parent), path
    ):
        raise PickleSubmitError(f"The sweep has been deleted or moved: {path} is gone.")
    return path


def view_at(paths: Sequence[str], only: Set[int] | None = None, *, may_feed: bool = False) -> View | Missing:
    try:
        if not (any(surely_exists(Path(path)) for path in paths) or links.locate(paths)):
            raise FileNotFoundError(paths[0])
        tracker = SweepTracker.at_any_of(paths, only)
        tracker.may_feed = may_feed
        return tracker.view()
    except (OSError, PickleSubmitError) as error:
        return Missing.GONE if is_gone_for_good(paths, error) else Missing.AWAY


def _fresh_until(seconds_spent: float) -> float:
    return time.monotonic() + min(0.1, seconds_spent / _READING_SHARE)


def _forget_in_child() -> None:
    """Another thread may have held a tracker's lock at the fork, halfway through a change."""
    for tracker in list(_all_trackers):
        tracker._lock = threading.RLock()
        tracker._forget()


after_fork.in_every_child(_forget_in_child)
