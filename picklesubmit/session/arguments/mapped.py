"""Telling an array whose memory is a file's."""

from __future__ import annotations

import mmap
import sys
from typing import Any


def whole_map_of(array: Any) -> Any:
    """The ``numpy.memmap`` whose memory the array uses. It is None for any other array or object."""
    numpy: Any = sys.modules.get("numpy")
    cls: Any = type(array)
    # A class that pickles in its own way, such as a quantity with a unit, has more to it than this memory.
    if not (numpy and issubclass(cls, numpy.ndarray) and cls.__reduce__ is numpy.ndarray.__reduce__):
        return None
    whole = array
    while (base := getattr(whole, "base", None)) is not None and not isinstance(base, mmap.mmap):
        whole = base
    return whole if base is not None and isinstance(whole, numpy.memmap) and array.size else None
