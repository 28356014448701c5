"""Loading the same shared objects for task after task, without reading them for each."""

from __future__ import annotations

import contextlib
import io
from typing import NamedTuple

from ..format.layout import SweepFolder
from ..format.records import SMALL_PAYLOAD, Record
from ..system import gc_control
from . import buffers, tables
from .pickles import WHOLE, Key, Loader, OnDefinition, Parts

# Tables that the present task does not use are kept up to this total size, counted as pickles. In memory they
# are several times as large.
_MOST_IDLE_BYTES = 16 << 20
# A pickle of this size has neither a table nor a large buffer.
_LITTLE = 10_000


class _Kept(NamedTuple):
    parts: Parts
    original: tables.Original
    size: int


class PackedLoader(Loader):
    """After each ``forget``, it gives new mappings of large buffers and new copies of tables."""

    def __init__(self, sweep: SweepFolder, on_definition: OnDefinition) -> None:
        super().__init__(sweep, on_definition)
        self._mapper = buffers.Mapper()
        self._collector = gc_control.Collector()
        self._holds_much = False
        self._kept: dict[Key, _Kept] = {}
        self._loaded_before: set[Key] = set()
        self._of_last_task: set[Key] = set()

    def forget(self) -> None:
        self._of_last_task = set(self._loaded)
        self._loaded_before |= self._of_last_task
        super().forget()
        self._collector.collect(is_urgent=self._holds_much)
        self._holds_much = False

    def _load_shared(self, key: Key, record: Record) -> Parts:
        if record.payload_size <= _LITTLE:
            return super()._load_shared(key, record)
        self._holds_much |= record.payload_size > SMALL_PAYLOAD
        facts = record.facts
        if facts.get("table"):
            with gc_control.paused():
                return self._copy_of_table(key, record)
        # The first load runs imports, which may have their own plans for the collector.
        with gc_control.paused() if key in self._loaded_before else contextlib.nullcontext():
            if "buffers" in facts and (split := self._mapper.split(record, facts["buffers"])):
                return self._unpickle(io.BytesIO(split[0]), split[1])
            return super()._load_shared(key, record)

    def _copy_of_table(self, key: Key, record: Record) -> Parts:
        if key not in self._kept:
            size = record.payload_size
            may_come_again = key in self._of_last_task or not self._loaded_before
            is_wanted = may_come_again or self._size_kept() + size <= _MOST_IDLE_BYTES
            self._drop_idle()
            parts = super()._load_shared(key, record)
            if not (is_wanted and (found := tables.survey(parts(WHOLE))).is_table):
                return parts
            self._kept[key] = _Kept(parts, tables.Original(found.mutable.values()), size)
        original_part, counterpart = self._kept[key].parts, self._kept[key].original.copy()
        return lambda place: counterpart(original_part(place))

    def _size_kept(self) -> int:
        return sum(kept.size for kept in self._kept.values())

    def _drop_idle(self) -> None:
        """Frees the memory of tables that the task has not asked for, before it loads another."""
        for key in sorted(self._kept.keys() - self._loaded.keys(), key=lambda key: -self._kept[key].size):
            if self._size_kept() > _MOST_IDLE_BYTES:
                del self._kept[key]
