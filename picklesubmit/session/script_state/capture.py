"""Finding what the script has set up for its tasks. picklerunner/script_state/restore.py restores it."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Collection, Iterator
from contextvars import ContextVar

from ...picklerunner.script_state import library_settings
from ...picklerunner.script_state.changes import Change
from ...picklerunner.script_state.library_settings import Values
from ...picklerunner.system.user_modules import home_of, user_modules
from ...picklerunner.usercode import random_streams
from ..payload import studies
from ..usercode import imports, parsing, sources
from ..usercode.places import Place
from . import assignments, fresh_import, outlines, patches
from .fresh_child import Fresh
from .outlines import Outline
from .value_digests import digest_of

_KERNEL_LAUNCHER = re.compile("ipykernel|kernel_launcher|spyder_kernels")

_settings_of_caller: ContextVar[dict[str, Values] | None] = ContextVar("settings", default=None)


def current_settings() -> dict[str, Values]:
    with parsing.paused():  # Parsing changes the warning filters for a moment.
        return _settings_of_caller.get() or library_settings.current()


@contextlib.contextmanager
def with_settings(settings: dict[str, Values]) -> Iterator[None]:
    """Use the caller's settings when submitting from another thread, since many settings are per thread."""
    token = _settings_of_caller.set(settings)
    try:
        yield
    finally:
        _settings_of_caller.reset(token)


def command_line() -> list[str]:
    argv = list(map(str, sys.argv))
    return [""] if not argv or _KERNEL_LAUNCHER.search(argv[0]) else argv


class ScriptStateCapture:
    def __init__(self, names: Collection[str], source_files: Collection[str]) -> None:
        """``names`` has what the pickles mention: the modules that loading them imports, and each global and
        attribute in the code that travels by value. ``source_files`` has the files of that code.
        """
        self.script = list(dict.fromkeys([*sources.of_script(source_files), *sources.of_callers()]))
        self.assigned = list(assignments.in_script(self.script))
        self._names, self._patches = frozenset(names), list(patches.find())
        # ``reached`` has the modules that the tasks may need, directly or through the user's other modules.
        named = [name for name in user_modules() if set(name.split(".")) <= self._names]
        self.reached = imports.reached_from([*(self._names & sys.modules.keys()), *named])
        changed = (entry.place.module for entry in self.assigned if entry.must_travel)
        needed = self.reached | imports.reached_from(name for name in changed if name in user_modules())
        patching = (home for place in self._patches if (home := home_of(place.value())) in user_modules())
        self.for_their_effect = [*imports.for_their_effect(self.script, needed), *patching]
        needed = imports.reached_from([*needed, *self.for_their_effect])
        self.modules = [name for name in user_modules() if name in needed]
        self.files = imports.not_on_the_path(self.modules)

    @functools.cached_property
    def fresh(self) -> Fresh:
        return self._import_afresh(again=False)

    def _import_afresh(self, *, again: bool) -> Fresh:
        packages = [name for name, file in self.files.items() if not file]
        return fresh_import.of(self.modules, packages, command_line(), again=again)

    def varies(self, place: Place) -> bool:
        """Whether the place's value differs on every import, as a name that is made from the time does."""
        if not (first := outlines.at(self.fresh.modules, place)) or self.is_assigned(place):
            return False
        second = outlines.at(self._import_afresh(again=True).modules, place)
        return not (second and outlines.is_same(first, second))

    def is_assigned(self, place: Place) -> bool:
        return any(entry.must_travel and entry.place in place.with_holders() for entry in self.assigned)

    def changes(self, stale_files: Collection[str] = ()) -> list[Change]:
        """The changes that the node must make after its own import.

        Modules in ``stale_files`` are not compared: the tasks run the edited file, and our values are older.
        """
        assigned = {entry.place: entry.place.change("assign") for entry in self.assigned if entry.must_travel}
        # Send in-memory studies. The node's import would make a new one, whose trials would silently be lost.
        assigned |= {place: place.change("put") for place in self.studies}
        seen = [*self._in_modules(stale_files), *self._in_libraries(), *self._found_as_subclasses()]
        outermost = [
            change
            for place, change in assigned.items()
            if assigned.keys().isdisjoint(place.with_holders()[1:])
        ]
        rest = [change for change in seen if assigned.keys().isdisjoint(Place.of(change).with_holders())]
        return [*rest, *outermost]

    @functools.cached_property
    def studies(self) -> dict[Place, list[object]]:
        return dict(studies.in_modules([name for name in self.modules if name in self.reached]))

    @functools.cached_property
    def _outlines(self) -> dict[str, Outline]:
        return outlines.of_modules(self.modules)

    def kept_in_place(self, changes: Collection[Change]) -> dict[int, Place]:
        """By id, the objects that the node's import makes too. Changes refer to them and do not copy them."""
        by_place = {Place.of(change): change for change in changes if change.module in self.modules}
        return {
            id(place.value()): place
            for name, fresh in (self.fresh.modules.items() if by_place else ())
            for place in outlines.kept_in_place(self._outlines[name], fresh, Place(name, ()), by_place)
        }

    def _in_modules(self, stale_files: Collection[str]) -> Iterator[Change]:
        for name, ours in self._outlines.items():
            if user_modules()[name] in stale_files:
                continue
            if name in self.fresh.modules:
                yield from outlines.differences(ours, self.fresh.modules[name], Place(name, ()))
            else:
                yield from _all_values(ours, Place(name, ()))

    def _in_libraries(self) -> Iterator[Change]:
        for name, values in current_settings().items():
            # Also send a default value if a module's import changes it: the script may have set it back.
            keys = {*library_settings.not_default(name, values), *self.fresh.settings.get(name, ())}
            yield from (Change(name, (key,), value, "set") for key, value in values.items() if key in keys)
        for place in self._patches:
            if self.fresh.patches.get(place) != digest_of(place.value()).hash:
                yield place.change("assign")

    def _found_as_subclasses(self) -> list[Change]:
        """The script's classes that the tasks may find through ``__subclasses__``, without naming them."""
        of_modules = (sources.of_module(name, user_modules()[name]) for name in self.modules)
        if "__subclasses__" not in self._names and not any(
            "__subclasses__" in source.attributes for source in of_modules
        ):
            return []
        return [
            Change("__main__", (name,), cls, "assign")
            for name, cls in list(vars(sys.modules["__main__"]).items())
            if issubclass(type(cls), type) and (cls.__module__, cls.__qualname__) == ("__main__", name)
            if any(base.__module__ in ("__main__", *self.modules) for base in cls.__bases__)
        ]

    def parsed_arguments(self) -> Iterator[tuple[str, str]]:
        for module in self.modules:
            for name, value in list(vars(sys.modules[module]).items()):
                if type(value).__module__ == "argparse" and type(value).__name__ == "Namespace":
                    yield f"{module}.{name}", re.sub(r" at 0x\w+", "", repr(value))

    def order_of_imports(self, changes: Collection[Change]) -> tuple[list[str], list[str]]:
        """The modules that the node imports before it makes the changes, and after.

        If no change can affect how the modules import, the tasks import them only when they need them.
        """
        is_eager = any(change.how != "set" or is_compared(change) for change in changes)
        is_eager = is_eager or any(True for _ in random_streams.in_modules(self.modules))
        names = list(dict.fromkeys([*(self.modules if is_eager else ()), *self.for_their_effect]))
        acting = [
            c.module
            for c in changes
            if c.how == "set" and library_settings.LIBRARIES[c.module].acts_on_others
        ]
        edits = [entry for entry in self.assigned if entry.must_travel and entry.place.module in self.modules]
        if not edits:
            return names, acting
        # A module may derive a value, such as a device, from another module's. So the node keeps the
        # script's order of imports and assignments.
        first_edit = min(entry.position for entry in edits)
        lines = ((entry, (n, entry.line)) for n, source in enumerate(self.script) for entry in source.imports)
        early = imports.reached_from(entry.module for entry, position in lines if position < first_edit)
        early |= {entry.place.module for entry in edits}
        return [name for name in names if name in early], [*(n for n in names if n not in early), *acting]


def is_compared(setting: Change) -> bool:
    """Whether the library setting can change a result, so that a resume must compare it."""
    return re.fullmatch(library_settings.LIBRARIES[setting.module].compared, str(setting.path[0])) is not None


def _all_values(outline: Outline, place: Place) -> Iterator[Change]:
    """For a module whose fresh import has failed: send all its values, except definitions and sentinels."""
    for step in outline.parts or ():
        inner = place.inside(step)
        value = inner.value()
        is_definition = hasattr(value, "__qualname__") or hasattr(type(value), "__get__")
        if isinstance(value, type) and not place.path and type(value).__name__ in ("type", "ABCMeta"):
            yield from _all_values(outline.parts[step], inner)  # type: ignore[index]
        elif home_of(value) == "__main__" or not (is_definition or type(value) is object):
            yield inner.change("fill")
