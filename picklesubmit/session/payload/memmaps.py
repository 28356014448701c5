"""Memory-mapped arrays on their way to tasks, which map the same file if they can, and else get a copy."""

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

# Up to this size, an array is quickly copied, or read for a digest.
MOST_BYTES_READ = 64 << 20
# The writable maps that this process has sent, by their id and the sweep.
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
    """Those of one submission. ``can_map`` says whether its tasks are to map a file that they only read."""

    def __init__(self, sweep: Path | None = None, can_map: Callable[[str], bool] = lambda _: True) -> None:
        # The files that tasks have been given to write to.
        self.writable: set[str] = set()
        self._sweep, self._can_map = sweep, can_map
        # By the id of a whole map, and the mode. Holding the map keeps its id from being reused.
        self._files: dict[tuple[int, str], tuple[_File | None, object]] = {}

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Each pickler that is made in this block refers to the files."""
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
                whole.flush()  # Until then, another node may see neither the content nor its time.
            file = _file_of(whole, mode)
            self._files[key] = file if file and (mode == "r+" or self._can_map(file.path)) else None, whole
        if (file := self._files[key][0]) is None:
            # What a task wrote to the copy of a writable map would be lost, so it cannot write.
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
    """What stands for a mapped array in a resume. It is None if the content does."""
    if (whole := whole_map_of(array)) is None:
        return getattr(array, "__dict__", {}).get("copied_from")
    mode = _mode_of(array, whole)
    if (mode != "r+" and array.nbytes <= MOST_BYTES_READ) or not (file := _file_of(whole, mode)):
        return None
    # Tasks change a writable file, and record for themselves whether it was their input or their output.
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
    """Whether this process has a map of the file that "w+" has emptied, and the sweep has not had."""
    cls = getattr(sys.modules.get("numpy"), "memmap", None)
    wholes = (each for each in gc.get_objects() if type(each) is cls and isinstance(each.base, mmap.mmap))
    return any(
        each.mode == "w+" and str(each.filename) == path and (id(each), sweep) not in _sent for each in wholes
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
    """It is None unless a file still has the map's content."""
    first = _address(whole) - whole.offset % mmap.ALLOCATIONGRANULARITY
    addresses = f"{first:x}-{first + len(whole.base) + -len(whole.base) % mmap.PAGESIZE:x}"
    path = real = os.fspath(whole.filename or "")
    with contextlib.suppress(OSError):  # Linux knows whether it has been renamed, replaced or deleted.
        real = os.readlink(f"/proc/self/map_files/{addresses}")
    if not os.path.isfile(real) or os.path.basename(real).startswith(
        ".nfs"
    ):  # NFS renames in place of deleting.
        return None
    if whole.mode == "c" and not _is_unwritten(addresses):
        return None
    is_same = os.path.isfile(path) and os.path.samefile(path, real)
    return _File(path if is_same else real, mode, whole.offset, whole.nbytes)


def _is_unwritten(addresses: str) -> bool:
    """What the script has written to a copy-on-write map is only in its own memory."""
    with contextlib.suppress(OSError):
        maps = Path("/proc/self/smaps").read_text(errors="replace")
        own = re.search(rf"(?ms)^{addresses} .*?^Anonymous: *(\d+).*?^Swap: *(\d+)", maps)
        return own is not None and own.groups() == ("0", "0")
    return False
