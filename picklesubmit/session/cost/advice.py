"""Options for the next run of the same tasks: what the hungriest task needed, with room to spare."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...options import shape as shapes
from ...options import units
from ...options.allowances import Allowance, memory_keyword
from ..text import count_of_tasks
from .measures import Measure

_MEMORY_FACTOR, _TIME_FACTOR, _CPU_FACTOR = 1.3, 1.5, 1.25
# For the scripts, srun and the packer; and for a slow start and the warning before the time limit.
_EXTRA_MB, _EXTRA_SECONDS = 100, 150
# What a task lacked is unknown, so the advice is this many times the limit that ended it.
_AFTER_A_KILL = 2


class Finished(NamedTuple):
    """A task that ran to its end."""

    measure: Measure
    seconds: float
    # Of its whole attempt, with the set-up commands, and in a packed element with the other tasks.
    element_seconds: float


class Killed(NamedTuple):
    """The limits that tasks have run out of, each with an entry for every such task."""

    memory: list[Allowance]
    time: list[Allowance]
    task_time: list[int]


class Advice(NamedTuple):
    options: dict[str, Any]
    # Sentences on what the options rest on, where that is not simply the tasks that have finished.
    remarks: list[str]


def advise(options: Mapping[str, Any], finished: Sequence[Finished], killed: Killed) -> Advice:
    """``options`` are those that the tasks ran with. The advice uses the same keyword for memory."""
    remarks: list[str] = []
    shape = shapes.resolve(dict(options))
    cpus = shape.cpus_per_rank or 1
    megabytes = _memory(options, shape, finished, killed, remarks)
    # Without a figure for memory, fewer CPUs could mean less of it, as many sites give memory by the CPU.
    new_cpus = _cpus(options, shape, finished) if megabytes and not killed.time else cpus
    advice: dict[str, Any] = {}
    if megabytes:
        keyword = memory_keyword(options)
        advice[keyword] = _spelt_size(megabytes / _units_on_a_node(keyword, shape, new_cpus))
    if seconds := _time(options, finished, killed, new_cpus if new_cpus < cpus else None, remarks):
        advice["time"] = units.human_duration(seconds)
    if killed.task_time:
        advice["task_time"] = units.human_duration(_AFTER_A_KILL * max(killed.task_time))
        remarks.append(
            f"{count_of_tasks(len(killed.task_time))} passed task_time, so the advice is a guess: twice that."
        )
    if new_cpus < cpus:
        advice["cpus_per_task"] = new_cpus
    return Advice(advice | _bounds_moved_along(options, advice), remarks)


def _bounds_moved_along(options: Mapping[str, Any], advice: Mapping[str, Any]) -> dict[str, Any]:
    """A ceiling below the advice, or a least time above it, would have the next submission refused."""
    memory, time = advice.get(memory_keyword(options)), advice.get("time")
    megabytes, seconds = units.parse_size(memory or "") or 0, units.parse_duration(time or "") or 0
    must_move = {
        "max_mem": megabytes > options.get("max_mem", math.inf),
        "max_time": seconds > options.get("max_time", math.inf),
        "time_min": 0 < seconds < (units.parse_duration(options.get("time_min", "")) or 0),
    }
    return {name: memory if name == "max_mem" else time for name, moves in must_move.items() if moves}


def megabytes_on_a_node(options: Mapping[str, Any], amount: int | None) -> int | None:
    """``amount`` is a value of whichever memory keyword the options have."""
    shape = shapes.resolve(dict(options))
    return (
        amount * _units_on_a_node(memory_keyword(options), shape, shape.cpus_per_rank or 1)
        if amount
        else None
    )


def _memory(
    options: Mapping[str, Any],
    shape: shapes.Shape,
    finished: Sequence[Finished],
    killed: Killed,
    remarks: list[str],
) -> float | None:
    """For one node."""
    asked = megabytes_on_a_node(options, Allowance.at_first(options).mem)
    processes = _ranks_on_a_node(shape) * options.get("tasks_at_once", 1)
    used = max((task.measure.rank_mb for task in finished), default=0) * processes
    needed = _within(asked, used * _MEMORY_FACTOR, _EXTRA_MB) if used else 0
    if killed.memory:
        limit = megabytes_on_a_node(options, max(allowance.mem or 0 for allowance in killed.memory))
        guess = (
            "so the advice is a guess: twice their limit" if limit else "so set mem above the site's default"
        )
        remarks.append(f"{count_of_tasks(len(killed.memory))} ran out of memory, {guess}.")
        return max(needed, _AFTER_A_KILL * limit) if limit else None
    if any(task.measure.has_unmeasured_children for task in finished):
        remarks.append(
            "The memory of the tasks' child processes is not known, so the advice does not lower it."
        )
        return max(needed, asked) if asked else None
    return needed or None


def _cpus(options: Mapping[str, Any], shape: shapes.Shape, finished: Sequence[Finished]) -> int:
    cpus = shape.cpus_per_rank or 1
    is_fixed = (
        "cpus_per_task" not in options or options.get("tasks_at_once", 1) > 1 or "mem_as_cpus" in options
    )
    if is_fixed or not finished or any(task.measure.cpu_seconds is None for task in finished):
        return cpus
    # A task of under a second is mostly Python's start, which keeps one CPU busy.
    busiest = max((task.measure.cpu_seconds or 0) / max(task.seconds, 1) for task in finished) / shape.ranks
    return min(cpus, max(1, math.ceil(busiest * _CPU_FACTOR - 0.3)))


def _time(
    options: Mapping[str, Any],
    finished: Sequence[Finished],
    killed: Killed,
    fewer_cpus: int | None,
    remarks: list[str],
) -> int | None:
    longest = max((task.element_seconds for task in finished), default=0)
    if fewer_cpus:  # A part of a task may have used all the CPUs, and will now take longer.
        longest += max(task.measure.cpu_seconds or 0 for task in finished) / fewer_cpus
    longest = max([longest, *(_AFTER_A_KILL * seconds for seconds in killed.task_time)])
    extra = max(_EXTRA_SECONDS, options.get("signal_delay", 0) + units.MINUTE)
    needed = _within(options.get("time"), longest * _TIME_FACTOR, extra) if finished or longest else 0
    if killed.time:
        limit = max(allowance.time or 0 for allowance in killed.time)
        guess = (
            "so the advice is a guess: twice their limit" if limit else "so set time above the site's default"
        )
        remarks.append(f"{count_of_tasks(len(killed.time))} ran out of time, {guess}.")
        needed = max(needed, _AFTER_A_KILL * limit) if limit else 0
    return math.ceil(needed / units.MINUTE) * units.MINUTE or None


def _within(asked: int | None, needed: float, extra: float) -> float:
    """Adds ``extra``, but not beyond ``asked``, which was enough."""
    return min(needed + extra, max(needed, asked or math.inf))


def _ranks_on_a_node(shape: shapes.Shape) -> int:
    """Where Slurm is free to spread the ranks, it may put all that the other nodes can spare on one."""
    return shape.ranks_per_node or shape.ranks - (shape.nodes or 1) + 1


def _units_on_a_node(keyword: str, shape: shapes.Shape, cpus_per_rank: int) -> int:
    by_keyword = {"mem_per_cpu": _ranks_on_a_node(shape) * cpus_per_rank, "mem_per_gpu": shape.gpus_per_node}
    return by_keyword.get(keyword) or 1


def _spelt_size(megabytes: float) -> str:
    step = 50 if megabytes <= 1000 else 256 if megabytes <= 4096 else 1024
    return units.slurm_size(max(100, math.ceil(megabytes / step) * step))
