"""The columns that a later stage's table gets from its inputs' arguments.

They are copied at submission, so that the table stays whole when the earlier sweep is moved or deleted.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...picklerunner.format import events, records
from ...picklerunner.format.layout import SubmissionFolder, SweepFolder
from ...picklerunner.metrics.fields import parts_of
from ...picklerunner.pickling import pickles
from ...picklerunner.search.space import label_of
from ..payload.partial_loading import FrugalLoader, Salvager, Unloadable
from ..task import Task
from ..tracking import arguments
from ..tracking.snapshots import SweepSnapshot
from .finding import tasks_in

Row = dict[str, Any]

MOST_BYTES = 1024


class Reader:
    """Reads the arguments of inputs. It loads each earlier sweep's shared objects once."""

    def __init__(self) -> None:
        self._loader = functools.cache(lambda path: FrugalLoader(SweepFolder(path)))
        self._stored: dict[Path, dict[int, Row]] = {}

    def inherited(self, own: Mapping[str, Any]) -> Row:
        """For a call with these arguments. If it has several inputs, each column names its parameter."""
        rows = {name: self._row_of(value) for name, value in own.items() if type(value) is Task}
        if len(rows) == 1:
            return rows.popitem()[1]
        return {
            f"{parameter}.{name}": value for parameter, row in rows.items() for name, value in row.items()
        }

    def for_table(self, sweep: SweepSnapshot, task: int, own: Mapping[str, Any]) -> Row:
        """What was stored; or else what the inputs have now, as a search's tasks may have chosen since."""
        if sweep.folder.path not in self._stored:
            self._stored[sweep.folder.path] = _read(sweep)
        return self._stored[sweep.folder.path].get(task) or self.inherited(own)

    def _row_of(self, task: Task[Any]) -> Row:
        with contextlib.suppress(Exception):  # The stage can run without these columns.
            (tracker := task._sweep_tracker).require_trust()
            sweep = tracker.snapshot if tracker.has_refreshed else tracker.refresh()
            own = arguments.by_name(sweep, task.id, self._loader(sweep.folder.path).load_or_salvage)
            return self.for_table(sweep, task.id, own) | _kept(own)
        return {}


def _kept(values: Mapping[str, Any]) -> Row:
    if pickles.are_scalars(values.values()) and len(repr(values)) <= MOST_BYTES:
        return dict(values)
    return {
        name: _small(value)
        for name, value in values.items()
        if (type(value) is not Unloadable or value.fields) and not tasks_in([[value]])
    }


def _small(value: Any) -> Any:
    """A large value is replaced by its fields, and without fields by a short text."""
    if type(value) is not Unloadable and records.size_of(pickles.dump(value)) <= MOST_BYTES:
        return value
    return _kept(parts_of(value)) or str(label_of(value))[:MOST_BYTES]


def write(folder: SubmissionFolder, rows: Mapping[int, Row]) -> None:
    records.publish(folder.inherited, records.encode(events.INHERITED, 0, pickles.dump(rows)))


def _read(sweep: SweepSnapshot) -> dict[int, Row]:
    rows: dict[int, Row] = {}
    for owner in sweep.submissions.values():
        if owner.submission.upstream:
            with contextlib.suppress(Exception):  # A plain retry stores none.
                record = records.read_first(owner.submission.folder.inherited, events.INHERITED)
                rows |= Salvager(sweep.folder).load_or_salvage(record)
    return rows
