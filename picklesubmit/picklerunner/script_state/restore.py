"""Restoring the script's state on the node: its imports, its changes to modules, and its settings."""

from __future__ import annotations

import contextlib
import gc
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from ..dependencies.command_line import set_argv
from ..format.records import Record
from ..pickling import module_objects
from ..pickling.pickles import Loader
from ..system import import_hook
from ..system.shared_disk import log
from ..usercode import frozen
from ..usercode.random_streams import Streams
from . import library_settings
from .changes import Change


class Facts(NamedTuple):
    """The facts of the script state record. Its payload, if any, lists changes to the user's modules."""

    argv: Sequence[str] = ()
    # For a resume: the user's modules that the tasks may need, and the arguments that they have parsed.
    needed: Sequence[str] = ()
    parsed: dict[str, str] = {}  # noqa: RUF012
    # The file of each module that an import would not find; or "" for a package that only holds such modules.
    files: dict[str, str] = {}  # noqa: RUF012
    # Modules to import before the changes are made, and after.
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    # The payload holds functions or classes of the script. Only earlier releases put those there.
    has_definitions: bool = False
    # Some of the script's classes travel for ``__subclasses__`` to find.
    has_subclasses: bool = False
    # The objects of modules that a task may assign to, each as its module and its name.
    edited: Sequence[tuple[str, str]] = ()
    # The files that the import of the user's modules would empty.
    spared_files: Sequence[str] = ()
    # By module, the seed that was drawn from its global generator.
    seeds: dict[str, int] = {}  # noqa: RUF012
    # How many sweeps the script had submitted. It is None if the modules' generators are to stay as they are.
    earlier_sweeps: int | None = None
    # For explaining a failure: the script's names, and by library the words that it has registered there.
    script_names: Sequence[str] = ()
    registered: dict[str, list[str]] = {}  # noqa: RUF012
    # By the logger's name, and "" for the root.
    levels: dict[str, int] = {}  # noqa: RUF012
    disabled_level: int = logging.NOTSET
    # The lowest level that the script's handlers let through.
    handled_level: int = logging.WARNING

    @classmethod
    def of(cls, record: Record) -> Facts:
        return cls(**{key: value for key, value in record.facts.items() if key in cls._fields})


class Timing(NamedTuple):
    """The facts of a further record of changes, which say when to make those."""

    # The changes wait until this library is imported. It is "" for the user's modules.
    library: str
    # The changes hold the script's functions or classes, which each task gets anew with its function.
    for_each_task: bool

    @classmethod
    def of(cls, record: Record) -> Timing:
        return cls(*map(record.facts.__getitem__, cls._fields))

    @property
    def follows_function(self) -> bool:
        """Whether the changes wait until the function is loaded.

        Warning filters do, since the script imported its libraries before it made their warnings errors.
        """
        return self.for_each_task or self.library == "warnings"


class ScriptStateRestore:
    """Restores the state in one process. Modules outlast a task, so most of the work is done only once."""

    def __init__(self, stored: Sequence[Record], loader: Loader, *, is_packed: bool) -> None:
        self._record, self._loader = stored[0], loader
        self._further = [(Timing.of(record), record) for record in stored[1:]]
        self.facts = Facts.of(self._record)
        self.streams = Streams(self.facts.seeds, self.facts.earlier_sweeps)
        self._is_packed, self._is_set_up, self._is_changing = is_packed, False, False
        # The records whose changes are to be made as soon as their library is imported.
        self._due: list[tuple[Timing, Record]] = []
        # The library settings that every packed task starts with.
        self._settings: dict[str, library_settings.Values] = {}
        module_objects.Node.refilled = {(module, name) for module, name in self.facts.edited}
        sys.meta_path.insert(0, self)
        import_hook.around_imports(self._during_import)
        if self.facts.spared_files:
            import_hook.around_imports(self._sparing_files)

    def load(self, function: Record, task: Record) -> tuple[Any, Any, Any]:
        """The task's function, args and kwargs, with the script's state around them."""
        facts, is_first = self.facts, not self._is_set_up
        self.streams.pause()
        set_argv(facts.argv or sys.argv)
        if is_first:
            self._set_up()
        else:
            self._reset()
        call = self._loader.load(function), *self._loader.load(task)
        late = (entry for entry in self._further if entry[0].follows_function)
        self._due += [entry for entry in late if is_first or entry[0].for_each_task]
        self._make_due_changes()
        if is_first:
            self._set_levels()  # This comes last, because importing a library may set that library's level.
            self._settings = library_settings.current() if self._is_packed else {}
        elif facts.has_subclasses:
            gc.collect()  # Until then, a module's class lists the subclasses of earlier tasks too.
        self._is_set_up = True
        return call

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """This object is also an import finder, for the modules that the script loaded from a path."""
        if (file := self.facts.files.get(name)) is None:
            return None
        return frozen.spec_of_file(name, file) if file else ModuleSpec(name, None, is_package=True)

    def _set_up(self) -> None:
        """The user's modules come before the settings, as in the fresh import that was compared."""
        self._due = []
        self._import(self.facts.before)
        self._due = [entry for entry in self._further if not entry[0].follows_function]
        self._make_due_changes()
        if self._record.payload_size:
            self._change(self._record, is_lasting=not self.facts.has_definitions)
        self._import(self.facts.after)

    def _reset(self) -> None:
        for name, values in self._settings.items():
            library_settings.apply(name, values)
        self._due = [entry for entry in self._due if not entry[0].for_each_task]
        if self.facts.has_definitions:
            self._change(self._record, is_lasting=False)

    @contextlib.contextmanager
    def _during_import(self, module: str) -> Iterator[None]:
        """Only the first task of a process runs an import, so what it sets must hold for later ones too."""
        before = library_settings.current(without=module) if self._settings else {}
        with self.streams.during_import(module):
            yield
            self._make_due_changes()
        for name, values in library_settings.current().items() if self._settings else ():
            initial, old = self._settings.setdefault(name, {}), before.get(name, {})
            of_the_task = library_settings.differing(initial, old)
            initial |= {
                key: values[key] for key in library_settings.differing(old, values) if key not in of_the_task
            }

    def _sparing_files(self, module: str) -> contextlib.AbstractContextManager[None]:
        from . import spared_files  # Few modules need it.

        is_needed = module in self.facts.needed
        return spared_files.sparing(self.facts.spared_files) if is_needed else contextlib.nullcontext()

    def _make_due_changes(self) -> None:
        if self._is_changing:  # Loading a record has led to an import.
            return
        self._is_changing = True
        try:
            while entry := next(
                (e for e in self._due if not e[0].library or e[0].library in sys.modules), None
            ):
                self._change(entry[1], is_lasting=not entry[0].for_each_task)
                self._due.remove(entry)
        finally:
            self._is_changing = False

    def _change(self, record: Record, *, is_lasting: bool) -> None:
        generators, known = self._loader.generators, len(self._loader.generators)
        for change in map(Change._make, self._loader.load(record)):
            if change.module in self.facts.after:
                self._import([change.module])
            # If the module failed to import, only a task that needs it fails.
            if change.module in sys.modules:
                change.make()
        if is_lasting:
            self.streams.keep(generators[known:])
            del generators[known:]

    def _import(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:  # The task may well do without it.
                log(f"picklesubmit: the script imported {name}, which fails here: {error!r}")

    def _set_levels(self) -> None:
        for name, level in self.facts.levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.facts.disabled_level)
        # A handler on the root logger would turn the task's own basicConfig into a call that does nothing.
        if logging.lastResort and self.facts.handled_level < logging.WARNING:
            logging.lastResort.setLevel(self.facts.handled_level)
