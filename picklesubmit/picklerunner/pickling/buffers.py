"""Giving each packed task the large buffers of a shared pickle as a private memory mapping of the file.

The buffers lie inside the pickle as usual, so any unpickler can read it. The record's fact ``buffers`` says
where they are.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import weakref
from collections.abc import Sequence
from pathlib import Path

from ..format.records import Chunks, Record

# Vector instructions want this alignment, and no dtype needs more.
ALIGNMENT = 64
# Below this total, reading costs less than mapping.
_WORTH_MAPPING = 1 << 18
# Each mapping holds a descriptor, and tasks may keep theirs for good.
_MOST_MAPPINGS = 96

# Within the payload: where the buffer's instruction starts, where its bytes start, and how many there are.
Span = Sequence[int]


def aligned(chunks: Chunks) -> tuple[Chunks, list[Span]]:
    """The pickle with each large buffer at an aligned offset, and the spans of those buffers."""
    result: list[bytes | memoryview] = []
    spans: list[Span] = []
    size = 0
    for chunk in chunks:
        if result and (instruction := _instruction_for(chunk, result[-1])):
            # The pickler puts a large buffer between frames, where further instructions can go too.
            spaces = -(size + 3) % ALIGNMENT
            padding = pickle.SHORT_BINBYTES + bytes([spaces]) + b" " * spaces + pickle.POP
            result[-1:] = [result[-1][: -len(instruction)], padding + instruction]
            size += len(padding)
            spans.append((size - len(instruction), size, len(chunk)))
        result.append(chunk)
        size += len(chunk)
    return (result, spans) if sum(span[2] for span in spans) >= _WORTH_MAPPING else (chunks, [])


def _instruction_for(chunk: bytes | memoryview, before: bytes | memoryview) -> bytes | None:
    """The instruction before the chunk, if the chunk is a buffer that a view of any memory can replace."""
    if not isinstance(chunk, memoryview) or isinstance(chunk.obj, bytes | bytearray):
        return None
    size = len(chunk).to_bytes(8, "little")
    forms = (pickle.BYTEARRAY8 + size, pickle.BINBYTES8 + size, pickle.BINBYTES + size[:4])
    return next((form for form in forms if before[-len(form) :] == form), None)


class Mapper:
    """Keeps each file open, so that a task costs the file server nothing."""

    def __init__(self) -> None:
        self._open: dict[Path, tuple[int, os.stat_result]] = {}
        self._live: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def split(self, record: Record, spans: Sequence[Span]) -> tuple[bytes, list[memoryview]] | None:
        """The pickle without its buffers, and new private views of them. None if mapping is not possible."""
        if (payload := self._map(record)) is None:
            return None
        pieces: list[bytes | memoryview] = []
        views, end = [], 0
        for instruction, start, size in spans:
            is_writable = payload[instruction] == pickle.BYTEARRAY8[0]
            pieces += payload[end:instruction], pickle.NEXT_BUFFER
            end = start + size
            views.append(payload[start:end] if is_writable else payload[start:end].toreadonly())
        return b"".join([*pieces, payload[end:]]), views

    def _map(self, record: Record) -> memoryview | None:
        if len(self._live) >= _MOST_MAPPINGS:
            return None
        lead = record.payload_offset % mmap.ALLOCATIONGRANULARITY
        try:
            mapping = mmap.mmap(
                self._descriptor(record.path),
                lead + record.payload_size,
                access=mmap.ACCESS_COPY,
                offset=record.payload_offset - lead,
            )
        except (OSError, ValueError):  # The file system cannot map, or the file has been cut short.
            return None
        self._live.add(mapping)
        return memoryview(mapping)[lead:]

    def _descriptor(self, path: Path) -> int:
        with contextlib.suppress(KeyError, OSError):
            descriptor, details = self._open[path]
            # A task may have closed the descriptor, and another file may have its number now.
            if os.path.samestat(os.fstat(descriptor), details):
                return descriptor
        descriptor = os.open(path, os.O_RDONLY)
        self._open[path] = descriptor, os.fstat(descriptor)
        return descriptor
