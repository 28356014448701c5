"""A task's state, as a pure function of the evidence.

Our own files speak first: outcomes, then the launcher's marker. The scheduler explains what they cannot.
Only a stored value proves success, and silence proves nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..picklerunner.format.protocol import EXIT_CANNOT_WRITE, RUNS_AGAIN, Ending, Marker

NOT_SUBMITTED = "not submitted"
WAITS_ITS_TURN = "waits for a free element"
NOT_QUEUED_YET = "not queued yet: "
WAITS_FOR_ROOM = f"{NOT_QUEUED_YET}it waits for room in the queue"
WAITS_FOR_SWEEP = f"{NOT_QUEUED_YET}it waits for the sweep that it depends on"
WAITS_FOR_INPUTS = f"{NOT_QUEUED_YET}it waits for the tasks among its arguments"
WAITS_FOR_CLIENT = f"{NOT_QUEUED_YET}the nodes cannot queue jobs, so a client must wait for the sweep"
GETS_MORE = {"mem": "goes again with more memory", "time": "goes again with more time"}
# Two states of our own: the scheduler no longer knows the element's array, or knows only the rest of it.
ABSENT = "ABSENT"
DROPPED = "DROPPED"


class State(str, Enum):
    """Where a task is in its life. Each member equals its lower-case name."""

    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


class Cause(Enum):
    OWN = auto()  # The task raised or crashed.
    SETUP = auto()
    OUT_OF_MEMORY = auto()
    TIME_LIMIT = auto()
    DEADLINE = auto()
    PREEMPTED = auto()
    NODE_FAILURE = auto()
    CANCELLED = auto()
    HALTED = auto()  # It was cancelled, since ``max_failures`` had been reached or a search had stopped.
    OUT_OF_REQUEUES = auto()
    REQUEUE_REFUSED = auto()
    FOLDER_UNUSABLE = auto()
    SCRIPT_KILLED = auto()
    REFUSED = auto()  # Slurm would not queue it, when its turn came.
    DAMAGED = auto()
    LOST = auto()


class ElementStatus(NamedTuple):
    """What a scheduler says of one element, in Slurm's words."""

    state: str
    job: str | None = None
    reason: str | None = None
    # "code:signal"
    exit_code: str = ""

    @property
    def ended(self) -> bool:
        """A state that we do not know is never an end."""
        return self.state in _CAUSE_BY_END or self.state in ("COMPLETED", "FAILED", ABSENT, DROPPED)


@dataclass(frozen=True, slots=True)
class Evidence:
    stored: bool = False  # Every rank has stored a value.
    marker: Marker | None = None  # Of the latest attempt, as are the next four.
    raised: bool = False
    damaged: bool = False
    caught_up: bool = True
    logged_state: str | None = None
    # The scheduler's word, if it is newer than the files or is its last.
    status: ElementStatus | None = None
    submitted: bool = True
    # The grace period for late files has passed.
    overdue: bool = False


class Verdict(NamedTuple):
    state: State
    cause: Cause | None = None
    reason: str | None = None
    # The attempt is over, and only the scheduler can say why.
    provisional: bool = False

    @property
    def final(self) -> bool:
        return self.state not in (State.PENDING, State.RUNNING)


_CAUSE_BY_END = {
    "CANCELLED": Cause.CANCELLED,
    "TIMEOUT": Cause.TIME_LIMIT,
    "DEADLINE": Cause.DEADLINE,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "PREEMPTED": Cause.PREEMPTED,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
}
_CAUSE_BY_ENDING = {
    Ending.OUT_OF_REQUEUES: Cause.OUT_OF_REQUEUES,
    Ending.REQUEUE_REFUSED: Cause.REQUEUE_REFUSED,
    Ending.HALTED: Cause.HALTED,
}
_WAITING = {
    "PENDING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
    "RESV_DEL_HOLD",
    "EXPEDITING",
}
_KILLED_OR_TERMINATED = {137, 143}
# The batch script could not write its marker, or Slurm could not open its log.
_FOLDER_EXIT_CODES = {f"{EXIT_CANNOT_WRITE}:0", "0:53"}


def decide(evidence: Evidence) -> Verdict:
    marker, status = evidence.marker, evidence.status
    if evidence.stored:
        return Verdict(State.DONE)
    if status and status.state in _WAITING:
        return Verdict(State.PENDING, reason=status.reason)
    if status and status.state == "RUNNING" and (marker is None or marker.job != status.job):
        return Verdict(State.RUNNING)
    if marker and speaks_for_itself(marker):
        return _from_files(evidence, marker)
    if status and status.ended:
        return _from_end(evidence, status)
    if marker is None or marker.ending in RUNS_AGAIN:
        reason = status.reason if status else None
        return Verdict(State.PENDING, reason=reason if evidence.submitted else NOT_SUBMITTED)
    return Verdict(State.RUNNING, provisional=marker.ending is not None)


def decide_packed(element: Verdict, own_cause: Cause | None, *, is_running: bool) -> Verdict:
    """A packed task without a value shares its element's fate, unless it has met one of its own."""
    if own_cause:
        return _failure(own_cause)
    if element.state is State.RUNNING and not is_running:
        return Verdict(State.PENDING, reason=WAITS_ITS_TURN)
    return element


def speaks_for_itself(marker: Marker) -> bool:
    if marker.ending is Ending.FAILED:
        # srun also gives 1, with nothing written, when a job is ended before its ranks start.
        return marker.status not in _KILLED_OR_TERMINATED and (marker.status, marker.written) != (1, 0)
    return marker.ending is Ending.DONE or marker.ending in _CAUSE_BY_ENDING


def _from_files(evidence: Evidence, marker: Marker) -> Verdict:
    if marker.ending and marker.ending in _CAUSE_BY_ENDING:
        return _failure(_CAUSE_BY_ENDING[marker.ending])
    if not (evidence.caught_up or evidence.overdue):  # What is yet to arrive may change the cause.
        return Verdict(State.RUNNING)
    if evidence.logged_state in ("OUT_OF_MEMORY", "NODE_FAIL") and marker.ending is not Ending.DONE:
        return _failure(_CAUSE_BY_END[evidence.logged_state])
    if evidence.damaged:
        return _failure(Cause.DAMAGED)
    if marker.ending is Ending.DONE or not evidence.caught_up:
        return _lost_once_overdue(evidence)
    if marker.status == EXIT_CANNOT_WRITE and not evidence.raised:
        return _failure(Cause.FOLDER_UNUSABLE)
    return _failure(Cause.OWN if marker.written else Cause.SETUP)


def _from_end(evidence: Evidence, status: ElementStatus) -> Verdict:
    marker = evidence.marker
    # A log's reason is stale once the element has been requeued.
    logged = None if marker and marker.ending in RUNS_AGAIN else evidence.logged_state
    if logged == "OUT_OF_MEMORY":  # Some clusters call that a failure or a cancellation.
        return _failure(Cause.OUT_OF_MEMORY)
    if cause := _CAUSE_BY_END.get(status.state) or _CAUSE_BY_END.get(logged or ""):
        return _failure(cause)
    if status.state == DROPPED and (marker is None or marker.ending in RUNS_AGAIN):
        return _failure(Cause.CANCELLED)
    if marker and marker.ending in (Ending.FAILED, Ending.STOPPED):
        return _from_files(evidence, marker)
    if evidence.raised and not (marker and marker.ending):
        return _failure(Cause.OWN)
    if status.exit_code in _FOLDER_EXIT_CODES:
        return _failure(Cause.FOLDER_UNUSABLE)
    if status.state == "FAILED" and signal_in(status.exit_code):
        return _failure(Cause.SCRIPT_KILLED)
    return _lost_once_overdue(evidence)


def signal_in(exit_code: str) -> int:
    """Zero if none."""
    return int(exit_code.partition(":")[2] or 0)


def _lost_once_overdue(evidence: Evidence) -> Verdict:
    return _failure(Cause.LOST) if evidence.overdue else Verdict(State.RUNNING)


def _failure(cause: Cause) -> Verdict:
    return Verdict(State.CANCELLED if cause in (Cause.CANCELLED, Cause.HALTED) else State.FAILED, cause)
