"""How one sweep leads to another: a dependency, or a pickled ``Sweep`` or ``Task``, names that one's folder.

The end of a folder's name is unique. So it shows such a link without anything being unpickled, and finds the
folder again after a move.
"""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import os
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ...picklerunner.format import records
from ...picklerunner.format.layout import DEFAULT_FOLDER, SweepFolder
from . import folder_names
from .shipping import PACKAGE
from .transactions import submission_numbers

# The time and the random suffix. They all begin alike, which makes a search for many of them quick.
_LENGTH_OF_ENDING = len("-20260101-120000-abcdef")

_destination: contextvars.ContextVar[Path | None] = contextvars.ContextVar("destination", default=None)
# Where this process has opened sweeps. A task starts with its own, inside which its runner lies.
_roots: dict[Path, None] = dict.fromkeys(PACKAGE.parents[4:5] if PACKAGE.parent.is_file() else ())


@contextlib.contextmanager
def submitting_to(root: Path) -> Iterator[None]:
    """Sweeps that are opened or pickled in this block may be needed by a sweep in ``root``."""
    token = _destination.set(root)
    try:
        yield
    finally:
        _destination.reset(token)


def note_reference(sweep: SweepFolder) -> None:
    """Whoever cleans up looks at a sweep's neighbours anyway, so only a follower elsewhere leaves a note."""
    _roots[sweep.path.parent] = None
    if (root := _destination.get()) and root != sweep.path.parent:
        note = sweep.followers / f"{zlib.crc32(content := os.fsencode(root)):08x}"
        with contextlib.suppress(OSError):  # Another user's sweep may be read-only.
            if not note.exists():
                sweep.followers.mkdir(exist_ok=True)
                records.publish(note, [content])


def follower_roots(sweep: SweepFolder) -> set[Path]:
    """The other folders in which there may be sweeps that need this one."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        notes = [path for path in sweep.followers.iterdir() if not path.name.startswith(".")]
        return {Path(os.fsdecode(note.read_bytes())).resolve() for note in notes}
    return set()


def named_in(sweep: SweepFolder, names: Collection[str], *, in_results: bool) -> set[str]:
    """Those of the folder names that the sweep's options, functions or arguments have."""
    endings = {name: os.fsencode(name)[-_LENGTH_OF_ENDING:] for name in names}
    pattern, found = re.compile(b"|".join(map(re.escape, endings.values()))), set[bytes]()
    for path in _files(sweep, in_results) if names else ():
        with contextlib.suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
            if os.fstat(file.fileno()).st_size:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    found.update(pattern.findall(content))
    return {name for name, ending in endings.items() if ending in found}


def _files(sweep: SweepFolder, with_results: bool) -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for folder in map(sweep.submission, submission_numbers(sweep)):
            yield from (folder.description, folder.function, folder.shared, *folder.inputs.glob("*"))
            yield from folder.attempts.glob("*.rec") if with_results else ()


def nearest_first(paths: Sequence[str], follower: SweepFolder) -> list[str]:
    """Where stages were copied together, the copy of the later one must lead to the copy of the earlier."""
    beside = follower.path.with_name(name := os.path.basename(paths[0]))
    is_copy = folder_names.parse(name)[1] and os.path.isdir(beside)
    return list(dict.fromkeys([str(beside), *paths] if is_copy else paths))


def locate(paths: Sequence[str]) -> Path | None:
    """Where the sweep is that had these paths. It may have moved along with one that is open here."""
    if unmoved := next(filter(os.path.isdir, paths), None):
        return Path(unmoved)
    old = Path(paths[0])
    if not folder_names.parse(old.name)[1]:  # Any sweep may have a name that the user chose.
        return None
    roots = [*_roots, Path(DEFAULT_FOLDER).absolute()]
    above = dict.fromkeys(folder for root in roots for folder in (root, *root.parents[:-1]))
    moved = (folder.joinpath(*old.parts[-count:]) for count in range(1, len(old.parts)) for folder in above)
    return next(filter(os.path.isdir, moved), None)
