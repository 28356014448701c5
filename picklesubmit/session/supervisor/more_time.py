"""``max_time`` on this machine: which tasks of an attempt have run out of time, and go again with more."""

from __future__ import annotations

from ...options.allowances import Allowance
from ...picklerunner.format import events
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.format.packed_inputs import RerunElement
from ...picklerunner.format.records import RecordReader
from ..backends.local.config import SupervisorConfig
from .element import RunningElement


def allowances_after(
    ended: RunningElement, config: SupervisorConfig, folder: SubmissionFolder
) -> dict[int, Allowance]:
    """By the element that is to run again."""
    more = Allowance(None, ended.time_limit).doubled("time", {"max_time": config.max_time})
    if more is None or ended.stopped_as == "CANCELLED":
        return {}
    timed_out = _timed_out(ended, folder, config.tasks_at_once) if config.tasks_at_once else []
    if config.tasks_at_once and not RerunElement.of(ended.element, len(config.elements)):
        return {RerunElement(task, ended.element).element(len(config.elements)): more for task in timed_out}
    has_run_out = timed_out or ended.stopped_as == "TIMEOUT"
    return {ended.element: more._replace(first_attempt=ended.attempt + 1)} if has_run_out else {}


def _timed_out(ended: RunningElement, folder: SubmissionFolder, writers: int) -> list[int]:
    latest = {
        record.number: record
        for writer in range(writers)
        for record in RecordReader(folder.outcomes(ended.element, ended.attempt, writer)).read_new()
        if record.event in (events.START, events.DONE, events.FAILED, events.SETBACK, events.PAUSED)
    }
    return [
        task
        for task, record in latest.items()
        if (
            record.event == events.FAILED
            and record.facts.get("timed_out")
            and "task_time" not in record.facts
        )
        or (record.event == events.START and ended.stopped_as == "TIMEOUT")
    ]
