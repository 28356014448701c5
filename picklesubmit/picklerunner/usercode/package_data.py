"""Letting tasks read a frozen package's data files as they were at submission, and still write to them.

The package keeps its own folder, so whatever it writes there, by whatever means, is where the user expects.
Only the reading of a file that has changed since is redirected, to a copy under thawed/.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import io
import os
import pathlib
import sys
from typing import TYPE_CHECKING, Any

from ..format import records
from ..system import callers
from ..system.file_versions import version_of
from ..system.shared_disk import is_there, log

if TYPE_CHECKING:
    from .frozen import Archive

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class PackageData:
    def __init__(self, archive: Archive, thawed: pathlib.Path) -> None:
        self._archive, self._thawed = archive, thawed
        # The data files of the packages that have been imported, less those that tasks have written.
        self._watched: set[str] = set()
        # For each of those files that had changed by the import: its version at that time, and its frozen
        # copy.
        self._changed: dict[str, tuple[object, str]] = {}
        self._copied_packages: tuple[str, ...] = ()
        sys.addaudithook(lambda event, arguments: self._audit(event, arguments) if event in _EVENTS else None)

    def folder_for(self, base: str) -> str:
        """Where to import the package from. That is ``base``, unless files are missing there."""
        inside = [path for path in self._archive.files if path.startswith(base + os.sep)]
        data = {path for path in inside if not path.endswith(".py")} - self._watched
        differing = {path: version_of(path) for path in data if not self._archive.is_unchanged(path)}
        # A file that a task of this sweep wrote is not an edit. Later tasks must see it, as in a plain loop.
        changed = {path: now for path, now in differing.items() if not is_there(self._write_flag(path))}
        if None in changed.values():
            return self._copy_package(base, inside)
        self._watched |= data
        if changed:
            log(f"picklesubmit: Python reads these as they were at submission: {', '.join(sorted(changed))}")
            self._changed |= {path: (now, self._copy_file(path)) for path, now in changed.items()}
            self._redirect_reads()
        return base

    def path_for(self, file: Any, *, is_read: bool) -> Any:
        """The path to give to compiled code that is about to open ``file``."""
        if not is_read:
            self._before_write(os.path.abspath(file))
        return self._copy_of(file) or file

    def _write_flag(self, path: str) -> pathlib.Path:
        return self._thawed / f"{self._archive.files[path].offset}.written"

    def _copy_file(self, path: str) -> str:
        if not (copy := self._thawed / "files" / path[1:]).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            records.publish(copy, [self._archive.read(path)])
        return str(copy)

    def _copy_of(self, file: Any) -> str | None:
        """The frozen copy to read instead, unless the file has changed again: compiled code writes unseen."""
        if isinstance(file, str | bytes | os.PathLike):
            known = self._changed.get(path := os.path.abspath(os.fsdecode(file)))
            return known[1] if known and known[0] == version_of(path) else None
        return None

    def _redirect_reads(self) -> None:
        if isinstance(io.open, _Open):
            return
        callers.transparent.add(_Open.__call__.__code__)
        original, stand_in = io.open, _Open(io.open, self)
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 has kept the original there.
            accessor.open = stand_in
        # Besides builtins and io, libraries such as NumPy keep ``open`` in tables of their own.
        for holder in (*gc.get_referrers(original), vars(builtins), vars(io), vars(sys.modules["_io"])):
            if type(holder) is dict and holder is not vars(stand_in):
                holder.update({key: stand_in for key, value in list(holder.items()) if value is original})

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        for given in arguments[_EVENTS[event]]:
            if not isinstance(given, str | bytes | os.PathLike):
                continue
            with contextlib.suppress(FileNotFoundError):  # The working directory may be gone.
                path = os.path.abspath(os.fsdecode(given))
                if event == "sqlite3.connect" and path not in self._watched and os.path.exists(path):
                    continue  # The database of a copied package must stay readable.
                if event != "open" or arguments[2] & _WRITES:
                    self._before_write(path)
                elif path in self._changed and self._copy_of(path) and callers.origin_of(sys._getframe(2)):
                    raise PermissionError(
                        f"{path} has changed since submission, and is opened in a way that cannot be given "
                        "the frozen file. Read it with open(), or submit again"
                    )

    def _before_write(self, path: str) -> None:
        if path in self._watched:
            self._watched.discard(path)
            self._changed.pop(path, None)
            with contextlib.suppress(OSError):
                self._thawed.mkdir(exist_ok=True)
                self._write_flag(path).touch()
        is_in_copy = self._copied_packages and os.path.realpath(path).startswith(self._copied_packages)
        if is_in_copy and "__pycache__" not in path and not os.path.isdir(path):
            raise PermissionError(
                f"{path} would be deleted with the sweep. Its package runs from a copy, since the original "
                "is missing here or lacks a frozen file. Write to the working directory instead"
            )

    def _copy_package(self, base: str, inside: list[str]) -> str:
        """Writes out the package as it was frozen, with links to the other files in it and above it."""
        archive = self._archive
        copy = self._thawed / f"{archive.files[inside[0]].offset}-{os.path.basename(base)}"
        if not copy.exists():
            draft = copy.with_name(f".{os.urandom(4).hex()}")
            for path in inside:
                (target := draft / path[1:]).parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.read(path))
            above = [str(folder) for folder in pathlib.Path(base).parents[:2]]
            below = [folder for folder in archive.folders if (folder + os.sep).startswith(base + os.sep)]
            for folder in (*above, *below):
                for name in os.listdir(folder) if os.path.isdir(folder) else ():
                    if name != "__pycache__" and not os.path.lexists(link := draft / folder[1:] / name):
                        link.symlink_to(os.path.join(folder, name))
            try:
                draft.rename(copy)
            except OSError:  # Another task was quicker.
                import shutil

                shutil.rmtree(draft)
        self._copied_packages += (os.path.realpath(copy) + os.sep,)
        return str(copy / base[1:])


# For each audit event that may change a file, where its paths are among its arguments.
_EVENTS = {
    **dict.fromkeys(("open", "os.remove", "os.mkdir", "os.truncate", "sqlite3.connect"), slice(1)),
    **dict.fromkeys(("os.link", "os.symlink"), slice(1, 2)),
    "os.rename": slice(2),
}


class _Open:
    """Replaces ``open``. Unlike a function, it does not become a method of a class that stores it."""

    def __init__(self, original: Any, data: PackageData) -> None:
        functools.update_wrapper(self, original)
        self._original, self._data = original, data

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        copy = self._data._copy_of(file) if set(mode).isdisjoint("wxa+") else None
        return self._original(copy or file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        return "open"
