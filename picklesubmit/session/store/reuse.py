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
    for other in _lasting(folder, lambda other: other.code.stat().st_size == size):
        if _holds(other.code, 0, archive):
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
        """The submission and offset of a record with that payload.

        Each is given only once, since two objects that are merely equal must not become one.
        """
        if not self._is_listed:
            self._is_listed = True
            for other in _lasting(self._folder, lambda other: other.shared.stat().st_size >= WORTH_FINDING):
                self._list(other)
        candidates = self._by_size.get(records.size_of(payload), [])
        for place, (other, offset, start) in enumerate(candidates):
            if _holds(other.shared, start, payload):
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


def _lasting(
    folder: SubmissionFolder, is_of_use: Callable[[SubmissionFolder], bool]
) -> Iterator[SubmissionFolder]:
    """The earlier submissions whose files stay for as long as those of ``folder`` do, the latest first."""
    is_same_transaction, later = True, folder
    for other in map(folder.sweep.submission, reversed(range(folder.number))):
        try:
            is_same_transaction = is_same_transaction and phase_of(later) is Phase.JOINED
        except OSError:
            is_same_transaction = False
        later = other
        with contextlib.suppress(OSError):  # What cannot be read now is stored again.
            if is_of_use(other) and (is_same_transaction or _counts(other)):
                yield other


def _counts(folder: SubmissionFolder) -> bool:
    phase = deciding_phase(folder)
    return phase is Phase.COMMITTED or (phase is None and folder.description.exists())


def _holds(path: Path, offset: int, chunks: Chunks) -> bool:
    """The bytes are compared, not their checksums, so that a damaged file is never built on."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(offset)
        blocks = (each[start : start + _BLOCK] for each in chunks for start in range(0, len(each), _BLOCK))
        return all(file.read(len(block)) == bytes(block) for block in blocks)
    return False
