"""The elements of a local run that wait for the tasks among their arguments."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from ...errors import PickleSubmitError
from ...picklerunner.format.layout import SubmissionFolder
from ..store.descriptions import Submission, Upstream
from ..store.outage import SECONDS_FOR_AWAITED_FOLDER, is_gone_for_good
from ..store.scheduler_log import SchedulerLog, blocked_note, cancel_note
from ..tracking import followers
from ..tracking.followers import Missing, View
from ..tracking.sweep_tracker import SweepTracker

# Looking at the inputs may take this share of the supervisor's time.
_LOOKING_SHARE = 0.1


class Followers:
    def __init__(self, folder: SubmissionFolder, scheduler_log: SchedulerLog) -> None:
        self._submission, self._notes = Submission.read(folder), scheduler_log
        self.waiting = sorted(self._submission.tasks_by_element)
        self._trackers: dict[str, SweepTracker] = {}
        self._away_since: dict[str, float] = {}
        self._next_look = 0.0

    def release(self, is_cancelled: Callable[[int], bool]) -> list[int]:
        """The elements that wait no longer. Tasks whose input has failed are noted as cancelled."""
        if not self.waiting or (began := time.monotonic()) < self._next_look:
            return []
        submission, live = self._submission, [e for e in self.waiting if not is_cancelled(e)]
        tasks = {task for element in live for task in submission.tasks_by_element[element]}
        tasks -= self._notes.cancelled
        views = list(map(self._view_of, submission.upstream))
        review = followers.review(submission.upstream, views, tasks, allow_failed=submission.allows_failed)
        if review.blocked:
            self._notes.publish([*blocked_note(review.blocked), *cancel_note(sorted(review.blocked))])
        held = followers.held_elements(submission, live, review)
        released = [element for element in self.waiting if element not in held]
        self.waiting = sorted(held)
        self._next_look = began + (time.monotonic() - began) / _LOOKING_SHARE
        return released

    def has_only_cancelled_tasks(self, element: int) -> bool:
        """A packed element can take any element's tasks."""
        by_element = self._submission.tasks_by_element
        elements = by_element if self._submission.packed else [element]
        return all(self._notes.cancelled.issuperset(by_element[own]) for own in elements)

    def _view_of(self, earlier: Upstream) -> View | Missing:
        path = earlier.paths[0]
        try:
            # A tracker would wait for the folder, and meanwhile this process would heed no cancellation.
            os.stat(path)
            self._trackers[path] = self._trackers.get(path) or SweepTracker.at_any_of([path])
            view = self._trackers[path].view()
        except (OSError, PickleSubmitError) as error:
            self._trackers.pop(path, None)
            away_for = time.monotonic() - self._away_since.setdefault(path, time.monotonic())
            is_gone = is_gone_for_good([path], error) or away_for > SECONDS_FOR_AWAITED_FOLDER
            return Missing.GONE if is_gone else Missing.AWAY
        self._away_since.pop(path, None)
        return view
