"""Reopening the script's memory-mapped arrays. Stored pickles name these functions: they must stay here."""

from __future__ import annotations

import importlib
import os
from typing import Any

from ..dependencies import recorder


class MissingFile(OSError):
    """The file behind a memory-mapped array is not there, or has become too short."""


def open_bytes(path: str, mode: str, offset: int, size: int) -> Any:
    if recorder.current and recorder.current.is_recording:
        recorder.current.files.map(path, is_writable=mode == "r+")
    # NumPy would lengthen a writable file that is too short.
    if not os.path.isfile(path) or os.path.getsize(path) < offset + size:
        raise MissingFile(
            f"{path}, which a memory-mapped array was made from, is missing or too short on "
            f"{os.uname().nodename}. Keep it where the nodes can reach it until the tasks end, or pass "
            "numpy.array(...) of it for a copy"
        )
    return importlib.import_module("numpy").memmap(path, "uint8", mode, offset, (size,))


def view(raw: Any, cls: Any, dtype: Any, shape: Any, strides: Any, start: int) -> Any:
    numpy = importlib.import_module("numpy")
    array = numpy.ndarray.__new__(cls, shape, dtype, raw, start, strides)
    if isinstance(array, numpy.memmap):
        array.__array_finalize__(raw)  # This gives it its file name, and lets it flush.
    return array


def copy(array: Any, cls: Any, is_writable: bool, origin: object) -> Any:
    """``origin`` stands for the content of a large array, so that a resume need not read all of it."""
    array = array.view(importlib.import_module("numpy").memmap if origin else cls)
    if origin:
        array.copied_from = origin
    if not is_writable:
        array.flags.writeable = False
    return array
