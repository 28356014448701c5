"""What the runners have recorded of each task's use of files, variables, packages and other sweeps."""

from __future__ import annotations

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from ...picklerunner.dependencies import entries
from ...picklerunner.dependencies.entries import WHOLE_PROCESS, Entry
from ..hosts.connection import host_for
from ..state import State
from ..store.attempt_log import starts_until
from ..store.descriptions import Submission
from ..tracking.snapshots import SweepSnapshot

T = TypeVar("T")

# It stands for the entries of a file that cannot be parsed.
DAMAGED = "damaged"
_MOST_FINDINGS_FROM_A_SITE = 100


class Attempt(NamedTuple):
    submission: int
    element: int
    number: int


class Process(NamedTuple):
    attempt: Attempt
    # Its rank, or in a packed element the number of its task process.
    writer: int


class _Findings(Generic[T]):
    """What has changed of all that one process has used."""

    def __init__(self) -> None:
        # For each site, each finding with the start of the first task that it concerns.
        self.by_site: dict[int, dict[T, int]] = defaultdict(dict)
        self.sites_of_task: dict[int, set[int | None]] = defaultdict(set)

    def inherited(self, task: int, start: int) -> Iterator[T]:
        """Modules last from task to task. So a task that skips a read which an earlier task has made at some
        place in the code may have had the content from a cache.
        """
        for site, findings in self.by_site.items():
            if site == WHOLE_PROCESS or site not in self.sites_of_task.get(task, ()):
                first_few = itertools.islice(findings.items(), _MOST_FINDINGS_FROM_A_SITE)
                yield from (finding for finding, first in first_few if first < start)


class Used:
    """Submissions of a release that recorded nothing have no entries."""

    def __init__(self, sweep: SweepSnapshot) -> None:
        self._sweep = sweep
        self._entries: dict[Process, list[Entry]] = {}
        by_host: dict[object, list[Submission]] = defaultdict(list)
        for submission in (owner.submission for owner in sweep.submissions.values()):
            if submission.has_records_of_use and submission.tasks_by_element:
                by_host[submission.options.get("host")].append(submission)
        for submissions in by_host.values():
            questions = [("texts", str(submission.node_folder.used)) for submission in submissions]
            for submission, texts in zip(
                submissions, host_for(submissions[0].options).look(questions), strict=True
            ):
                for name, text in texts.items():
                    if numbers := submission.folder.parse_used(name):
                        element, attempt, writer = numbers
                        self._entries[Process(Attempt(submission.number, element, attempt), writer)] = _parse(
                            text
                        )

    def entries(self, *kinds: str) -> Iterator[tuple[Submission, Entry]]:
        for process, stored in self._entries.items():
            submission = self._sweep.submissions[process.attempt.submission].submission
            yield from ((submission, entry) for entry in stored if entry.kind in kinds)

    def paths(self, *kinds: str) -> set[str]:
        return {entry.name for _, entry in self.entries(*kinds)}

    @property
    def observed(self) -> set[str]:
        """The files that tasks were seen to read or to write."""
        return self.paths(entries.READ, entries.WROTE, entries.ALTERED)

    def concerning(
        self, tasks: Collection[int], examine: Callable[[Submission, Entry], Iterable[T]]
    ) -> dict[int, list[T]]:
        """For each of the tasks that has any, what ``examine`` finds in the entries that it depends on.

        Of an attempt that has no result, only what it had used before it last saved something counts.
        """
        own: dict[tuple[Attempt, int], list[tuple[T, bool]]] = defaultdict(list)
        of_process: dict[Process, _Findings[T]] = defaultdict(_Findings)
        for process, stored in self._entries.items():
            submission = self._sweep.submissions[process.attempt.submission].submission
            last_saved = {
                entry.task: place for place, entry in enumerate(stored) if entry.kind == entries.SAVED
            }
            for place, entry in enumerate(stored):
                for finding in examine(submission, entry):
                    # A file that an attempt has missed, and so failed, is no reason to distrust the next.
                    was_missing = entry.kind in (entries.READ, entries.NAMED) and entry.value is None
                    is_saved = place < last_saved.get(entry.task, 0) and not was_missing
                    own[process.attempt, entry.task].append((finding, is_saved))
                    if entry.site is not None:
                        of_process[process].by_site[entry.site].setdefault(finding, entry.start)
            for entry in stored if process in of_process else ():
                of_process[process].sites_of_task[entry.task].add(entry.site)

        def findings(task: int) -> Iterator[T]:
            has_result = not self._sweep.verdict(task).cause
            for process, start in self._starts(task):
                of_attempt = own.get((process.attempt, task), ())
                yield from (finding for finding, is_saved in of_attempt if has_result or is_saved)
                if process in of_process:
                    yield from of_process[process].inherited(task, start)
                has_result = False

        found = {task: list(dict.fromkeys(findings(task))) for task in (tasks if own else ())}
        return {task: of_task for task, of_task in found.items() if of_task}

    def _starts(self, task: int) -> Iterator[tuple[Process, int]]:
        """The task's latest start, and those before it as far as each has gone on from its forerunner."""
        sweep = self._sweep
        is_done = sweep.verdict(task).state is State.DONE
        for owner in reversed(sweep.history_of(task)):
            for start in reversed(starts_until(owner.tasks[task].start)):
                attempt = Attempt(owner.submission.number, start.element, start.attempt)
                yield Process(attempt, start.writer), start.record.payload_offset
                if is_done and (attempt, task) not in self._continued:
                    return

    @functools.cached_property
    def _continued(self) -> set[tuple[Attempt, int]]:
        written = self.paths(entries.WROTE, entries.ALTERED)
        return {
            (process.attempt, entry.task)
            for process, stored in self._entries.items()
            for entry in stored
            if entry.kind == entries.CONTINUED or (entry.kind == entries.READ and entry.name in written)
        }


def _parse(text: str) -> list[Entry]:
    """A task's later entry on the same thing replaces its earlier one. A last line may be unfinished."""
    try:
        stored = json.loads("[" + text.rpartition("\n")[0].replace("\n", ",") + "]")
        parsed = (Entry(*fields[: len(Entry._fields)]) for fields in stored)
        return list({_subject(entry) or place: entry for place, entry in enumerate(parsed)}.values())
    except (ValueError, TypeError):
        return [Entry(-1, -1, WHOLE_PROCESS, DAMAGED, "", None)]


def _subject(entry: Entry) -> tuple[object, ...] | None:
    subject = entry.task, entry.kind, entry.name
    if entry.kind == entries.OUTCOME:
        return *subject, entry.value[0]
    if entry.kind == entries.LISTED:
        return *subject, *entry.value["patterns"]
    return subject if entry.kind in (entries.READ, entries.NAMED) else None
