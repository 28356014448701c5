"""Describing files, in the same way when a task reads them and when a resume looks at them again.

Over SSH this source is sent to the login node, so it keeps to Python 3.6 and imports nothing of ours.
"""

import fnmatch
import os
import stat
from typing import Any, Dict, List, Optional, Sequence, Set, Tuple

# A file up to this size counts by its content, and a larger file by its size and time.
LARGEST_DIGESTED = 4 << 20
NOT_A_FILE = "not a file"
# The pattern that matches every subfolder.
ANY_FOLDER = "*/"


def digest(content: bytes) -> str:
    import hashlib  # Most short tasks read no file, and start faster without it.

    return hashlib.sha256(content).hexdigest()[:16]


def stamp(path: str) -> Any:
    """A digest of a small file, or the size and time of a large one. None if there is no such file."""
    try:
        details = os.stat(path)
        if not stat.S_ISREG(details.st_mode):
            return NOT_A_FILE
        if details.st_size > LARGEST_DIGESTED:
            return [details.st_size, details.st_mtime_ns]
        with open(path, "rb", buffering=0) as file:
            return digest(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return None


def stamp_if_readable(path: str) -> Any:
    """Like ``stamp``, for a word that may well be no path. None unless it names a readable file."""
    return stamp(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None


def is_folder(path: str) -> bool:
    return os.path.isdir(path)


def has_entries(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


def names(folder: str, patterns: Sequence[str] = ("*",)) -> Optional[List[str]]:
    """The entries that match any of the patterns, without hidden ones. It is None if there is no folder."""
    try:
        found = list(filter(_is_visible, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if "*" not in patterns:
        matching = {name for pattern in patterns for name in fnmatch.filter(found, pattern)}
        with_folders = ANY_FOLDER in patterns
        found = [n for n in found if n in matching or (with_folders and is_folder(os.path.join(folder, n)))]
    return sorted(found)


def changed_since(folder: str, since_ns: int, skipped: str) -> Dict[str, int]:
    """For the folder, and each file and folder below it, the time of its last change if that is later."""
    changed = {}
    waiting = [folder]
    visited: Set[Tuple[int, int]] = set()
    while waiting:
        path = waiting.pop()
        try:
            details = os.stat(path)
        except FileNotFoundError:
            continue
        if details.st_ctime_ns > since_ns:  # Unlike the mtime, no copy can set this back.
            changed[path] = details.st_ctime_ns
        if stat.S_ISDIR(details.st_mode) and (details.st_dev, details.st_ino) not in visited:
            visited.add((details.st_dev, details.st_ino))  # Links may form a loop.
            below = (os.path.join(path, name) for name in names(path) or ())
            waiting.extend(entry for entry in below if entry != skipped)
    return changed


def attempt(function: str, *arguments: Any) -> Tuple[Any, Optional[str]]:
    """Calls the function of that name in this module. Returns its answer, and the error if there is one."""
    try:
        return globals()[function](*arguments), None
    except OSError as error:
        return None, str(error)


def texts(folder: str) -> Dict[str, str]:
    """By name, the content of each file in the folder."""
    names(os.path.dirname(folder))  # NFS caches that a name was missing, and a listing clears that.
    found = {}
    for name in names(folder) or ():
        with open(os.path.join(folder, name), encoding="ascii", errors="replace") as file:
            found[name] = file.read()
    return found


def top_level_names(info_folder: str) -> List[str]:
    """What a distribution puts into site-packages, going by its .dist-info or .egg-info folder."""
    found: Set[str] = set()
    for name in {"RECORD", "top_level.txt"}.intersection(names(info_folder) or ()):
        with open(os.path.join(info_folder, name), encoding="utf-8", errors="replace") as file:
            found.update(line.strip().split(",")[0].split("/")[0].split(".")[0] for line in file)
    return sorted(found)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__"
