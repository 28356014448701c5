"""Which of the values and settings that a script gave its tasks are different today."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...picklerunner.dependencies import entries
from ...picklerunner.pickling import pickles
from ...picklerunner.script_state.changes import Change as StateChange
from ...picklerunner.script_state.changes import LeftBehind
from ...picklerunner.script_state.restore import Facts
from ...picklerunner.system.user_modules import is_users_code, user_modules
from ..compare.fingerprint import Fingerprints
from ..compare.stored_code import differences
from ..script_state import outlines
from ..script_state.capture import ScriptStateCapture, command_line, is_compared
from ..usercode.places import ABSENT, Place
from .change import Change

_CACHE = re.compile(r"(?i)(.*_)?(cache|memo)s?")


class Difference(NamedTuple):
    # It concerns only the tasks that use this library, or the command line. With "" it concerns all.
    subject: str
    change: Change


class ScriptState:
    """Today's, for the modules that a stored submission needed."""

    def __init__(self, needed: frozenset[str]) -> None:
        self._today = ScriptStateCapture(needed, ())

    @functools.cached_property
    def _changes(self) -> dict[Place, StateChange]:
        return _by_place(self._today.changes())

    def differences(self, facts: Facts, stored: Sequence[tuple[Any, ...]]) -> Iterator[Difference]:
        yield from self._in_command_line(facts)
        old, new = _by_place(list(map(StateChange._make, stored))), self._changes
        around_old = {holder for place in old for holder in place.with_holders()}
        users = {"__main__", *user_modules(), *facts.needed}
        for place, change in (new | old).items():
            value = place.value()
            if change.how in ("set", "register", "bind"):
                value = new[place].value if place in new else ABSENT
            if place in old:
                is_same = _is_same(change, value)
            else:
                # What overlaps a stored change is compared along with that one.
                is_same = place in around_old or not old.keys().isdisjoint(place.with_holders())
                # Earlier releases, known by having no seeds, stored no settings or patches.
                is_same |= place.module not in users and not facts.seeds
            if is_same or self._is_harmless(change, is_in_both=place in old and place in new):
                continue
            if not self._today.varies(place):
                name = f"{'setting' if change.how == 'set' else 'value'} {place.variable}"
                subject = "" if place.module in users else place.module.partition(".")[0]
                yield Difference(subject, Change.to(name, _digest(value)))

    def _in_command_line(self, facts: Facts) -> list[Difference]:
        parsed = [
            Difference("", Change.to(f"value {name}", text))
            for name, text in self._today.parsed_arguments()
            if facts.parsed.get(name, text) != text
        ]
        if parsed or list(facts.argv[1:]) == (arguments := command_line()[1:]):
            return parsed
        return [Difference(entries.COMMAND_LINE, Change.to("the command line", arguments))]

    def _is_harmless(self, change: StateChange, *, is_in_both: bool) -> bool:
        """Whether it is only a cache that has filled, or a definition that was added for a longer grid."""
        place = Place.of(change)
        if change.how == "set" or self._today.is_assigned(place):
            return False
        names = [step for step in place.path if isinstance(step, str)]
        is_scalar = pickles.are_scalars([change.value])
        is_entry = isinstance(place.path[-1], tuple)
        if any(map(_CACHE.fullmatch, names if is_entry or not is_scalar else names[:-1])):
            return True
        if is_in_both:
            return False
        was_there = outlines.at(self._today.fresh.modules, place) is not None
        if callable(change.value) and is_users_code(change.value):
            return place.module == "__main__" or (is_entry and not was_there)
        # A private name that only its own module has set is mostly made on first use.
        return names[0].startswith("_") and (not is_scalar or is_entry)


def _digest(value: object) -> object:
    by_content = Fingerprints(lambda _: None)
    return by_content.of(None if value is ABSENT else value), sorted(by_content.definitions.items())


def _by_place(changes: Sequence[StateChange]) -> dict[Place, StateChange]:
    return {Place.of(change): change for change in changes if change.how != "set" or is_compared(change)}


def _is_same(stored: StateChange, today: Any) -> bool:
    if isinstance(stored.value, LeftBehind):
        return True
    if stored.how == "delete" or today is ABSENT:
        return stored.how == "delete" and today is ABSENT
    pairs = [(stored.value, today)]
    if stored.how == "update" and isinstance(today, dict):
        pairs = [(value, today.get(key)) for key, value in stored.value.items()]
    elif stored.how == "register":
        by_name = {cls.__qualname__: function for cls, function in today.items()}
        pairs = [(function, by_name.get(cls.__qualname__)) for cls, function in stored.value.items()]
    # Without names, a definition counts by its content.
    before, now = Fingerprints(lambda _: None), Fingerprints(lambda _: None)
    return all(before.of(old) == now.of(new) for old, new in pairs) and not differences(
        before.definitions, now.definitions
    )
