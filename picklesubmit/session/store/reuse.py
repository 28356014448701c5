"""Finding code or data that an earlier submission has stored already, so that a new one can refer to it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ...picklerunner.format import records
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.format.records import Chunks
from .transactions import Phase, deciding_phase, phase_of

_BLOCK = 1 << 16
# Smaller data is stored again, which costs less than looking for it.
WORTH_FINDING = 1 << 17


def with_code(folder: SubmissionFolder, archive: Chunks) -> int | None:
    """The number of a submission whose code.rec has exactly these bytes."""
    size = records.size_of(archive)
    for other in _reusable(folder, lambda other: other.code.stat().st_size == size):
        if _has_bytes(other.code, 0, archive):
            return other.number
    return None


class SharedRecords:
    """The records in the shared.rec of the submissions before ``folder``."""

    def __init__(self, folder: SubmissionFolder) -> None:
        self._folder = folder
        self._is_listed = False
        # By the payload's size: the submission, and the offsets of the record and of its payload.
        self._by_size: dict[int, list[tuple[SubmissionFolder, int, int]]] = {}

    def take(self, payload: Chunks) -> tuple[int, int] | None:
        """The submission's number and the offset of an earlier record with this payload.

        Each record is returned only once, since two objects that are merely equal must not become one.
        """
        if not self._is_listed:
            self._is_listed = True
            for other in _reusable(self._folder, lambda other: other.shared.stat().st_size >= WORTH_FINDING):
                self._list(other)
        candidates = self._by_size.get(records.size_of(payload), [])
        for place, (other, offset, start) in enumerate(candidates):
            if _has_bytes(other.shared, start, payload):
                del candidates[place]
                return other.number, offset
        return None

    def _list(self, other: SubmissionFolder) -> None:
        offset = 0
        with contextlib.suppress(OSError):
            for record in records.RecordReader(other.shared).read_new():
                self._by_size.setdefault(record.payload_size, []).append(
                    (other, offset, record.payload_offset)
                )
                offset = record.payload_offset + record.payload_size


def _reusable(
    folder: SubmissionFolder, is_of_use: Callable[[SubmissionFolder], bool]
) -> Iterator[SubmissionFolder]:
    """The earlier submissions that cannot be taken back without ``folder`` going too, the latest first."""
    is_same_transaction, later = True, folder
    for other in map(folder.sweep.submission, reversed(range(folder.number))):
        try:
            is_same_transaction = is_same_transaction and phase_of(later) is Phase.JOINED
        except OSError:
            is_same_transaction = False
        later = other
        with contextlib.suppress(OSError):  # If the earlier file cannot be read, the data is stored again.
            if is_of_use(other) and (is_same_transaction or _is_committed(other)):
                yield other


def _is_committed(folder: SubmissionFolder) -> bool:
    phase = deciding_phase(folder)
    return phase is Phase.COMMITTED or (phase is None and folder.description.exists())


def _has_bytes(path: Path, offset: int, chunks: Chunks) -> bool:
    """Compares the bytes and not their checksums, so that a damaged file is never reused."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(offset)
        blocks = (chunk[start : start + _BLOCK] for chunk in chunks for start in range(0, len(chunk), _BLOCK))
        return all(file.read(len(block)) == bytes(block) for block in blocks)
    return False
