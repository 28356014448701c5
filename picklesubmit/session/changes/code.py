"""Which tasks were given other code than today's: the function, what it reaches, and the user's files."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...errors import SerializationError
from ...picklerunner.dependencies import entries
from ...picklerunner.dependencies.entries import Entry
from ...picklerunner.format import events, records
from ...picklerunner.script_state import restore as stored_state
from ..compare.fingerprint import Fingerprints
from ..compare.stored_code import AsStored, ChangedFiles, differences, todays_definitions
from ..items import Call, name_of
from ..script_state import patches
from ..store.descriptions import PYTHON_VERSION, Submission
from ..tracking.snapshots import SweepSnapshot
from .change import Change, Changes, merged
from .script_state import Difference, ScriptState
from .stored_calls import NO_LONGER_THERE, StoredCalls
from .used import Used

_READ_COMMAND_LINE = ("argv", "parse_args", "parse_known_args")


class CodeComparison:
    def __init__(
        self, sweep: SweepSnapshot, stored: StoredCalls, fn: Callable[..., Any], today: Fingerprints
    ) -> None:
        self._sweep, self._stored, self._fn, self._today = sweep, stored, fn, today
        patches.note_originals()
        self._digest = today.of(fn)
        names = {name for definitions in stored.definitions.values() for name in definitions}
        today.of(todays_definitions(names))
        self._state_of_script = functools.cache(ScriptState)
        # Every short string in the stored code and arguments that were compared.
        self.texts: set[str] = set()

    def changes(self, tasks: Collection[int], call_of: Callable[[int], Call | None], used: Used) -> Changes:
        """``call_of`` gives a task's arguments with today's classes, where they are at hand.

        Raises:
            SerializationError: A stored function cannot be read.
        """
        by_owner = self._sweep.by_owner(tasks).items()
        return merged(*(self._changes_in(number, owned, call_of, used) for number, owned in by_owner))

    def _changes_in(
        self, number: int, tasks: list[int], call_of: Callable[[int], Call | None], used: Used
    ) -> Changes:
        origin, today = self._origin_of(number), self._today
        loader = AsStored(self._sweep.folder)
        old = loader.fingerprints()
        around = list(self._changes_around_function(origin, loader, old))
        # A library's settings and the command line concern only the tasks that have used them.
        for_all = [change for subject, change in around if not subject or subject in sys.stdlib_module_names]
        by_use = _by_use(self._sweep, used, tasks, around, old.texts)
        in_items = self._stored.definitions.get(number, {}) | self._stored.definitions.get(origin.number, {})
        edited = differences(in_items | old.definitions, today.definitions)
        of_function = today.definitions_in(self._fn) if edited else set()
        for_all += [Change.to(name, today.definitions[name]) for name in edited if name in of_function]
        of_items = [Change.to(name, today.definitions[name]) for name in edited if name not in of_function]
        texts = old.texts | self._stored.texts.get(number, set())
        self.texts |= texts
        # Files that tasks were seen to read or write count as inputs, not as code.
        files = ChangedFiles(origin, texts, used.observed)

        def changes_of(task: int) -> list[Change]:
            found = list(for_all)
            if of_items:
                call = call_of(task)
                reached = today.definitions_in((call.args, call.kwargs)) if call else today.definitions
                found += [change for change in of_items if change.name in reached]
            if files.checksums:
                paths = files.among(self._sweep.usage(task))
                found += [Change(f"file {path}", str(files.checksums[path])) for path in paths]
            return found

        is_changed = for_all or of_items or files.checksums
        return merged({task: changes_of(task) for task in tasks} if is_changed else {}, by_use)

    def _origin_of(self, number: int) -> Submission:
        """The submission that has the code to compare with."""
        submissions = [owner.submission for owner in self._sweep.submissions.values()]
        origin = self._sweep.submissions[self._sweep.submissions[number].submission.code_from].submission
        if origin.has_records_of_use:
            return origin
        # Earlier releases did not store what the user had accepted: giving a function accepted everything.
        return next(s for s in reversed(submissions) if s.code_from == s.number and not s.has_records_of_use)

    def _changes_around_function(
        self, origin: Submission, loader: AsStored, old: Fingerprints
    ) -> Iterator[Difference]:
        other_function = Difference("", Change.to(f"function {name_of(self._fn)}", self._digest))
        if origin.python_version != PYTHON_VERSION:  # Its code can neither be loaded nor compared.
            yield Difference(
                "", Change.to(f"function {name_of(self._fn)}", (self._digest, self._today.definitions))
            )
            return
        try:
            in_file = records.read_all(origin.folder.function)
            stored = {record.event: record for record in in_file}
            digest = old.of(loader.load(stored[events.FUNCTION]))
            if definitions := stored.get(events.DEFINITIONS):
                old.of(loader.load(definitions))
            # The first release stored no state, and carried none to its tasks.
            state = stored.get(events.SCRIPT_STATE)
            facts = stored_state.Facts.of(state) if state else stored_state.Facts()
            of_state = (
                r for r in in_file if r.event in (events.SCRIPT_STATE, events.CHANGES) and r.payload_size
            )
            values = [value for record in of_state for value in loader.load(record)]
        except NO_LONGER_THERE:
            yield other_function
            return
        except Exception as error:
            raise SerializationError(
                f"The function in {origin.folder.function} cannot be read: {type(error).__name__}: {error}"
            ) from error
        if digest != self._digest:
            yield other_function
        yield from self._state_of_script(frozenset(facts.needed)).differences(facts, values)


def _by_use(
    sweep: SweepSnapshot, used: Used, tasks: list[int], around: list[Difference], texts: Collection[str]
) -> Changes:
    """``texts`` are those of the stored code, by which a task that has not ended is judged."""
    around = [entry for entry in around if entry.subject and entry.subject not in sys.stdlib_module_names]
    if not around:
        return {}

    def examine(_: Submission, entry: Entry) -> list[Change]:
        subjects = entry.value["imported"] if entry.kind == entries.PACKAGES else [entry.name]
        return [change for subject, change in around if subject in subjects]

    named = {*texts, *[entries.COMMAND_LINE] * any(name in texts for name in _READ_COMMAND_LINE)}
    likely = [change for subject, change in around if subject in named]
    unfinished = {task: likely for task in tasks if likely and not sweep.verdict(task).final}
    return merged(used.concerning(tasks, examine), unfinished)
