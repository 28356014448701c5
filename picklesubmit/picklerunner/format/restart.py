"""Whether an element runs again after an attempt.

The local supervisor calls this. On a cluster launch.sh applies the same rules in bash, because Python may be
usable only after the user's set-up commands. test_restart_rules.py runs one table against both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .protocol import CONCLUDED, EXIT_CANNOT_WRITE, FINISHED, WANTS_REQUEUE, WANTS_TO_CONTINUE, Ending

LAST_LINES = (FINISHED, CONCLUDED, WANTS_REQUEUE, WANTS_TO_CONTINUE)


class Rules(NamedTuple):
    packed: bool
    ranks: int
    retries: int
    max_requeues: int
    may_requeue: bool
    requeue_exit_code: int | None


class AttemptReport(NamedTuple):
    status: int
    # The size in bytes of all its files of outcomes.
    written: int
    # The last line of each of those files, if it is one of ``LAST_LINES``.
    last_lines: Sequence[bytes]
    # True if the attempt was ended from outside, as by a cancellation or the time limit.
    stopped: bool


def ending_of(attempt: AttemptReport, earlier: Sequence[Ending], rules: Rules) -> Ending:
    """``earlier`` has the endings of the element's earlier attempts."""
    if attempt.last_lines.count(FINISHED) == rules.ranks:
        return Ending.DONE
    if attempt.stopped:
        return Ending.STOPPED
    wanted = _packed_wants(attempt) if rules.packed else _lone_wants(attempt, earlier, rules)
    if wanted is Ending.REQUEUE and earlier.count(Ending.REQUEUE) >= rules.max_requeues:
        return Ending.OUT_OF_REQUEUES
    if wanted in (Ending.REQUEUE, Ending.CONTINUE) and not rules.may_requeue:
        return Ending.REQUEUE_REFUSED
    return wanted


def _lone_wants(attempt: AttemptReport, earlier: Sequence[Ending], rules: Rules) -> Ending:
    if WANTS_REQUEUE in attempt.last_lines or attempt.status == rules.requeue_exit_code:
        return Ending.REQUEUE
    # If nothing was written, the task never started, and another try would fail in the same way.
    may_retry = attempt.written and earlier.count(Ending.RETRY) < rules.retries
    return Ending.RETRY if may_retry else Ending.FAILED


def _packed_wants(attempt: AttemptReport) -> Ending:
    """The packer applies ``retries`` and ``requeue_exit_code`` to each task, so they do not count here."""
    if WANTS_TO_CONTINUE in attempt.last_lines:
        return Ending.CONTINUE
    if WANTS_REQUEUE in attempt.last_lines:
        return Ending.REQUEUE
    if CONCLUDED in attempt.last_lines or not attempt.written or attempt.status == EXIT_CANNOT_WRITE:
        return Ending.FAILED
    return Ending.RETRY  # The packer was killed. The next attempt charges the tasks that were running.
