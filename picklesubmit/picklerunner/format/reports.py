"""How a report is stored, so that a million can be checked and read without a Python loop over them.

    <line, whose facts are the metrics' names and types> <step> <time> <values> <which are given> <crc32>

A payload that ends in its own CRC-32 always has the same CRC-32. So reports with the same names have the very
same line and size, and a run of them can be taken as one record: see ``records.RecordReader``.
"""

from __future__ import annotations

import json
import struct
import sys
import zlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from . import events, records

# By name: a number for each report, or None where a report lacks it. STEP and TIME are among the names.
Columns = dict[str, Sequence[Any]]
# The time is in milliseconds since the epoch.
STEP, TIME = "step", "@ms"

_INTEGER, _FLOAT = "q", "d"
_NUMBER_SIZE, _CHECKSUM_SIZE = 8, 4
# Up to this many names, a report keeps room for earlier reports' metrics, so that its line stays the same.
_MOST_NAMES_KEPT = 32


class Encoder:
    """Encodes the reports of one start of a task."""

    def __init__(self, task: int) -> None:
        self._task = task
        self._types: dict[str, str] = {}
        self._line = b""

    def encode(self, step: int, seconds: float, values: Mapping[str, float]) -> bytes:
        if not all(self._has_room_for(name, value) for name, value in values.items()):
            self._make_room_for(values)
        numbers = [values.get(name, 0) for name in self._types]
        are_given = map(values.__contains__, self._types)
        body = struct.pack(_layout(self._types), step, round(1000 * seconds), *numbers, *are_given)
        payload = body + zlib.crc32(body).to_bytes(_CHECKSUM_SIZE, "little")
        if not self._line:
            self._line = bytes(records.encode(events.REPORT, self._task, [payload], types=self._types)[0])
        return self._line + payload

    def _has_room_for(self, name: str, value: float) -> bool:
        """An integer fits the place of a float, but not the other way round."""
        return self._types.get(name) == _FLOAT or (name in self._types and type(value) is int)

    def _make_room_for(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if not self._has_room_for(name, value):
                self._types[name] = _INTEGER if type(value) is int else _FLOAT
        if len(self._types) > _MOST_NAMES_KEPT:
            self._types = {name: self._types[name] for name in values}
        self._line = b""


def decode(run: bytes) -> Columns:
    """``run`` holds whole reports that all begin with the same line."""
    line = run[: run.index(b"\n") + 1]
    types = json.loads(line[line.index(b"{") :])["types"]
    size = len(line) + struct.calcsize(_layout(types)) + _CHECKSUM_SIZE
    columns: Columns = {
        name: _gathered(run, len(line) + _NUMBER_SIZE * place, size, kind)
        for place, (name, kind) in enumerate({STEP: _INTEGER, TIME: _INTEGER, **types}.items())
    }
    for place, name in enumerate(types, size - _CHECKSUM_SIZE - len(types)):
        are_given = run[place::size]
        if 1 not in are_given:
            del columns[name]
        elif 0 in are_given:
            columns[name] = [
                value if given else None for value, given in zip(columns[name], are_given, strict=True)
            ]
    return columns


def _gathered(run: bytes, offset: int, stride: int, kind: str) -> Sequence[float]:
    """The number at that offset of every report. Each slice takes one of its bytes from them all."""
    gathered = bytearray(len(run) // stride * _NUMBER_SIZE)
    for place in range(_NUMBER_SIZE):
        gathered[place::_NUMBER_SIZE] = run[offset + place :: stride]
    numbers = array(kind, gathered)
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def _layout(types: Mapping[str, str]) -> str:
    return f"<2q{''.join(types.values())}{len(types)}?"
