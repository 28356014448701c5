"""The Slurm back end for a submission whose real folder is on another host.

    ask() -> Slurm's answer, then a pull in a thread -> only now is that answer given out

So, as on a shared disk, a job that an answer calls ended has shown all that it wrote.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from ....errors import PickleSubmitError, Unreachable, warn
from ....picklerunner.format.records import Chunks
from ...settings import settings
from ...store.descriptions import Submission
from ...store.scheduler_log import SchedulerLog
from ..base import Answer, StagedSubmission
from ..slurm.backend import SlurmBackend
from . import workdirs
from .mirror import Mirror

_SHORTEST_GAP, _LONGEST_GAP = 0.2, 2.0
_SECONDS_FOR_LOGS = 10.0


class SshBackend(SlurmBackend):
    def __init__(self, submission: Submission, scheduler_log: SchedulerLog) -> None:
        super().__init__(submission, scheduler_log)
        self._mirror = Mirror(submission)
        self._vouched: Answer | None = None
        self._pull: threading.Thread | None = None
        self._pull_began = self._pull_ended = -float("inf")
        self._last_success = submission.created
        self._brought_news = False
        self._trouble: str | None = None
        self._warned = False

    def start(self, parts: Sequence[StagedSubmission]) -> None:
        self._mirror.upload([part.submission for part in parts])
        if self._submission.tasks_by_element:
            super().start(parts)

    def discard(self, parts: Sequence[StagedSubmission]) -> None:
        self._mirror.discard([part.submission for part in parts])

    def answer(self) -> Answer | None:
        return self._vouched

    def ask(self, elements: Collection[int], since: float, patience: float) -> None:
        deadline = time.monotonic() + patience
        super().ask(elements, since, patience)
        answer, now = super().answer(), time.monotonic()
        gap = min(max(_SHORTEST_GAP, (now - since) / 300), _LONGEST_GAP)
        is_due = now >= self._pull_ended + (_SHORTEST_GAP if patience else gap)
        if is_due or (answer is not self._vouched and not self._trouble):
            self._begin_pull(answer)
        self._await_pull(min(deadline, self._pull_began + patience))

    def fetch_logs(self, element: int) -> None:
        is_recent = time.monotonic() < self._pull_ended + _SHORTEST_GAP and not self._brought_news
        if not is_recent and not self._mirror.is_settled(element):
            self._await_pull(self._pull_began + _SECONDS_FOR_LOGS)  # It may have begun before the output.
            self._begin_pull(self._vouched)
            self._await_pull(self._pull_began + _SECONDS_FOR_LOGS)

    def fetch_workdir(self, task: int, only: str | None) -> None:
        workdirs.fetch(self._submission, task, only)

    def fetch_again(self, outcomes: Path) -> None:
        self._await_pull(time.monotonic() + settings.command_timeout)
        self._mirror.mark_for_refetch(outcomes)
        self._begin_pull(self._vouched)
        self._await_pull(time.monotonic() + settings.command_timeout)

    def send_note(self, note: Chunks) -> None:
        self._mirror.send_note(note)

    def send_flags(self, flags: Sequence[Path]) -> None:
        self._mirror.send_flags(flags)

    def delete(self) -> None:
        self._mirror.remove_sweep()

    def _warn_of_silence(self) -> None:
        if not self._trouble:  # A broken connection has a warning of its own.
            super()._warn_of_silence()

    def _begin_pull(self, answer: Answer | None) -> None:
        if not (self._pull and self._pull.is_alive()):
            offsets = {job.id: job.offset for job in self._scheduler_log.jobs.values()}
            self._pull_began = time.monotonic()
            self._pull = threading.Thread(target=self._fetch, args=[answer, offsets], daemon=True)
            self._pull.start()

    def _await_pull(self, deadline: float) -> None:
        if self._pull:
            self._pull.join(max(0.0, deadline - time.monotonic()))
        if self._trouble and time.time() - self._last_success > settings.grace and not self._warned:
            self._warned = True
            warn(f"{self._trouble}\nThe tasks go on. Until it is back, you see what was last fetched.")

    def _fetch(self, answer: Answer | None, offsets: dict[str, int]) -> None:
        try:
            self._brought_news = self._mirror.pull(offsets)
            self._vouched, self._trouble, self._warned = answer, None, False
            self._last_success = time.time()
        except (PickleSubmitError, OSError) as error:
            self._trouble = (
                str(error) if isinstance(error, Unreachable) else f"Cannot fetch outcomes: {error}"
            )
        self._pull_ended = time.monotonic()
