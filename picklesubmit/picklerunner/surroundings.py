"""Giving a task what its script had set up around it: imports, the state of modules, and logging levels."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, Literal, NamedTuple

from . import frozen, owned
from .records import Record


class Change(NamedTuple):
    """It is stored as a plain tuple, so that no pickle names this class."""

    module: str
    # The attributes that lead from the module to the place.
    path: tuple[str, ...]
    value: Any
    how: Literal["assign", "fill", "update", "register"]


class Facts(NamedTuple):
    """The facts of the record. Its payload, if it has one, is a list of changes."""

    argv: Sequence[str] = ()
    # The user's modules that the submitter had imported.
    imported: Sequence[str] = ()
    # For a resume: those of them that the tasks may need, and what they have parsed from the command line.
    needed: Sequence[str] = ()
    parsed: dict[str, str] = {}  # noqa: RUF012
    # The file of each module that an import would not find; or "" for a package that only holds such.
    files: dict[str, str] = {}  # noqa: RUF012
    # Modules to import before the changes are made, and after.
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    # The changes hold functions or classes of the script, which each task gets anew.
    has_definitions: bool = False
    # Some of them are there for ``__subclasses__`` to find.
    has_subclasses: bool = False
    # The objects of modules that the script changes, each as its module and its name.
    edited: Sequence[tuple[str, str]] = ()
    # By the logger's name, and "" for the root.
    levels: dict[str, int] = {}  # noqa: RUF012
    disabled_level: int = logging.NOTSET
    # The lowest level that the script's handlers let through.
    handled_level: int = logging.WARNING

    @classmethod
    def of(cls, record: Record) -> Facts:
        return cls(**{key: value for key, value in record.facts.items() if key in cls._fields})


class Surroundings:
    """One process's. Modules keep their state from task to task, so most of the work is done once."""

    def __init__(self, record: Record, log: Callable[[str], None]) -> None:
        self._record, self._log = record, log
        self._facts = Facts.of(record)
        self._imported = frozenset(self._facts.imported)
        self._is_set_up = False
        owned.Node.refilled = {(module, name) for module, name in self._facts.edited}
        if self._imported:
            sys.meta_path.insert(0, self)

    @property
    def is_lasting(self) -> bool:
        """Whether nothing is left to do for later tasks."""
        return self._is_set_up and not self._facts.has_definitions

    @contextlib.contextmanager
    def loading(self, load: Callable[[Record], Any]) -> Iterator[None]:
        """The block loads a task's function and arguments."""
        facts, is_first = self._facts, not self._is_set_up
        with self._as_submitted():
            self._import(facts.before if is_first else ())
            if self._record.payload_size and (is_first or facts.has_definitions):
                self._change(load(self._record))
            self._import(facts.after if is_first else ())
            yield
        if not is_first and facts.has_subclasses:
            gc.collect()  # Until then, a module's class lists the subclasses of earlier tasks too.
        if is_first:  # It comes last, because importing a library may set that library's level.
            self._set_levels()
        self._is_set_up = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """As a finder, it has the submitter's modules run with its command line, and from its files."""
        spec: ModuleSpec | None = None
        if (file := self._facts.files.get(name)) is not None:
            spec = frozen.spec_of_file(name, file) if file else ModuleSpec(name, None, is_package=True)
        elif name in self._imported:
            others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(loader := spec.loader, SourceFileLoader):
            loader.exec_module = self._as_submitted()(loader.exec_module)  # type: ignore[method-assign]
        return spec

    @contextlib.contextmanager
    def _as_submitted(self) -> Iterator[None]:
        own, sys.argv = sys.argv, list(self._facts.argv or sys.argv)
        try:
            yield
        finally:
            sys.argv = own

    def _import(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:  # The task may well do without it.
                self._log(f"picklesubmit: the script imported {name}, which fails here: {error!r}")

    def _change(self, changes: list[tuple[Any, ...]]) -> None:
        for module, (*path, name), value, how in map(Change._make, changes):
            if module not in sys.modules:  # Its import has failed, so the task fails if it needs it.
                continue
            holder = functools.reduce(getattr, path, sys.modules[module])
            old = getattr(holder, name, None)
            if how == "register":
                for cls, implementation in value.items():
                    getattr(holder, name).register(cls, implementation)
            elif how == "update" and isinstance(old, dict):
                old.update(value)
            # It is filled where it is, because default arguments and other modules may hold it too.
            elif how == "fill" and type(old) is type(value) and owned.can_refill(old):
                if old is not value:
                    owned.refill(old, value)
            else:
                setattr(holder, name, value)

    def _set_levels(self) -> None:
        for name, level in self._facts.levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self._facts.disabled_level)
        # A handler on the root logger would turn the task's own basicConfig into a call that does nothing.
        if logging.lastResort and self._facts.handled_level < logging.WARNING:
            logging.lastResort.setLevel(self._facts.handled_level)
