"""Append-only record files: the one container for inputs, outcomes, notes and checkpoints.

    <crc32 of the line's rest> <event> <number> <payload size> <payload crc32> <facts as JSON>\\n<payload>

Nothing need be unpickled, or even parsed as JSON, to tell which tasks are done. A file has one writer at a
time, which makes appending safe on NFS.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..system.shared_disk import retry_io, retry_write
from . import events

Chunks = Sequence[bytes | memoryview]

_BLOCK = 1 << 20
# Payloads up to this size cost next to nothing to check while their lines are read.
SMALL_PAYLOAD = 1 << 16
_TINY_PAYLOAD = 200
_CHECKSUM_DIGITS = 8
_LINE_START = rb"[0-9a-f]{8} [a-z]+ \d+ \d+ [0-9a-f]+ \{"
# NFS may show a file at its full size before all of it has arrived. The rest then reads as zeros.
_GAP = bytes(64)
# Consecutive reports are read as one record, of up to this many bytes. reports.py explains how.
_RUN_BYTES = 1 << 15
_REPORT = events.REPORT.encode()
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class DamagedRecord(Exception):
    """A record's bytes are not those that were written."""


class MissingRecord(DamagedRecord, FileNotFoundError):
    """The file is missing. Unlike other damage, this may be temporary on a shared file system."""

    def __str__(self) -> str:
        return f"{self.filename} is missing"


class Record(NamedTuple):
    event: str
    # The task that the record is about. In a note on an element, it is the element.
    number: int
    facts_json: bytes
    path: Path
    payload_offset: int
    payload_size: int
    payload_checksum: int
    # A tiny payload is kept here, so that the file need not be opened again.
    kept: bytes | None

    @property
    def facts(self) -> dict[str, Any]:
        return json.loads(self.facts_json.decode())  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def payload(self, *, check: bool = True) -> Iterator[BinaryIO]:
        """Opens the file at the start of the payload, after checking its checksum if ``check`` is true."""
        with _open(self.path) as file:
            if check and not _payload_is_intact(file, self):
                raise DamagedRecord(f"{self.path} fails its checksum")
            file.seek(self.payload_offset)
            yield file

    def read(self) -> bytes:
        def read_once() -> bytes:
            with self.payload() as file:
                return file.read(self.payload_size)

        return retry_io(read_once, self.path) if self.kept is None else self.kept

    def is_intact(self) -> bool:
        def check_once() -> bool:
            with _open(self.path) as file:
                return _payload_is_intact(file, self)

        # A small payload was checked when its line was read.
        return self.payload_size <= SMALL_PAYLOAD or retry_io(check_once, self.path)

    def has_gap(self) -> bool:
        """Whether a payload that fails its checksum may only be waiting for NFS to deliver the rest."""
        with self.payload(check=False) as file:
            for start in range(0, self.payload_size, _BLOCK):
                block = file.read(size := min(_BLOCK, self.payload_size - start))
                if len(block) < size or _GAP in block:
                    return True
        return False


class RecordReader:
    """Follows a file as it grows. It stops before a record that is not whole, and tries it again later."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.size = 0
        self.offset = offset
        self.corrupt = False
        # True if the next record has a run of zeros, which NFS may yet replace with the real bytes.
        self.at_gap = False
        self._skipped = False

    @property
    def cut_short(self) -> bool:
        return self.offset < self.size

    def read_new(self, most: int = sys.maxsize, *, past_damage: bool = False) -> list[Record]:
        """``past_damage`` skips damaged records. Use it once the writer has gone, when they cannot heal."""
        try:
            return self.read_existing(most, past_damage=past_damage)
        except MissingRecord:
            return []

    def read_existing(self, most: int = sys.maxsize, *, past_damage: bool = False) -> list[Record]:
        """Like ``read_new``, but the file must be there."""
        records: list[Record] = []
        before = self.offset, self.size
        try:
            # Opening makes NFS fetch the true size, where a bare stat may be answered from its cache.
            with _open(self.path) as file:
                self.size = os.fstat(file.fileno()).st_size
                self.corrupt, self.at_gap = self._skipped, False
                file.seek(self.offset)
                while self.offset < self.size and len(records) < most:
                    if record := self._read_one(file):
                        records.append(record)
                    elif not (past_damage and self.corrupt and self._skip_to_next_line(file)):
                        break
        except OSError as error:
            error.filename = str(self.path)
            self.offset, self.size = before  # The caller has not had these records, so they must come again.
            raise
        return records

    def _skip_to_next_line(self, file: BinaryIO) -> bool:
        import mmap

        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            match = re.compile(_LINE_START).search(content, self.offset + 1)
            if match:
                self.offset, self._skipped = match.start(), True
                file.seek(self.offset)
            return bool(match)

    def _read_one(self, file: BinaryIO) -> Record | None:
        line = file.readline(self.size - self.offset)
        self.at_gap = b"\0" in line
        if not line.endswith(b"\n"):
            return None
        if line[:9] != b"%08x " % zlib.crc32(line[9:]):
            self.corrupt = True
            return None
        _, event, number, size_text, checksum_text, facts = line.split(b" ", 5)
        start, size, checksum = self.offset + len(line), int(size_text), int(checksum_text, 16)
        if start + size > self.size:
            return None
        payload = None
        if size > SMALL_PAYLOAD and event != _REPORT:
            file.seek(start + size)
        elif size and zlib.crc32(payload := file.read(size)) != checksum:
            self.corrupt, self.at_gap = True, _GAP in (payload or b"")
            return None
        if event == _REPORT:
            return self._read_run(file, int(number), line + (payload or b""))
        self.offset = start + size
        return Record(
            sys.intern(event.decode()),
            int(number),
            facts,
            self.path,
            start,
            size,
            checksum,
            payload if size <= _TINY_PAYLOAD else None,
        )

    def _read_run(self, file: BinaryIO, task: int, first: bytes) -> Record:
        """Reads ``first`` and the following reports with the same line, as the payload of one record."""
        start, size = self.offset, len(first)
        ahead = os.pread(file.fileno(), min(max(_RUN_BYTES, size), self.size - start), start)
        # Equal lines begin with equal checksums. Each slice takes one digit of it from every report ahead.
        digits = [ahead[place::size] for place in range(_CHECKSUM_DIGITS)]
        count = min(len(ahead) // size, *map(_count_leading_equals, digits))
        # Each report ends in its own CRC-32, so an intact run has the same CRC-32 as ``count`` copies of one.
        checksum = zlib.crc32(memoryview(ahead)[: count * size])
        if not count or checksum != zlib.crc32(first * count):  # Then they are read, and checked, one by one.
            count, checksum = 1, zlib.crc32(first)
        self.offset = file.seek(start + count * size)
        return Record(
            events.REPORT,
            task,
            first[first.index(b"{") : first.index(b"\n")],
            self.path,
            start,
            count * size,
            checksum,
            None,
        )


def read_all(path: Path, *kinds: str) -> list[Record]:
    """The records of a file that is known to be complete. If events are given, others are skipped."""
    reader = RecordReader(path)
    records = [
        record for record in retry_io(reader.read_existing, path) if not kinds or record.event in kinds
    ]
    if reader.cut_short or not records:
        raise DamagedRecord(f"{path} is cut short or altered")
    return records


def read_first(path: Path, event: str) -> Record:
    """The first record of that event in a file that is known to be complete. The rest is not read."""
    record = read_at(path, 0)
    while record.event != event:
        record = read_at(path, record.payload_offset + record.payload_size)
    return record


def read_at(path: Path, offset: int) -> Record:
    """One record of a file that is known to be complete."""
    for record in retry_io(lambda: RecordReader(path, offset).read_existing(most=1), path):
        return record
    raise DamagedRecord(f"{path} is cut short or altered")


def encode(event: str, number: int = 0, payload: Chunks = (), **facts: object) -> list[bytes | memoryview]:
    size = checksum = 0
    for chunk in payload:
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return [line(event, number, facts, size, checksum), *payload]


def line(event: str, number: int, facts: dict[str, Any], size: int = 0, checksum: int = 0) -> bytes:
    """A record's first line, which is all of a record that has no payload."""
    rest = f"{event} {number} {size} {checksum:x} {_to_json(facts) if facts else '{}'}\n".encode()
    return b"%08x %s" % (zlib.crc32(rest), rest)


def size_of(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def append(path: Path, chunks: Chunks, *, retry: bool = True) -> int:
    """Add encoded records, and return their offset. A failed write is taken back, so that more can follow."""
    start: int | None = None

    def write_once() -> None:
        nonlocal start
        # A file object would cost more than a short task does.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            if start is None:
                start = os.lseek(descriptor, 0, os.SEEK_END)
            else:  # The last try may have written any part of the records, so it is undone.
                os.ftruncate(descriptor, start)
            for chunk in [b"".join(chunks)] if size_of(chunks) <= _BLOCK else chunks:
                rest = memoryview(chunk)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
        except OSError:
            if start is not None:
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, start)
            raise
        finally:
            os.close(descriptor)  # This sends the bytes to an NFS server, which may then report a full quota.

    try:
        retry_write(write_once, path) if retry else write_once()
    except OSError as error:
        error.filename = str(path)
        raise
    return start or 0


def publish(
    path: Path, chunks: Chunks, *, durable: bool = False, unless: Callable[[], bool] | None = None
) -> None:
    """Replace a file in one step: readers find the old content or the new, never a part.

    ``unless`` is called just before the rename. If it returns true, the old content stays.
    """
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not (unless and unless()):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def publish_json(path: Path, content: dict[str, Any]) -> None:
    publish(path, [_to_json(content).encode(), b"\n"])


def _count_leading_equals(text: bytes) -> int:
    return len(text) - len(text.lstrip(text[:1]))


def _open(path: Path) -> BinaryIO:
    try:
        return open(path, "rb")
    except FileNotFoundError as error:
        raise MissingRecord(errno.ENOENT, error.strerror, str(path)) from None


def _payload_is_intact(file: BinaryIO, record: Record) -> bool:
    file.seek(record.payload_offset)
    checksum, left = 0, record.payload_size
    while left and (block := file.read(min(left, _BLOCK))):
        checksum, left = zlib.crc32(block, checksum), left - len(block)
    return not left and checksum == record.payload_checksum
