"""Append-only record files: the one container for inputs, outcomes, notes and checkpoints.

    <crc32 of the JSON> {"event": ..., "size": 123, "crc": ...}\\n<123 bytes of pickle>

Headers can be read without unpickling anything. A file has one writer, which makes appending safe on NFS.
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

Chunks = Sequence[bytes | memoryview]

_BLOCK = 1 << 20
# Payloads up to this size cost next to nothing to check while their headers are read.
_CHECKED_IN_PASSING = 1 << 16


class DamagedRecord(Exception):
    """A record's bytes are not those that were written."""


class Record(NamedTuple):
    header: dict[str, Any]
    path: Path
    payload_offset: int

    @property
    def payload_size(self) -> int:
        return int(self.header.get("size", 0))

    @contextlib.contextmanager
    def payload(self) -> Iterator[BinaryIO]:
        """The file, placed at a payload whose checksum has just been checked."""
        if not self.path.exists():
            raise DamagedRecord(f"{self.path} is missing")
        with self.path.open("rb") as file:
            if not _payload_is_intact(file, self):
                raise DamagedRecord(f"{self.path} fails its checksum")
            file.seek(self.payload_offset)
            yield file

    def read(self) -> bytes:
        with self.payload() as file:
            return file.read(self.payload_size)


class RecordReader:
    """Follows a file as it grows. It stops before a record that is not whole, and tries it again later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.corrupt = False
        self._offset = 0

    @property
    def cut_short(self) -> bool:
        return self._offset < self.size

    def read_new(self) -> list[Record]:
        records: list[Record] = []
        # Opening makes NFS fetch the true size, where a bare stat may be answered from its cache.
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            self.corrupt = False
            while self.cut_short and (record := self._read_one(file)):
                records.append(record)
                self._offset = record.payload_offset + record.payload_size
        return records

    def _read_one(self, file: BinaryIO) -> Record | None:
        file.seek(self._offset)
        line = file.readline(self.size - self._offset)
        if not line.endswith(b"\n"):
            return None
        text = line[9:-1]
        if line != _header_line(text):
            self.corrupt = True
            return None
        record = Record(json.loads(text), self.path, self._offset + len(line))
        if record.payload_offset + record.payload_size > self.size:
            return None
        self.corrupt = record.payload_size <= _CHECKED_IN_PASSING and not _payload_is_intact(file, record)
        return None if self.corrupt else record


def read_all(path: Path) -> list[Record]:
    """The records of a file that is known to be complete."""
    reader = RecordReader(path)
    records = reader.read_new()
    if reader.cut_short or not records:
        raise DamagedRecord(f"{path} is missing, cut short or altered")
    return records


def encode(header: dict[str, Any], payload: Chunks = ()) -> list[bytes | memoryview]:
    if payload:
        checksum = 0
        for chunk in payload:
            checksum = zlib.crc32(chunk, checksum)
        header = {**header, "size": sum(map(len, payload)), "crc": checksum}
    return [_header_line(json.dumps(header, separators=(",", ":")).encode()), *payload]


def append(path: Path, chunks: Chunks) -> None:
    """Add encoded records. A failed write is taken back, so that a later one can still be read."""
    file = path.open("ab")
    start = file.tell()
    try:
        with file:
            file.writelines(chunks)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, start)
        error.filename = str(path)
        raise


def publish(path: Path, chunks: Chunks, *, durable: bool = False) -> None:
    """Replace a file in one step: readers find the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def publish_json(path: Path, content: dict[str, Any]) -> None:
    publish(path, [json.dumps(content).encode(), b"\n"])


def _header_line(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _payload_is_intact(file: BinaryIO, record: Record) -> bool:
    file.seek(record.payload_offset)
    checksum, left = 0, record.payload_size
    while left and (block := file.read(min(left, _BLOCK))):
        checksum, left = zlib.crc32(block, checksum), left - len(block)
    return not left and checksum == record.header.get("crc", 0)
