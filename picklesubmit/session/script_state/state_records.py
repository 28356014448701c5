"""Pickling what the script has set up into the records that follow the function's."""

from __future__ import annotations

import functools
import logging
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from ...errors import SerializationError
from ...picklerunner.format import events, records
from ...picklerunner.format.records import Chunks
from ...picklerunner.pickling import module_objects, pickles
from ...picklerunner.pickling.cloudpickle_internals import Recipe
from ...picklerunner.script_state.changes import Change, LeftBehind, is_tensor, value_at
from ...picklerunner.script_state.restore import Facts, Timing
from ...picklerunner.system.user_modules import namespace_of, user_modules
from ..payload import seeds, studies
from ..payload.sharing import Sharing
from ..text import printable
from ..usercode import imports
from ..usercode.places import Place
from . import reach
from .capture import ScriptStateCapture, command_line

_MOST_NAMES = 2000


class StateRecords:
    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._kept_in_place: dict[int, Place] = {}
        self.capture = ScriptStateCapture(sharing.names, sharing.source_files)

    def encode(self, stale_files: Collection[str]) -> Chunks:
        """Raises ``SerializationError`` for a change that the tasks could need and that cannot be pickled."""
        sharing, objects = self._sharing, module_objects.current.get()
        try:
            while True:
                changes = self.capture.changes(stale_files)
                objects.left_out = {(change.module, str(change.path[0])) for change in changes}
                self._kept_in_place = self.capture.kept_in_place(changes)
                payloads = dict(self._pickled(changes))
                # The changes may hold code that leads to further modules, whose state must then travel too.
                if not self._leads_further():
                    break
                self.capture = ScriptStateCapture(sharing.names, sharing.source_files)
                vars(self).pop("_names_reached", None)
        finally:
            objects.left_out = set()
        if new_maps := self.capture.fresh.new_maps:
            raise SerializationError(
                f"A module of yours makes {printable(new_maps[0])} as a memory map with mode 'w+' on import, "
                "so each task would empty it again. Nothing was queued. Make the map in the script, or open "
                "it with 'r+' if the file exists."
            )
        for place, held in self.capture.studies.items():
            studies.check(held if place.path[-1] in self._names_reached else ())
        first = payloads.pop(Timing("", for_each_task=False), ())
        further = (
            records.encode(events.CHANGES, 0, chunks, **timing._asdict())
            for timing, chunks in payloads.items()
        )
        facts = self._facts(changes)._asdict()
        return [
            *records.encode(events.SCRIPT_STATE, 0, first, **facts),
            *(c for chunks in further for c in chunks),
        ]

    def _leads_further(self) -> bool:
        reached = imports.reached_from(self._sharing.names & user_modules().keys())
        return not (reached & user_modules().keys()) <= {*self.capture.modules}

    def _pickled(self, changes: Sequence[Change]) -> Iterator[tuple[Timing, Chunks]]:
        """All changes to the user's modules share a pickle, so an object that two places hold stays one."""
        by_library: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            by_library["" if change.module in ("__main__", *user_modules()) else change.module].append(change)
        for library, group in by_library.items():
            try:
                chunks, has_definitions = self._dump(group)
            except Exception:
                group = [kept for change in group if (kept := self._if_picklable(change))]
                chunks, has_definitions = self._dump(group)
            if has_definitions:
                late = [change for change in group if self._dump([change])[1]]
                # Changes that hold the script's definitions are pickled along with the task's function,
                # so that both have the same globals.
                yield (
                    Timing(library, True),
                    self._sharing.dump_for_all(list(map(tuple, late)), _impostors(late)),
                )
                group = [change for change in group if not any(change is other for other in late)]
                chunks, _ = self._dump(group)
            if group:
                yield Timing(library, False), chunks

    def _dump(self, changes: Sequence[Change]) -> tuple[Chunks, bool]:
        """The pickle, and whether it has functions or classes of the script."""
        pickler, in_studies = pickles.Pickler(), studies.Studies()

        def special_recipe(obj: object) -> Recipe | None:
            # Refer to the node's own object. An optimiser's state holds the model's weights, for example.
            if place := self._kept_in_place.get(id(obj)):
                return value_at, tuple(place)
            is_samplers = id(obj) in in_studies.in_samplers
            return in_studies.reduce(obj) or (None if is_samplers else seeds.current().reduce_common(obj))

        pickler.special_recipe = special_recipe
        pickler.impostors = _impostors(changes)
        chunks = pickler.dump_chunks([tuple(_with_own_state(change)) for change in changes])
        self._sharing.names |= pickler.names
        self._sharing.source_files |= pickler.source_files
        return chunks, pickler.has_script_definitions

    def _if_picklable(self, change: Change) -> Change | None:
        """The change, a ``LeftBehind`` in its place, or None. Raises if a task could need what is lost."""
        try:
            self._dump([change])
        except SerializationError:
            raise
        except Exception as error:
            problem = str(error).rstrip(".") or type(error).__name__
        else:
            return change
        place, state = Place.of(change), self.capture
        is_users = place.module in state.modules
        if is_users and (place.module not in state.fresh.modules or state.varies(place)):
            return None  # Nothing shows that the script has changed the value, so the node makes its own.
        message = printable(
            f"The script has changed {place.variable}, and the tasks cannot get that, as it cannot be "
            f"pickled: {problem}. Make that change inside the function, and not before you submit."
        )
        if change.how == "set":
            is_reached = place.module in state.reached
        else:
            in_reach = imports.reached_from([*state.reached, *state.for_their_effect])
            is_reached = place.module in in_reach and place.path[0] in self._names_reached
        if is_reached:
            raise SerializationError(f"{message} Nothing was queued.")
        return (
            change._replace(value=LeftBehind(message), how="put")
            if is_users and change.how != "register"
            else None
        )

    @functools.cached_property
    def _names_reached(self) -> set[str]:
        return reach.names_reached(self._sharing.names, self.capture.modules)

    def _facts(self, changes: Sequence[Change]) -> Facts:
        state, drawn = self.capture, seeds.current()
        before, after = state.order_of_imports(changes)
        in_functions = (entry.place for entry in state.assigned if entry.is_in_function)
        return Facts(
            argv=command_line(),
            needed=state.modules,
            parsed=dict(state.parsed_arguments()),
            files=state.files,
            before=before,
            after=after,
            has_subclasses=any(change.module == "__main__" for change in changes),
            edited=sorted({(p.module, ".".join(map(str, p.path[:n]))) for p in in_functions for n in (1, 2)}),
            spared_files=state.fresh.emptied,
            seeds=drawn.of_modules,
            earlier_sweeps=drawn.earlier_sweeps,
            script_names=list(_script_names())[:_MOST_NAMES],
            registered=imports.registered_by(state.script),
            levels=_logging_levels(),
            disabled_level=logging.root.manager.disable,
            handled_level=_handled_level(),
        )


def _with_own_state(change: Change) -> Change:
    """Wrap the new state of a tensor, since the tensor itself is pickled as a reference to the node's own."""
    is_filled = change.how == "fill" and is_tensor(change.value)
    return (
        change._replace(value=module_objects.StandIn(change.value.__reduce_ex__(5))) if is_filled else change
    )


def _impostors(changes: Sequence[Change]) -> set[int]:
    """The ids of wrappers that have the name of the function they replace, and so must travel by value."""
    return {
        id(change.value)
        for change in changes
        if callable(change.value) and hasattr(change.value, "__wrapped__")
        if (change.module, change.path[-1]) == (change.value.__module__, change.value.__name__)
    }


def _script_names() -> Iterator[str]:
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if not name.startswith("_") and not isinstance(value, types.ModuleType):
            yield name
    for name, module in list(sys.modules.items()):
        namespace = namespace_of(module)
        if namespace and name.isidentifier() and not (namespace.get("__spec__") or namespace.get("__file__")):
            yield from [] if name.startswith("_") else [name]


def _loggers() -> Iterator[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return (logger for logger in (logging.root, *named) if isinstance(logger, logging.Logger))


def _logging_levels() -> dict[str, int]:
    levels = {
        logger.name: logger.level for logger in _loggers() if logger.level and logger is not logging.root
    }
    return levels if logging.root.level == logging.WARNING else levels | {"": logging.root.level}


def _handled_level() -> int:
    handlers = (handler for logger in _loggers() for handler in logger.handlers)
    levels = (handler.level for handler in handlers if not isinstance(handler, logging.NullHandler))
    return min(levels, default=logging.WARNING)
