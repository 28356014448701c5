"""``sweep.usage()``: the hours that a sweep has held, and what its tasks used beside what they asked for."""

from __future__ import annotations

import html
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...options import units
from ...options.allowances import Allowance
from ..report import timing
from ..state import Cause, State
from ..store.attempt_log import latest_of
from ..text import count_of_tasks
from ..tracking.evidence import lacking
from ..tracking.snapshots import SweepSnapshot
from . import advice as advising
from . import allocations
from .advice import Finished, Killed
from .allocations import Held
from .measures import Measure, last_outcomes


@dataclass(frozen=True, repr=False)
class Usage:
    """What a sweep has cost so far. It prints as a table. A figure that is not known is ``None``.

    Attributes:
        cpu_hours: As allocated, over all attempts, also of tasks that were retried or hidden.
        gpu_hours: The same for GPUs.
        cpu_efficiency: The share of the allocated CPU time that the tasks have used, from 0 to 1.
        peak_memory_mb: Of the largest process of any task, in MiB.
        asked_memory_mb: For one node of an element.
        longest_seconds: Of the slowest task.
        asked_seconds: The time limit of an element.
        gpu_load: The mean over the tasks, from 0 to 1. It needs ``nvidia-ml-py`` on the nodes.
        gpu_memory_mb: The most that was in use on one GPU. It needs the same.
        advice: Options for the next run of such tasks, with room to spare.
        remarks: Sentences on what the figures and the advice rest on.
    """

    cpu_hours: float
    gpu_hours: float
    cpu_efficiency: float | None
    peak_memory_mb: float | None
    asked_memory_mb: int | None
    longest_seconds: float | None
    asked_seconds: int | None
    gpu_load: float | None
    gpu_memory_mb: float | None
    advice: dict[str, Any]
    remarks: list[str]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self._sentences()])

    def _repr_html_(self) -> str:
        cells = (
            "".join(f"<td style='text-align:left'>{html.escape(c)}</td>" for c in r) for r in self._rows()
        )
        rows = "".join(f"<tr>{row}</tr>" for row in cells)
        return f"<table>{rows}</table>" + "<br>".join(map(html.escape, self._sentences()))

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = [
            ("", "used", "allocated"),
            ("CPU", _share(self.cpu_efficiency), _hours(self.cpu_hours)),
            ("memory", _size(self.peak_memory_mb), _size(self.asked_memory_mb, "the default")),
            ("time", _duration(self.longest_seconds), _duration(self.asked_seconds, "the default")),
        ]
        if self.gpu_hours:
            memory = f", {_size(self.gpu_memory_mb)}" if self.gpu_memory_mb else ""
            rows.insert(2, ("GPU", _share(self.gpu_load) + memory, _hours(self.gpu_hours)))
        return rows

    def _sentences(self) -> list[str]:
        options = ", ".join(f"{name}={value!r}" for name, value in self.advice.items())
        return [f"For the next run: {options}", *self.remarks] if options else self.remarks


def of(sweep: SweepSnapshot) -> Usage:
    held = {number: list(allocations.of(owner)) for number, owner in sweep.submissions.items()}
    every = [attempt for attempts in held.values() for attempt in attempts]
    outcomes = ((task, last_outcomes(sweep.owner(task), task)) for task in sweep.rows)
    measures = {task: Measure.of(records) for task, records in outcomes if records}
    spans = ((task, timing(sweep, task)) for task in sweep.rows)
    seconds = {task: span.ended - span.started for task, span in spans if span.started and span.ended}
    options = _largest_options(sweep)
    first = Allowance.at_first(options)
    advice = advising.advise(options, finished := _finished(sweep, held, measures, seconds), _killed(sweep))
    loads = [measure.gpu_load for measure in measures.values() if measure.gpu_load is not None]
    return Usage(
        cpu_hours=sum(attempt.seconds * attempt.cpus for attempt in every) / units.HOUR,
        gpu_hours=sum(attempt.seconds * attempt.gpus for attempt in every) / units.HOUR,
        cpu_efficiency=_efficiency(sweep, held, measures),
        peak_memory_mb=_most(measure.peak_mb for measure in measures.values()),
        asked_memory_mb=advising.megabytes_on_a_node(options, first.mem),
        longest_seconds=_most(seconds.values(), digits=3),
        asked_seconds=first.time or None,
        gpu_load=statistics.fmean(loads) if loads else None,
        gpu_memory_mb=_most(measure.gpu_memory_mb or 0 for measure in measures.values()),
        advice=advice.options,
        remarks=[*_basis(sweep, len(finished)), *advice.remarks, *_cut_off(every)],
    )


def _largest_options(sweep: SweepSnapshot) -> Mapping[str, Any]:
    """``resources=``, a retry or ``max_mem`` may have given some tasks more. The largest counts."""

    def size(options: Mapping[str, Any]) -> tuple[int, int]:
        first = Allowance.at_first(options)
        return advising.megabytes_on_a_node(options, first.mem) or 0, first.time or 0

    given = []
    for owner in map(sweep.submissions.__getitem__, sorted(sweep.by_owner(sweep.rows), reverse=True)):
        options = owner.submission.options
        grown = {element.allowance for element in owner.elements.values()}
        given += [options, *(options | allowance.as_changes(options) for allowance in grown if allowance)]
    return max(given, key=size, default=sweep.latest.options)


def _finished(
    sweep: SweepSnapshot,
    held: Mapping[int, list[Held]],
    measures: Mapping[int, Measure],
    seconds: Mapping[int, float],
) -> list[Finished]:
    """A pruned task has stopped early, so it tells nothing of what a task needs."""
    longest: dict[tuple[int, int], float] = {}
    for number, attempts in held.items():
        for attempt in attempts:
            longest[number, attempt.element] = max(attempt.seconds, longest.get((number, attempt.element), 0))
    return [
        Finished(measures[task], seconds[task], max(seconds[task], longest.get(sweep.place_of(task), 0)))
        for task in sweep.rows
        if sweep.verdict(task).state is State.DONE and task in seconds and not sweep.is_pruned(task)
    ]


def _killed(sweep: SweepSnapshot) -> Killed:
    killed = Killed([], [], [])
    for task in (task for task in sweep.rows if sweep.verdict(task).state is State.FAILED):
        owner, own = sweep.owner(task), sweep.task(task)
        element, options = owner.element(task), owner.submission.options
        resource = lacking(owner.submission, own.verdict, latest_of(element.current_attempts), own.failure)
        if resource:
            limits = killed.memory if resource == "mem" else killed.time
            limits.append(element.allowance or Allowance.at_first(options))
        elif own.verdict.cause is Cause.TIME_LIMIT:
            killed.task_time.append(options["task_time"])
    return killed


def _efficiency(
    sweep: SweepSnapshot, held: Mapping[int, list[Held]], measures: Mapping[int, Measure]
) -> float | None:
    """Only the attempts count in which a task has told its CPU time. A task that is killed does not."""
    used, measured = 0.0, set()
    for task, measure in measures.items():
        if measure.cpu_seconds is not None and (start := sweep.task(task).start):
            used += measure.cpu_seconds
            measured.add((sweep.owners[task], start.element, start.attempt))
    allocated = sum(
        attempt.seconds * attempt.cpus
        for number, attempts in held.items()
        for attempt in attempts
        if (number, attempt.element, attempt.attempt.number) in measured
    )
    return min(1.0, used / allocated) if allocated else None


def _basis(sweep: SweepSnapshot, finished: int) -> list[str]:
    if finished == len(sweep.rows):
        return []
    verdicts = sweep.verdicts()
    pruned = sum(sweep.verdict(task).state is State.DONE and sweep.is_pruned(task) for task in sweep.rows)
    others = {
        "pruned": pruned,
        "failed or cancelled": sum(bool(verdict.cause) for verdict in verdicts),
        "not ended yet": sum(not verdict.final for verdict in verdicts),
    }
    counts = ", ".join(f"{count:,} {what}" for what, count in others.items() if count)
    if not finished:
        return [f"No task has run to its end ({counts}), so what a task needs is not known."]
    basis = f"The advice rests on the {count_of_tasks(finished)} that ran to the end"
    return [f"{basis}, and not on the rest ({counts})."]


def _cut_off(attempts: Iterable[Held]) -> list[str]:
    count = sum(not attempt.is_exact for attempt in attempts)
    return [f"Attempts that were cut off count only until their last record: {count:,}."] if count else []


def _most(figures: Iterable[float], digits: int = 1) -> float | None:
    return round(max(figures, default=0), digits) or None


def _hours(hours: float) -> str:
    return f"{hours:,.0f} hours" if hours >= 100 else f"{hours:.3g} hours"


def _share(share: float | None) -> str:
    return "not known" if share is None else f"{share:.0%}"


def _size(megabytes: float | None, otherwise: str = "not known") -> str:
    if not megabytes:
        return otherwise
    return f"{megabytes:.0f}M" if megabytes < 1024 else f"{round(megabytes / 1024, 1):g}G"


def _duration(seconds: float | None, otherwise: str = "not known") -> str:
    if not seconds:
        return otherwise
    return f"{seconds:.2g}s" if seconds < 10 else units.human_duration(round(seconds))
