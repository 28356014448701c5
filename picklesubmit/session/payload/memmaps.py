"""Pickling memory-mapped arrays: tasks map the same file if they can, and otherwise get a copy."""

from __future__ import annotations

import contextlib
import functools
import gc
import mmap
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...picklerunner.pickling import memmaps, reducers
from ...picklerunner.pickling.cloudpickle_internals import Recipe
from ..arguments.mapped import whole_map_of

# Up to this size, it is quick to copy an array or to read all of it for a digest.
MOST_BYTES_READ = 64 << 20
# The writable maps that this process has submitted, by the map's id and the sweep's path.
_sent: weakref.WeakValueDictionary[tuple[int, Path | None], Any] = weakref.WeakValueDictionary()


class _File(NamedTuple):
    """The part of a file that one ``numpy.memmap`` covers. Its views are pickled as views of this."""

    path: str
    mode: str
    offset: int
    size: int

    def __reduce__(self) -> Recipe:
        return memmaps.open_bytes, tuple(self)


class Maps:
    """The maps of one submission. ``can_map`` says whether its tasks may map a file that they only read."""

    def __init__(self, sweep: Path | None = None, can_map: Callable[[str], bool] = lambda _: True) -> None:
        # The files that tasks have been given to write to.
        self.writable: set[str] = set()
        self._sweep, self._can_map = sweep, can_map
        # By the id of a whole map, and the mode. Holding the map keeps its id from being reused.
        self._files: dict[tuple[int, str], tuple[_File | None, object]] = {}

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Picklers made in this block pickle mapped arrays as references to their files, where they can."""
        token = reducers.for_maps.set(self._reduce if "numpy" in sys.modules else None)
        try:
            yield
        finally:
            reducers.for_maps.reset(token)

    def _reduce(self, array: Any) -> Recipe | None:
        if type(array) is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
            return _of_masked(array)
        if (whole := whole_map_of(array)) is None:
            return None
        mode = _mode_of(array, whole)
        if (key := (id(whole), mode)) not in self._files:
            if whole.mode in ("r+", "w+"):
                _sent[id(whole), self._sweep] = whole
                whole.flush()  # Otherwise another node may see the file's old content and time.
            file = _file_of(whole, mode)
            self._files[key] = file if file and (mode == "r+" or self._can_map(file.path)) else None, whole
        if (file := self._files[key][0]) is None:
            # Writes to the copy of a writable map would be lost, so the copy is made read-only.
            content = sys.modules["numpy"].array(array)
            return memmaps.copy, (content, type(array), mode == "c", identity_of(array))
        if mode == "r+":
            self.writable.add(file.path)
        return memmaps.view, (
            file,
            type(array),
            array.dtype,
            array.shape,
            array.strides,
            _start(array, whole),
        )


def identity_of(array: Any) -> tuple[object, ...] | None:
    """What a resume compares in place of a mapped array's content, or None to compare the content."""
    if (whole := whole_map_of(array)) is None:
        return getattr(array, "__dict__", {}).get("copied_from")
    mode = _mode_of(array, whole)
    if (mode != "r+" and array.nbytes <= MOST_BYTES_READ) or not (file := _file_of(whole, mode)):
        return None
    # A writable file's time says nothing, as tasks change it. They record whether it was input or output.
    version = None if mode == "r+" else os.stat(file.path).st_mtime_ns
    return (
        file.path,
        file.offset + _start(array, whole),
        str(array.dtype),
        array.shape,
        array.strides,
        version,
    )


def is_made_anew(path: str, sweep: Path) -> bool:
    """Whether this process has emptied the file with a "w+" map that it has not submitted to the sweep."""
    cls = getattr(sys.modules.get("numpy"), "memmap", None)
    wholes = (obj for obj in gc.get_objects() if type(obj) is cls and isinstance(obj.base, mmap.mmap))
    return any(
        whole.mode == "w+" and str(whole.filename) == path and (id(whole), sweep) not in _sent
        for whole in wholes
    )


def _of_masked(array: Any) -> Recipe | None:
    if whole_map_of(array.data) is None:
        return None
    options = {"fill_value": array.fill_value, "hard_mask": array.hardmask}
    cls: Any = type(array)
    return functools.partial(cls, **options), (array.data, array.mask)


def _mode_of(array: Any, whole: Any) -> str:
    return "r" if not array.flags.writeable else "c" if whole.mode == "c" else "r+"


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _start(array: Any, whole: Any) -> int:
    return _address(array) - _address(whole)


def _file_of(whole: Any, mode: str) -> _File | None:
    """The file behind the map, or None if no file has the map's content any more."""
    first = _address(whole) - whole.offset % mmap.ALLOCATIONGRANULARITY
    addresses = f"{first:x}-{first + len(whole.base) + -len(whole.base) % mmap.PAGESIZE:x}"
    path = real = os.fspath(whole.filename or "")
    with contextlib.suppress(OSError):  # Linux knows whether the file has been renamed, replaced or deleted.
        real = os.readlink(f"/proc/self/map_files/{addresses}")
    # NFS renames a deleted file to .nfs* while it is still open.
    if not os.path.isfile(real) or os.path.basename(real).startswith(".nfs"):
        return None
    if whole.mode == "c" and not _is_unwritten(addresses):
        return None
    is_same = os.path.isfile(path) and os.path.samefile(path, real)
    return _File(path if is_same else real, mode, whole.offset, whole.nbytes)


def _is_unwritten(addresses: str) -> bool:
    """Whether a copy-on-write map still equals its file. The script's writes would be only in memory."""
    with contextlib.suppress(OSError):
        maps = Path("/proc/self/smaps").read_text(errors="replace")
        own = re.search(rf"(?ms)^{addresses} .*?^Anonymous: *(\d+).*?^Swap: *(\d+)", maps)
        return own is not None and own.groups() == ("0", "0")
    return False
