"""Writing shared.rec, the file with the objects that a submission's tasks have in common."""

from __future__ import annotations

import zlib

from ...picklerunner.format import events, records
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.format.records import Chunks
from ...picklerunner.pickling import buffers
from ..store.reuse import WORTH_FINDING, SharedRecords


class SharedFile:
    def __init__(self, folder: SubmissionFolder) -> None:
        self._folder = folder
        self._earlier = SharedRecords(folder)
        self._size = 0

    def add(self, pickled: Chunks, *, is_table: bool) -> tuple[int, int]:
        """Store a pickle, or reuse an earlier submission's. Returns the submission's number and an offset."""
        payload, spans = buffers.aligned(pickled)
        # Even a small table is reused: a new offset would change the pickle that refers to it, maybe large.
        if (is_table or records.size_of(payload) >= WORTH_FINDING) and (found := self._earlier.take(payload)):
            return found
        facts: dict[str, object] = {"table": True} if is_table else {"buffers": spans} if spans else {}
        encoded = records.encode(events.SHARED, 0, payload, **facts)
        if spans:
            encoded[0] = _lengthened(bytes(encoded[0]), -(self._size + len(encoded[0])) % buffers.ALIGNMENT)
        records.append(self._folder.shared, encoded)
        offset = self._size
        self._size += records.size_of(encoded)
        return self._folder.number, offset


def _lengthened(line: bytes, spaces: int) -> bytes:
    """Pad a record's JSON header with spaces. Encoding it again would mean another pass over the payload."""
    rest = line.partition(b" ")[2].removesuffix(b"\n") + b" " * spaces + b"\n"
    return b"%08x %s" % (zlib.crc32(rest), rest)
