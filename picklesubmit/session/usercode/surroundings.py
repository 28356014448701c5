"""Capturing what the script has set up around its tasks. picklerunner/surroundings.py sets it up again."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ...errors import warn
from ...picklerunner import events, owned, pickling, records
from ...picklerunner.modules import user_modules
from ...picklerunner.records import Chunks
from ...picklerunner.surroundings import Change, Facts
from . import imports, module_state, script_edits, sources, studies, task_code
from .definitions import differences
from .fingerprint import Fingerprints
from .places import Place

# A larger value is taken for a cache, unless the script has assigned it.
_MOST_BYTES_UNASKED = 16 << 20


class Surroundings:
    def __init__(self, names: set[str], source_files: Collection[str]) -> None:
        """``names`` has what the pickles mention: the modules that loading them imports, and each global and
        attribute in the code that travels by value. ``source_files`` has the files of that code.
        """
        self._script = list(dict.fromkeys([*sources.of_script(source_files), *sources.of_callers()]))
        self.edited = script_edits.edited_by(self._script, vars(sys.modules["__main__"]))
        # The tasks may need all of these, directly or through another module of the user's.
        named = [name for name in user_modules() if set(name.split(".")) <= names]
        self._names, self._reached = names, imports.reached_from([*(names & sys.modules.keys()), *named])
        needed = self._reached | imports.reached_from(place.module for place in self.edited)
        self._for_their_effect = list(imports.for_their_effect(self._script, needed))
        needed = imports.reached_from([*needed, *self._for_their_effect])
        self.modules = [name for name in user_modules() if name in needed]
        self.files = imports.not_on_the_path(self.modules)
        self.changes: list[Change] = []
        # These are among the changes, though nothing proves that they have changed.
        self._suspected: set[Place] = set()
        # The in-memory Optuna studies that the modules hold.
        self._studies: dict[Place, list[object]] = {}
        # The random generators among the changes, by id.
        self.generators: dict[int, object] = {}

    def find_changes(self, stale_files: Collection[str]) -> None:
        mentioned = {name for source in self._script for name in (*source.names, *source.attributes)}
        self.changes = module_state.changes(self.modules, self.edited, stale_files, mentioned)
        self.changes += self._found_as_subclasses()
        commanded = script_edits.commanded_by(self._script, vars(sys.modules["__main__"]), self._names)
        self._suspected = {each for each in commanded if each.module in self._reached}
        self._suspected -= {Place.of(change) for change in self.changes}
        self.changes += (module_state.change_at(place, True) for place in sorted(self._suspected))
        # The node's import would make such a study anew, and take its new trials with it when it ends.
        self._studies = dict(studies.in_modules([name for name in self.modules if name in self._reached]))
        left_out = self._studies.keys() - map(Place.of, self.changes)
        self.changes += (module_state.change_at(place, True) for place in sorted(left_out))

    def check_studies(self, function_name: str) -> None:
        """A module may hold a study that only the script uses, to ask and tell."""
        if self._studies:
            modules = [sources.of_module(name, user_modules()[name]) for name in self.modules]
            functions = task_code.functions([*self._names, function_name], (), modules)
            used = self._names.union(*(task_code.names_in(function) for _, function in functions))
            for place, held in self._studies.items():
                studies.check(held if place.path[-1] in used else ())

    def to_record(self) -> Chunks:
        objects = owned.current.get()
        objects.names, objects.reached = self._names, self._reached
        objects.left_out = {(change.module, change.path[0]) for change in self.changes}
        try:
            self.changes = list(filter(self._can_carry, self.changes))
            pickler = pickling.Pickler()
            studies.Studies().watch(pickler)
            payload = pickler.dump_chunks(list(map(tuple, self.changes))) if self.changes else ()
            self.generators = pickler.generators
        finally:
            objects.left_out = set()
        before, after = self._order_of_imports()
        facts = Facts(
            argv=list(map(str, sys.argv)),
            imported=list(user_modules()),
            needed=self.modules,
            parsed=dict(self.parsed_arguments()),
            files=self.files,
            before=before,
            after=after,
            has_definitions=bool(pickler.by_value),
            has_subclasses=any(change.module == "__main__" for change in self.changes),
            edited=sorted(
                {
                    (place.module, ".".join(place.path[:n]))
                    for place in {*self.edited, *self._suspected}
                    for n in (1, 2)
                }
            ),
            levels=_logging_levels(),
            disabled_level=logging.root.manager.disable,
            handled_level=_handled_level(),
        )
        return records.encode(events.SURROUNDINGS, 0, payload, **facts._asdict())

    def differences(
        self,
        stored: Facts,
        stored_changes: Iterable[tuple[Any, ...]],
        digest_old: Callable[[object], bytes],
        digest_new: Callable[[object], bytes],
    ) -> list[str]:
        """The places that had other values at an earlier submission."""
        old = {Place.of(change): change for change in map(Change._make, stored_changes)}
        new = {Place.of(change): change for change in self.changes}
        found = [name for name, text in self.parsed_arguments() if stored.parsed.get(name, text) != text]
        for place in sorted(old.keys() | new.keys()):
            # What only its own module has filled, or has made on first use, is mostly a cache.
            _, _, value, how = new.get(place) or old[place]
            if place in old:
                found += _edited_definitions(place, old[place].value, new.get(place))
            if place in self.edited or (how == "assign" and pickling.are_scalars([value])):
                if place not in old:
                    found += [str(place)] if self._can_carry(new[place], quietly=True) else []
                elif place not in new or digest_old(old[place].value) != digest_new(value):
                    found.append(str(place))
        return found

    def parsed_arguments(self) -> Iterator[tuple[str, str]]:
        for module in self.modules:
            for name, value in list(vars(sys.modules[module]).items()):
                if type(value).__module__ == "argparse" and type(value).__name__ == "Namespace":
                    yield f"{module}.{name}", re.sub(r" at 0x\w+", "", repr(value))

    def _can_carry(self, change: Change, *, quietly: bool = False) -> bool:
        place = Place.of(change)
        try:
            size = records.size_of(pickling.dump(change.value))
            problem = "it is over 16 MiB" if size > _MOST_BYTES_UNASKED and place not in self.edited else None
        except Exception as error:
            problem = f"it cannot be pickled: {error}"
            quietly |= place in self._suspected  # It is a connection or the like, which the node makes anew.
        # A private name that only its own module has touched is mostly a cache.
        is_meant = place in self.edited or not place.path[-1].startswith("_")
        # A notebook has many modules that its present function has nothing to do with.
        is_in_reach = place.module in ("__main__", *self._reached) or place.module in imports.reached_from(
            self._for_their_effect
        )
        if problem and not quietly and is_meant and is_in_reach:
            warn(
                f"{place} has changed since its module was imported, but the tasks will not see that, as "
                f"{problem}. Set it inside the function, or pass it as an argument."
            )
        return problem is None

    def _found_as_subclasses(self) -> list[Change]:
        """The script's classes that no name leads to, but ``__subclasses__`` does."""
        of_modules = (sources.of_module(name, user_modules()[name]) for name in self.modules)
        if "__subclasses__" not in self._names and not any(
            "__subclasses__" in each.attributes for each in of_modules
        ):
            return []
        return [
            Change("__main__", (name,), cls, "assign")
            for name, cls in list(vars(sys.modules["__main__"]).items())
            if issubclass(type(cls), type) and (cls.__module__, cls.__qualname__) == ("__main__", name)
            if any(base.__module__ in ("__main__", *self.modules) for base in cls.__bases__)
        ]

    def _order_of_imports(self) -> tuple[list[str], list[str]]:
        """A module may copy another's value on import, so it matters whether that came before the change."""
        names = list(dict.fromkeys([*(self.modules if self.changes else ()), *self._for_their_effect]))
        first_edit = min((edit.position for edit in self.edited.values()), default=None)
        if first_edit is None:
            return names, []
        lines = ((each, (n, each.line)) for n, source in enumerate(self._script) for each in source.imports)
        early = imports.reached_from(each.module for each, position in lines if position < first_edit)
        early |= {change.module for change in self.changes}
        return [name for name in names if name in early], [name for name in names if name not in early]


def _edited_definitions(place: Place, stored: object, change: Change | None) -> Iterator[str]:
    """The script's functions and classes that reach tasks through a module, and are no longer the same."""
    today = change.value if change else vars(sys.modules["__main__"]).get(place.path[0])
    if not change and place.module != "__main__":
        return
    old, new = module_state.definitions_in(stored), module_state.definitions_in(today)
    # One that was added, as for a longer grid, has no bearing on the results so far.
    for key in old.keys() & new.keys():
        # Without names, a definition counts by its content.
        before, now = Fingerprints(lambda _: None), Fingerprints(lambda _: None)
        if before.of(old[key]) != now.of(new[key]) or differences(before.definitions, now.definitions):
            yield str(place)


def _loggers() -> Iterator[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return (each for each in (logging.root, *named) if isinstance(each, logging.Logger))


def _logging_levels() -> dict[str, int]:
    levels = {each.name: each.level for each in _loggers() if each.level and each is not logging.root}
    return levels if logging.root.level == logging.WARNING else levels | {"": logging.root.level}


def _handled_level() -> int:
    handlers = (handler for logger in _loggers() for handler in logger.handlers)
    levels = (each.level for each in handlers if not isinstance(each, logging.NullHandler))
    return min(levels, default=logging.WARNING)
