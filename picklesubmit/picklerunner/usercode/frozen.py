"""Importing the user's modules as they were at submission, out of code.rec.

A module keeps its own ``__file__``, so whatever it reads or writes beside itself is where the user expects.
package_data.py deals with the frozen data files in that folder.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from typing import TYPE_CHECKING, Any, NamedTuple

from ..format import events
from ..format.layout import SubmissionFolder
from ..format.records import read_at, read_first
from ..system.file_versions import version_of

if TYPE_CHECKING:
    from .package_data import PackageData

_installed: list[Archive] = []
_package_data: list[PackageData] = []
# The frozen files that were run. A module whose import failed leaves no trace in sys.modules.
executed: set[str] = set()


class Entry(NamedTuple):
    offset: int  # Where the file's record starts, counted from the end of the index.
    size: int
    mtime_ns: int
    checksum: int


class Archive:
    """Reads code.rec, which has an index record and then a record for each file."""

    def __init__(self, folder: SubmissionFolder) -> None:
        self._folder = folder
        index = read_first(folder.code, events.INDEX)
        facts = index.facts
        self._start = index.payload_offset + index.payload_size
        self.files = {path: Entry(*entry) for path, entry in facts["files"].items()}
        # Top-level modules that an editable install maps to a path which is not on the import path.
        self.mapped: dict[str, str] = facts["mapped"]
        self.folders: set[str] = set()
        for path in self.files:
            while (path := os.path.dirname(path)) not in self.folders:
                self.folders.add(path)

    def read(self, path: str) -> bytes:
        return read_at(self._folder.code, self._start + self.files[path].offset).read()

    def is_unchanged(self, path: str) -> bool:
        return version_of(path) == (self.files[path].size, self.files[path].mtime_ns)

    def spec(self, name: str, base: str) -> ModuleSpec | None:
        """Returns the spec of the frozen package ``base`` or module ``base.py``, if there is one."""
        package = os.path.join(base, "__init__.py")
        data = (path for path in self.files if path.startswith(base + os.sep) and not path.endswith(".py"))
        if package in self.files and any(data) and (folder := self._data.folder_for(base)) != base:
            return importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
        for path in (package, f"{base}.py"):
            if path in self.files:
                return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, self))
        return None

    @functools.cached_property
    def _data(self) -> PackageData:
        from .package_data import PackageData  # Most tasks import no package that has data files.

        _package_data.append(PackageData(self, self._folder.thawed))
        return _package_data[-1]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, archive: Archive) -> None:
        super().__init__(name, path)
        self._archive = archive

    def get_data(self, path: str) -> bytes:
        return self._archive.read(path) if path in self._archive.files else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        if not self._archive.is_unchanged(path):
            raise OSError("The cached bytecode belongs to the live file.")
        return super().path_stats(path)

    def exec_module(self, module: Any) -> None:
        executed.add(self.path)
        with contextlib.suppress(SyntaxError, UnicodeError):  # Compiling it gives a better error.
            show_in_tracebacks({self.path: importlib.util.decode_source(self.get_data(self.path))})
        super().exec_module(module)


class _FolderFinder:
    """Finds a folder's frozen modules. The rest, such as compiled extensions, are found as usual."""

    def __init__(self, folder: str, archive: Archive) -> None:
        self.path = folder
        self._archive = archive
        self._live = FileFinder(
            folder,
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES),
            (importlib.machinery.SourcelessFileLoader, importlib.machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        base = os.path.join(self.path, name.rpartition(".")[2])
        live = self._live.find_spec(name, target)
        if live and isinstance(live.loader, importlib.machinery.ExtensionFileLoader):
            return live
        spec = self._archive.spec(name, base) or live
        if spec is None and base in self._archive.folders:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = [base]
        return spec

    def invalidate_caches(self) -> None:
        self._live.invalidate_caches()

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """``pkgutil`` calls this when a package looks for its own plug-ins."""
        import pkgutil

        found = dict(pkgutil.iter_importer_modules(self._live))  # type: ignore[attr-defined]
        for path in self._archive.files:
            is_package = path.endswith("/__init__.py")
            folder, name = os.path.split(os.path.dirname(path) if is_package else path.removesuffix(".py"))
            if folder == self.path and path.endswith(".py"):
                found[name] = is_package
        return ((prefix + name, is_package) for name, is_package in sorted(found.items()))


class _MappedFinder:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        base = self._archive.mapped.get(name)
        return self._archive.spec(name, base) if base else None


def spec_of_file(name: str, path: str) -> ModuleSpec | None:
    """For a module that is loaded from a path. The frozen file is used if there is one."""
    archive = next((installed for installed in _installed if path in installed.files), None)
    loader = _Loader(name, path, archive) if archive else SourceFileLoader(name, path)
    return importlib.util.spec_from_file_location(name, path, loader=loader)


def path_for(file: Any, *, is_read: bool) -> Any:
    """What to hand to compiled code in place of a path, which may be that of a frozen data file."""
    for data in _package_data if isinstance(file, str | os.PathLike) else ():
        file = data.path_for(file, is_read=is_read)
    return file


def install(archive: Archive) -> None:
    _installed.append(archive)

    def finder_for(entry: str) -> Any:
        if (folder := os.path.abspath(entry)) not in archive.folders:
            raise ImportError
        return _FolderFinder(folder, archive)

    sys.path_hooks.insert(0, finder_for)
    for entry in archive.folders.intersection(sys.path_importer_cache):
        del sys.path_importer_cache[entry]
    if archive.mapped:
        sys.meta_path.insert(0, _MappedFinder(archive))


def show_in_tracebacks(sources: Mapping[str, str]) -> None:
    for name, text in sources.items():
        # With no time given, linecache never checks the entry against the file.
        linecache.cache[name] = (len(text), None, [f"{line}\n" for line in text.split("\n")], name)
