"""A whole sweep's state: which submission each task belongs to, and the verdict on each."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Collection, Iterable

from ...errors import OptionError
from ...picklerunner.layout import SweepFolder
from ...picklerunner.records import Record
from ...picklerunner.shared_disk import SECONDS_FOR_MISSING, is_there
from ..state import Cause, State, Verdict
from ..store import output
from ..store.descriptions import Manifest, Submission, submission_numbers
from ..store.outage import Outages
from ..store.trust import require_trust
from .submission_tracker import SubmissionTracker

# How long a question such as `task.state` may wait for the scheduler before it goes by the files alone.
_PATIENCE = 3.0
# Reading the folder may take this share of the time of a loop that asks about task after task.
_READING_SHARE = 0.2


class SweepTracker:
    def __init__(self, folder: SweepFolder, *, trusted: bool) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.outages = Outages(folder.path)
        self.rows: list[int] = []
        self.watches: dict[int, SubmissionTracker] = {}
        self._owners: dict[int, SubmissionTracker] = {}
        self._trusted = trusted
        self._lock = threading.RLock()
        self._refreshed = False
        self._fresh_until = 0.0
        self._missing_since: dict[int, float] = {}
        self.find_submissions()

    def require_trust(self) -> None:
        if not self._trusted:
            require_trust(self.folder.path)
            self._trusted = True

    @property
    def tasks(self) -> Collection[int]:
        """Every task's id, hidden ones included."""
        return self._owners.keys()

    def title(self, index: int) -> str:
        if self.roles:
            return f"Role {self.roles[self.rows[index]]!r} of group {self.manifest.name!r}"
        return f"Task {index} of sweep {self.manifest.name!r}"

    @property
    def roles(self) -> list[str]:
        """By task id, which is the component's number."""
        return next((watch.submission.roles for watch in self.watches.values()), [])

    def verdicts(self) -> list[Verdict]:
        """One for each row, as of the last refresh."""
        with self._lock:
            return [self._owners[task].verdicts[task] for task in self.rows]

    def owner(self, task: int) -> SubmissionTracker:
        return self._owners[task]

    def verdict(self, task: int) -> Verdict:
        """As of the last refresh."""
        with self._lock:
            return self._owners[task].verdicts[task]

    def has_succeeded(self) -> bool | None:
        """``None`` until a task fails or all succeed."""
        self.refresh()
        states = {verdict.state for verdict in self.verdicts()}
        if states & {State.FAILED, State.CANCELLED}:
            return False
        return True if states <= {State.DONE} else None

    def output(self, task: int, stream: output.Stream, rank: int) -> bytes:
        if rank not in range(ranks := self._owners[task].submission.ranks):
            raise OptionError(f"rank={rank!r} is not valid. Expected a rank from 0 to {ranks - 1}.")

        def stretches() -> list[output.Stretch]:
            with self._lock:
                self._fresh_until = 0.0
                watch = self._owners[task]
                watch.backend.fetch_logs(watch.element_of[task])
                self.refresh(0.0)
                watch = self._owners[task]
                return output.stretches(
                    watch.submission, watch.attempt_log, watch.element_of[task], task, stream, rank
                )

        # An open stretch takes in the next task's output if that task starts while it is being read.
        while True:
            before = stretches()
            printed = b"".join(stretch.read() for stretch in before)
            if not self._owners[task].submission.packed or stretches() == before:
                return printed

    def attempts(self, task: int) -> int:
        with self._lock:
            having = (watch for watch in self.watches.values() if task in watch.element_of)
            return sum(watch.attempts(task) for watch in having)

    def find_submissions(self, withdrawn: Collection[int] = ()) -> None:
        """Submissions come when any client retries, and go again if Slurm refuses them."""
        self.outages.outlast(lambda: self._find_submissions(withdrawn))

    def _find_submissions(self, withdrawn: Collection[int] = ()) -> None:
        with self._lock:
            folders = {number: self.folder.submission(number) for number in submission_numbers(self.folder)}
            whole = [number for number, folder in folders.items() if is_there(folder.description)]
            self._raise_if_only_away(self.watches.keys() - whole - set(withdrawn))
            if whole == list(self.watches):
                return
            self.watches = {
                n: self.watches.get(n) or SubmissionTracker(Submission.read(folders[n]), self.require_trust)
                for n in whole
            }
            self._owners = {task: watch for watch in self.watches.values() for task in watch.element_of}
            orders = (watch.submission.rows for watch in reversed(self.watches.values()))
            self.rows = next((rows for rows in orders if rows is not None), [])
            self._fresh_until = 0.0

    def _raise_if_only_away(self, numbers: Collection[int]) -> None:
        """For submissions that have vanished. The first is never withdrawn, and one that has jobs seldom."""
        now = time.monotonic()
        self._missing_since = {number: self._missing_since.get(number, now) for number in numbers}
        for number, since in self._missing_since.items():
            if number == 0 or (self.watches[number].notes.jobs and now < since + SECONDS_FOR_MISSING):
                raise FileNotFoundError(errno.ENOENT, "It is gone", str(self.folder.submission(number).path))

    def refresh(self, patience: float = _PATIENCE, *, may_skip: bool = False) -> None:
        """It waits for a folder that cannot be read; or, if it ``may_skip``, keeps the old verdicts."""
        self.outages.outlast(lambda: self._refresh(patience), may_skip=may_skip)

    def _refresh(self, patience: float) -> None:
        with self._lock:
            if time.monotonic() < self._fresh_until:
                return
            started = time.thread_time()
            self._find_submissions()
            for watch in self.watches.values():
                watch.refresh(patience)
            self._refreshed = True
            self._fresh_until = time.monotonic() + min(0.1, (time.thread_time() - started) / _READING_SHARE)

    def cancel(self, tasks: Iterable[int]) -> int:
        """Returns how many of the tasks had not ended yet."""
        with self._lock:
            self.refresh(may_skip=True)  # Jobs can be ended even while their folder is away.
            count = 0
            for watch, owned in self.by_owner(tasks).items():
                unfinished = [task for task in owned if not watch.verdicts[task].final]
                watch.cancel_presumed_ended(owned, (Cause.LOST, Cause.CANCELLED))
                watch.cancel(unfinished)
                count += len(unfinished)
            return count

    def fetch_again(self, task: int, record: Record) -> None:
        with self._lock:
            self._owners[task].backend.fetch_again(record.path)

    def reject(self, task: int, record: Record) -> None:
        with self._lock:
            self._owners[task].reject(task, record)

    def by_owner(self, tasks: Iterable[int]) -> dict[SubmissionTracker, list[int]]:
        groups: dict[SubmissionTracker, list[int]] = {}
        for task in tasks:
            groups.setdefault(self._owners[task], []).append(task)
        return groups

    def ended_since(self, seen: dict[SubmissionTracker, int], remaining: set[int]) -> list[int]:
        """Takes the tasks that have ended out of ``remaining``. ``seen`` keeps the place between calls."""
        with self._lock:
            news = [task for watch in self.watches.values() for task in watch.ended[seen.get(watch, 0) :]]
            if not seen or seen.keys() - self.watches.values():  # If a retry was refused, old verdicts count.
                news = sorted(remaining)
            seen.clear()
            seen.update({watch: len(watch.ended) for watch in self.watches.values()})
            ended = [task for task in dict.fromkeys(news) if task in remaining and self.verdict(task).final]
            remaining.difference_update(ended)
            return ended

    def begin_wait(self, timeout: float) -> None:
        with self._lock:
            for watch in self.watches.values():
                if watch.has_unsubmitted:
                    watch.doubt_old_answers()
            self.refresh(0.0 if self._refreshed else max(0.0, min(_PATIENCE, timeout)), may_skip=True)
