"""Freezing the user's code at submission: choosing the files, and writing them to one archive."""

from __future__ import annotations

import itertools
import os
import site
import sys
import sysconfig
import types
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import OptionError, warn
from ...picklerunner.format import events, records
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.usercode.frozen import Entry
from ..store import reuse
from ..store.shipping import PACKAGE
from . import pinning
from .ignored import ignored_by_git

MOST_BYTES = 50 << 20
MOST_FILES = 10_000
LARGEST_DATA_FILE = 1 << 20
# A folder of a package that has more files than this, and no code, is a data set.
_MOST_DATA_FILES = 100
# A folder without code may be a data set, so the search for code gives up at these limits.
_MOST_ENTRIES_WITHOUT_CODE = 1000
_DEEPEST_WITHOUT_CODE = 2
_NEVER_CODE = {"__pycache__", "site-packages", "dist-packages", "node_modules"}
# These files mark a virtual environment, a conda environment and a sweep.
_FOREIGN = ({"pyvenv.cfg"}, {"conda-meta"}, {"manifest.json", "submissions"})
_NOT_DATA = (".pyc", ".so", ".dylib", ".pyd", ".o", ".log", ".out", ".err")
_LIBRARY = sysconfig.get_path("stdlib")
_OWN_PACKAGE = os.path.realpath(PACKAGE)


class CodeSnapshot(NamedTuple):
    files: dict[str, os.stat_result]
    mapped: dict[str, str]

    def store(self, folder: SubmissionFolder) -> tuple[int, dict[str, Entry]]:
        """Write the archive, or reuse an equal one. Returns its submission's number, and its index."""
        index, body, offset = {}, [], 0
        for name in sorted({*self.files, *pinning.paths()}):
            details, content = pinning.read(name)
            index[name] = Entry(offset, details.st_size, details.st_mtime_ns, zlib.crc32(content))
            body += (encoded := records.encode(events.FILE, 0, [content]))
            offset += records.size_of(encoded)
        archive = [*records.encode(events.INDEX, files=index, mapped=self.mapped), *body]
        if (number := reuse.with_code(folder, archive)) is not None:
            return number, index
        records.append(folder.code, archive)
        return folder.number, index

    def add(self, paths: Iterable[str]) -> None:
        self.files.update((path, os.stat(path)) for path in paths if os.path.isfile(path))

    def import_path_elsewhere(self) -> tuple[list[str], list[str]]:
        """The import path for another host, which keeps only the entries that have frozen files."""
        folders = {str(folder) for path in self.files for folder in Path(path).parents}
        before, after = ([entry for entry in entries if entry in folders] for entries in import_path())
        return before, after

    def unfrozen(self) -> dict[str, int]:
        """The checksum of each imported module of the user's that is not frozen, by file."""
        modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
        paths = {getattr(vars(module).get("__spec__"), "origin", None) or "" for module in modules}
        return {
            path: zlib.crc32(Path(path).read_bytes())
            for path in sorted(paths - self.files.keys())
            if path.endswith(".py") and not _is_installed(path) and os.access(path, os.R_OK)
            if not (path.startswith(f"{PACKAGE}/") or os.path.realpath(path).startswith(f"{_OWN_PACKAGE}/"))
        }


def import_path() -> tuple[list[str], list[str]]:
    """The user's entries before and after the interpreter's own, which the node's Python supplies."""
    provided = {_LIBRARY, sysconfig.get_config_var("DESTSHARED"), os.path.join(_LIBRARY, "lib-dynload")}
    provided |= {*site.getsitepackages(), site.getusersitepackages()}
    provided.add(
        os.path.join(os.path.dirname(_LIBRARY), os.path.basename(_LIBRARY).replace(".", "") + ".zip")
    )
    if PACKAGE.parent.is_file():  # This process is a task, and that is its own runner.
        provided.add(str(PACKAGE.parent))
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    before = list(itertools.takewhile(lambda entry: entry not in provided, entries))
    return before, [entry for entry in entries[len(before) :] if entry not in provided]


def inherited_path() -> list[str]:
    """The entries from PYTHONPATH, without the relative ones, which count as part of the project."""
    named = set(
        map(os.path.abspath, filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    )
    return [entry for entry in dict.fromkeys(import_path()[0]) if entry in named]


def installed_path() -> list[str]:
    """The site-packages folders on the import path."""
    return [entry for entry in sys.path if entry in (*site.getsitepackages(), site.getusersitepackages())]


def take(wanted: bool | list[str]) -> CodeSnapshot:
    """Choose the files to freeze. ``wanted`` is the ``snapshot`` option."""
    if not wanted:
        return CodeSnapshot({}, {})
    mapped = _editable_mappings()
    if wanted is True:
        places = [entry for entry in itertools.chain(*import_path()) if not _is_installed(entry)]
        places += [base if os.path.isdir(base) else f"{base}.py" for base in mapped.values()]
    else:
        places = wanted
        if missing := [place for place in places if not os.path.exists(place)]:
            raise OptionError(
                f"snapshot= names {missing[0]!r}, which does not exist. Expected files or folders."
            )
    files: dict[str, os.stat_result] = {}
    sizes: Counter[str] = Counter()
    total = 0
    for place in dict.fromkeys(places):
        # A folder on the import path is searched for code even if it has an __init__.py.
        is_package = place in mapped.values() or (wanted is not True and place not in import_path()[0])
        for path in [place] if os.path.isfile(place) else _files_in(place, may_be_package=is_package):
            if path not in files and os.access(path, os.R_OK):
                files[path] = details = os.stat(path)
                sizes[os.path.join(place, *Path(path).relative_to(place).parts[:1])] += details.st_size
                total += details.st_size
                if total > MOST_BYTES or len(files) > MOST_FILES:
                    raise OptionError(_too_big(sizes))
    if wanted is not True and (live := [place for place in wanted if _is_read_live(place, files)]):
        warn(
            f"snapshot= cannot freeze {', '.join(map(repr, live))}: only code and the data files of a frozen "
            "package are. A task that opens a file there reads it as it is by then. "
            "Read it before you submit, and pass its content as an argument."
        )
    return CodeSnapshot(files, mapped)


def _is_read_live(place: str, files: Collection[str]) -> bool:
    """Whether tasks would read ``place`` itself: they see frozen copies only of code and of package data."""
    if os.path.isdir(place):
        inside = os.path.join(place, "")
        return not any(path.startswith(inside) for path in files) and bool(_entries(place, is_root=True))
    packages = (str(folder / "__init__.py") for folder in Path(place).parents)
    return not place.endswith(".py") and not any(package in files for package in packages)


def _files_in(folder: str, *, may_be_package: bool) -> Iterator[str]:
    """Skips data that git ignores, as it may be a secret. Ignored code is kept: it is merely generated."""
    found = _walk(folder, may_be_package=may_be_package)
    while paths := list(itertools.islice(found, MOST_FILES)):
        ignored = ignored_by_git(path for path in paths if not path.endswith(".py"))
        yield from (path for path in paths if path not in ignored)


def _walk(
    folder: str,
    *,
    may_be_package: bool = True,
    in_package: bool = False,
    without_code: int = -1,
    above: tuple[str, ...] = (),
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real == _OWN_PACKAGE or real in above:  # Links can lead back to a folder above.
        return
    entries = _entries(folder, is_root=not above)
    names = {entry.name for entry in entries}
    if above and any(marks <= names for marks in _FOREIGN):
        return
    has_code = any(name.endswith(".py") for name in names)
    in_package = in_package or (may_be_package and "__init__.py" in names)
    without_code = 0 if has_code else without_code + 1
    if in_package and not has_code and len(entries) > _MOST_DATA_FILES:
        return
    for entry in entries:
        name = entry.name
        if name.startswith(".") or name in _NEVER_CODE:
            continue
        if os.path.isdir(entry):
            if (in_package or name.isidentifier()) and without_code <= _DEEPEST_WITHOUT_CODE:
                yield from _walk(
                    entry.path, in_package=in_package, without_code=without_code, above=(*above, real)
                )
        elif os.path.isfile(entry) and (name.endswith(".py") or (in_package and _is_small_data(entry))):
            yield entry.path


def _entries(folder: str, *, is_root: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            entries = list(itertools.islice(scan, _MOST_ENTRIES_WITHOUT_CODE))
            if is_root or any(entry.name.endswith(".py") for entry in entries):
                entries += scan
            elif len(entries) == _MOST_ENTRIES_WITHOUT_CODE:
                return []
    except OSError:
        return []
    return sorted(entries, key=lambda entry: entry.name)


def _is_small_data(entry: os.DirEntry[str]) -> bool:
    return not entry.name.endswith(_NOT_DATA) and entry.stat().st_size <= LARGEST_DATA_FILE


def _is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_LIBRARY + os.sep) or not _NEVER_CODE.isdisjoint(path.split(os.sep))


def _editable_mappings() -> dict[str, str]:
    """By module name, the paths of editable installs that use an import finder instead of ``sys.path``."""
    mapped: dict[str, str] = {}
    for finder in sys.meta_path:
        module = sys.modules.get(getattr(finder, "__module__", ""))
        if module and module.__name__.startswith("__editable__"):
            mapped.update(getattr(module, "MAPPING", {}))
        mapped.update(getattr(finder, "_redirections", {}))
    return {name: path.removesuffix("/__init__.py").removesuffix(".py") for name, path in mapped.items()}


def _too_big(sizes: Counter[str]) -> str:
    largest = ", ".join(f"{path} ({size / 2**20:.1f} MiB)" for path, size in sizes.most_common(3))
    return (
        f"The code to freeze is over the limit of {MOST_BYTES >> 20} MiB or {MOST_FILES:,} files. "
        f"Largest so far: {largest}. Name what the tasks need with snapshot=[...], or pass snapshot=False."
    )
