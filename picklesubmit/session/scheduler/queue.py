"""One view of the queue for all the sweeps and threads of a process.

    ask() -> a thread, if a query is due: squeue, then sacct for what squeue has forgotten -> .latest

Queries run in their own thread, so that a controller that hangs delays neither results nor time-outs.
"""

from __future__ import annotations

import os
import re
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ...errors import SubmitError
from ...picklerunner.system import after_fork
from ..hosts import commands
from ..settings import settings
from . import inventory, replies
from .controller import Controller
from .replies import Row

_SHORTEST_GAP = 0.5
_LIVE = ("PENDING", "RUNNING")
# A site's wrapper may lose squeue's exit status, and still print the header.
_QUERY_FAILED = re.compile(r"slurm_load_jobs error|timed out|Unable to contact")


class QueueSnapshot(NamedTuple):
    asked_at: float
    queued: list[Row]
    accounted: list[Row]
    # The arrays that accounting was asked about, whether or not it answered.
    looked_up: frozenset[str]
    # The lines of each reply that could not be read as rows.
    unread_in_queue: list[str]
    unread_in_accounting: list[str]
    # The jobs are another user's, and the site may be hiding them from us.
    is_hidden: bool
    # Arrays that squeue left out, though accounting and the controller both know them as live.
    left_out: frozenset[str]


def list_jobs(
    user: int, controller: Controller, *, in_background: bool = False
) -> tuple[list[Row] | None, commands.Reply]:
    arguments = ("--all", "--states=all", f"--user={user}", f"--Format={replies.SQUEUE_FORMAT}")
    reply = controller.run("squeue", *arguments, in_background=in_background)
    has_worked = reply.ok and not _QUERY_FAILED.search(reply.stderr)
    return (replies.parse_squeue(reply.stdout) if has_worked else None), reply


def why_no_list(reply: commands.Reply) -> str:
    """Explain a reply for which ``list_jobs`` gave ``None``."""
    if reply.ok and reply.stdout.strip() and not _QUERY_FAILED.search(reply.stderr):
        return replies.complaint("squeue", reply.stdout.strip().splitlines()[-1])
    return reply.words if reply.words.startswith("squeue") else f"squeue: {reply.words}"


class Sighting(NamedTuple):
    """What squeue shows of one job. Both fields are ``None`` if it does not list the job."""

    state: str | None = None
    # Why the reply does not tell the job's state.
    problem: str | None = None


def look_for(array: str, folder_name: str, controller: Controller) -> Sighting:
    """Run squeue once, for a job whose script or log lies in the folder of that name."""
    rows, reply = list_jobs(controller.host.facts().uid, controller)
    if rows is None:
        return Sighting(problem=why_no_list(reply))
    if row := next((row for row in rows if row.array == array), None):
        if folder_name in row.origin:
            return Sighting(row.state)
        return Sighting(problem="its row in squeue names neither its script nor its log")
    for line in replies.unread_lines(reply.stdout):
        if replies.begins_with_id(line, [array]):
            return Sighting(problem=replies.complaint("squeue", line))
    return Sighting()


class Queue:
    """One user's jobs on one cluster."""

    def __init__(self, user: int, controller: Controller) -> None:
        self.latest: QueueSnapshot | None = None
        # Why queries fail, and since when they have.
        self.trouble: tuple[str, float] | None = None
        self._user = user
        self._controller = controller
        self._asked_at = -float("inf")
        # A query that began before this time did not ask accounting about some new watcher's jobs.
        self._needed_after = -float("inf")
        self._has_accounting = True
        self._is_private: bool | None = None
        self._query: threading.Thread | None = None
        self._wanted: weakref.WeakKeyDictionary[object, Mapping[str, set[int]]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def reset_after_fork(self) -> None:
        """The parent's threads may have held the lock, and its query will never be answered here."""
        self._lock, self._query, self._asked_at = threading.Lock(), None, -float("inf")

    def want(self, watcher: object, indices_by_array: Mapping[str, set[int]]) -> None:
        """Name the elements that accounting should be asked about if the queue lacks them."""
        with self._lock:
            # A new watcher may look only once, so a query for its forgotten jobs must not be put off.
            if watcher not in self._wanted and (latest := self.latest):
                forgotten = _arrays_with_missing_elements([indices_by_array], latest.queued)
                if forgotten - latest.looked_up:
                    self._needed_after = time.monotonic()
            self._wanted[watcher] = indices_by_array

    def ask(self, since: float, patience: float) -> None:
        """See ``Backend.ask``. The gap between queries doubles, up to ``settings.poll_interval``."""
        deadline = time.monotonic() + patience
        while True:
            with self._lock:
                now, overtaken = time.monotonic(), self._asked_at < max(since, self._needed_after)
                gap = max(_SHORTEST_GAP, min(self._asked_at - since, settings.poll_interval))
                due = now >= self._asked_at + gap or (overtaken and patience > 0 and not self.trouble)
                if due and not (self._query and self._query.is_alive()):
                    self._asked_at, overtaken = now, False
                    self._query = threading.Thread(target=self._fetch, args=[now], daemon=True)
                    self._query.start()
                query, asked_at = self._query, self._asked_at
            if query and patience:
                # However many callers there are, a query that hangs is waited for only once.
                query.join(max(0, min(deadline, asked_at + patience) - time.monotonic()))
            if not (overtaken and patience) or self.trouble or (query and query.is_alive()):
                return

    def _fetch(self, asked_at: float) -> None:
        queued, reply = list_jobs(self._user, self._controller, in_background=True)
        if queued is None:
            self.trouble = (why_no_list(reply), self.trouble[1] if self.trouble else asked_at)
            return
        with self._lock:
            wanted = list(self._wanted.values())
        missing = _arrays_with_missing_elements(wanted, queued)
        accounting = self._look_up(missing)
        accounted = replies.parse_sacct(accounting) or []
        unlisted = {row.array for row in accounted if row.state in _LIVE} - {row.array for row in queued}
        self.latest = QueueSnapshot(
            asked_at=asked_at,
            queued=queued,
            accounted=accounted,
            looked_up=missing,
            unread_in_queue=replies.unread_lines(reply.stdout),
            unread_in_accounting=replies.unread_lines(accounting),
            is_hidden=not queued and self._may_be_private(),
            left_out=frozenset(filter(self._is_live, unlisted)),
        )
        self.trouble = None

    def _is_live(self, array: str) -> bool:
        """Ask the controller, because accounting may go on showing a job as running after it has ended."""
        shown = self._controller.run(
            "scontrol", "--oneliner", "show", "job", array, in_background=True
        ).stdout
        return any(f" JobState={state} " in shown for state in _LIVE)

    def _may_be_private(self) -> bool:
        """Under PrivateData, squeue answers for another user's jobs just as for an empty queue."""
        try:
            if self._is_private is None and self._controller.host.facts().uid in (0, self._user):
                self._is_private = False
        except SubmitError:
            return True
        if self._is_private is None:
            # Unlike discovery.ask_config, a query in the background must neither warn nor keep reconnecting.
            config = self._controller.run("scontrol", "show", "config", in_background=True).stdout
            if (private := inventory.parse_config(config).get("PrivateData")) is not None:
                self._is_private = "jobs" in private
        return self._is_private is not False

    def _look_up(self, arrays: frozenset[str]) -> str:
        if not arrays or not self._has_accounting:
            return ""
        arguments = ("-X", "--parsable2", f"--format={replies.SACCT_FORMAT}", f"--jobs={','.join(arrays)}")
        reply = self._controller.run("sacct", *arguments, in_background=True)
        self._has_accounting = "accounting storage is disabled" not in reply.stderr
        return reply.stdout if reply.ok else ""


def _arrays_with_missing_elements(
    wanted: Iterable[Mapping[str, set[int]]], queued: list[Row]
) -> frozenset[str]:
    missing: dict[str, set[int]] = {}
    for indices_by_array in wanted:
        for array, indices in indices_by_array.items():
            missing.setdefault(array, set()).update(indices)
    for row in queued:
        if row.array in missing:
            missing[row.array].difference_update(replies.expand_indices(row.indices))
    return frozenset(array for array, indices in missing.items() if indices)


_queues: dict[tuple[object, ...], Queue] = {}


def _reset_after_fork() -> None:
    """Each is reset in place, because the sweeps that the child inherits still refer to it."""
    for queue in _queues.values():
        queue.reset_after_fork()


after_fork.in_every_child(_reset_after_fork)


def shared(user: int, controller: Controller) -> Queue:
    key = (os.environ.get("SLURM_CONF"), user, controller)
    return _queues.get(key) or _queues.setdefault(key, Queue(user, controller))
