"""Which tasks were given other code than today's: the function, what it reaches, and the user's files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ...errors import SerializationError
from ...picklerunner import events, records
from ...picklerunner import surroundings as stored_state
from ..items import Call, name_of
from ..store.descriptions import PYTHON_VERSION, Submission
from ..tracking.snapshots import SweepSnapshot
from ..usercode.definitions import AsStored, ChangedFiles, differences, todays_definitions
from ..usercode.fingerprint import Fingerprints
from ..usercode.places import Place
from ..usercode.surroundings import Surroundings
from .change import Change, Changes, merged
from .stored_calls import NO_LONGER_THERE, StoredCalls


class CodeComparison:
    def __init__(
        self, sweep: SweepSnapshot, stored: StoredCalls, fn: Callable[..., Any], today: Fingerprints
    ) -> None:
        self._sweep, self._stored, self._fn, self._today = sweep, stored, fn, today
        self._digest = today.of(fn)
        names = {name for definitions in stored.definitions.values() for name in definitions}
        today.of(todays_definitions(names))
        self._state_of_modules = functools.cache(_state_of_modules)
        # Every short string in the stored code and arguments that were compared.
        self.texts: set[str] = set()

    def changes(
        self, tasks: Collection[int], call_of: Callable[[int], Call | None], observed: Collection[str]
    ) -> Changes:
        """``call_of`` gives a task's arguments with today's classes, where they are at hand.

        ``observed`` are the files that tasks were seen to read or write. They count as inputs, not as code.

        Raises:
            SerializationError: A stored function cannot be read.
        """
        by_owner = self._sweep.by_owner(tasks).items()
        return merged(*(self._changes_in(number, owned, call_of, observed) for number, owned in by_owner))

    def _changes_in(
        self, number: int, tasks: list[int], call_of: Callable[[int], Call | None], observed: Collection[str]
    ) -> Changes:
        origin, today = self._origin_of(number), self._today
        loader = AsStored(self._sweep.folder)
        old = loader.fingerprints()
        for_all = list(self._changes_around_function(origin, loader, old))
        in_items = self._stored.definitions.get(number, {}) | self._stored.definitions.get(origin.number, {})
        edited = differences(in_items | old.definitions, today.definitions)
        of_function = today.definitions_in(self._fn) if edited else set()
        for_all += [Change.to(name, today.definitions[name]) for name in edited if name in of_function]
        of_items = [Change.to(name, today.definitions[name]) for name in edited if name not in of_function]
        texts = old.texts | self._stored.texts.get(number, set())
        self.texts |= texts
        files = ChangedFiles(origin, texts, observed)

        def changes_of(task: int) -> list[Change]:
            found = list(for_all)
            if of_items:
                call = call_of(task)
                reached = today.definitions_in((call.args, call.kwargs)) if call else today.definitions
                found += [change for change in of_items if change.name in reached]
            if files.checksums:
                used = files.among(self._sweep.usage(task))
                found += [Change(f"file {path}", str(files.checksums[path])) for path in used]
            return found

        return {task: changes_of(task) for task in tasks} if for_all or of_items or files.checksums else {}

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
    ) -> Iterator[Change]:
        other_function = Change.to(f"function {name_of(self._fn)}", self._digest)
        if origin.python_version != PYTHON_VERSION:  # Its code can neither be loaded nor compared.
            yield Change.to(f"function {name_of(self._fn)}", (self._digest, self._today.definitions))
            return
        try:
            stored = {record.event: record for record in records.read_all(origin.folder.function)}
            digest = old.of(loader.load(stored[events.FUNCTION]))
            if definitions := stored.get(events.DEFINITIONS):
                old.of(loader.load(definitions))
            # The first release stored no state, and carried none to its tasks.
            state = stored.get(events.SURROUNDINGS)
            facts = stored_state.Facts.of(state) if state else stored_state.Facts()
            values = loader.load(state) if state and state.payload_size else []
        except NO_LONGER_THERE:
            yield other_function
            return
        except Exception as error:
            raise SerializationError(
                f"The function in {origin.folder.function} cannot be read: {type(error).__name__}: {error}"
            ) from error
        if digest != self._digest:
            yield other_function
        modules = self._state_of_modules(frozenset(facts.needed))
        now = {str(Place.of(change)): change.value for change in modules.changes} | dict(
            modules.parsed_arguments()
        )
        for name in modules.differences(facts, values, old.of, self._today.of):
            by_content = Fingerprints(lambda _: None)
            yield Change.to(
                f"value {name}", (by_content.of(now.get(name)), sorted(by_content.definitions.items()))
            )


def _state_of_modules(needed: frozenset[str]) -> Surroundings:
    today = Surroundings(set(needed), ())
    today.find_changes(stale_files=())
    return today
