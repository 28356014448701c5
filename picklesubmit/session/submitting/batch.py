"""What a submission is to run: dealing its tasks to elements, and writing their pickles."""

from __future__ import annotations

import itertools
import random
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

from ...options.request import Request
from ...picklerunner.format import events, records
from ...picklerunner.format.layout import SubmissionFolder
from ..compare import staleness
from ..items import Arguments, Call, Calls, name_of
from ..payload import unpicklable
from ..payload.sharing import Sharing
from ..script_state.state_records import StateRecords
from ..store.descriptions import Submission, Upstream
from ..usercode.freezing import CodeSnapshot

_MOST_TASKS_IN_ORDER = 16
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BYTES_PER_WRITE = 1 << 18

# An input's position in its batch, and then its fields, with the call as a pair.
_Entry = tuple[int, int, int, Arguments | bytes, int]


class Input(NamedTuple):
    task: int
    row: int
    # As bytes, it is a pickle that an earlier submission made.
    call: Call | bytes
    earlier_attempts: int = 0


class NewInputs(Sequence[Input]):
    """A task for each call, with ids and rows that count up. Each ``Input`` is made when asked for."""

    def __init__(self, calls: Mapping[int, Call], first_task: int = 0, first_row: int = 0) -> None:
        """The keys of ``calls`` count from 0."""
        self.calls = calls if isinstance(calls, Calls) else Calls(list(calls.values()))
        self.tasks = range(first_task, first_task + len(calls))
        self.rows = range(first_row, first_row + len(calls))

    def __len__(self) -> int:
        return len(self.tasks)

    @overload
    def __getitem__(self, position: int) -> Input: ...
    @overload
    def __getitem__(self, position: slice) -> list[Input]: ...
    def __getitem__(self, position: int | slice) -> Input | list[Input]:
        if isinstance(position, slice):
            return [self[index] for index in range(len(self))[position]]
        return Input(self.tasks[position], self.rows[position], self.calls[position % len(self)])

    def __iter__(self) -> Iterator[Input]:
        calls = itertools.starmap(Call, self.calls.arguments(self.calls))
        return map(Input, self.tasks, self.rows, calls)


class TaskBatch(NamedTuple):
    """What a submission is to run."""

    # A submission stands for its own function and frozen code.
    function: Callable[..., Any] | Submission
    inputs: Sequence[Input]
    rows: list[int] | None = None
    # These two are as for ``Submission``.
    search: dict[str, Any] | None = None
    upstream: Sequence[Upstream] = ()
    # By task, the columns that its inputs add to the table.
    inherited: Mapping[int, dict[str, Any]] = {}

    @property
    def tasks(self) -> Sequence[int]:
        return (
            self.inputs.tasks
            if isinstance(self.inputs, NewInputs)
            else [task_input.task for task_input in self.inputs]
        )


def in_starting_order(tasks: Sequence[int], request: Request) -> Sequence[int]:
    """ASHA compares a task only with those before it, so it prunes none of a list that keeps improving.

    Many tasks that may be pruned therefore start in a scattered order, unless Slurm is to pair the elements.
    Multiples of the golden ratio spread the first few, and any number after, evenly over the list.
    """
    is_paired = "aftercorr" in (request.dependency or "")
    if not request.prune or is_paired or len(tasks) <= _MOST_TASKS_IN_ORDER:
        return tasks
    return [tasks[place] for place in sorted(range(len(tasks)), key=lambda n: (0.5 + n * _GOLDEN_RATIO) % 1)]


def distribute(tasks: Sequence[int], workers: int) -> dict[int, list[int]]:
    """Each round goes to the elements in a new order; a fixed one would fall in step with a grid's axis."""
    elements = list(range(min(workers, len(tasks))))
    tasks_by_element: dict[int, list[int]] = {element: [] for element in elements}
    dice = random.Random(0)
    for first in range(0, len(tasks), workers):
        for element, task in zip(elements, tasks[first : first + workers], strict=False):
            tasks_by_element[element].append(task)
        dice.shuffle(elements)
    return tasks_by_element


def write_pickles(
    folder: SubmissionFolder, batch: TaskBatch, tasks_by_element: dict[int, list[int]]
) -> Sharing:
    """Returns what was found while they were made."""

    def explain(position: int | None, error: Exception) -> Exception:
        if position is None:
            return unpicklable.explain(error, {name_of(batch.function): batch.function})
        _, index, call, _ = batch.inputs[position]
        assert isinstance(call, Call)
        return unpicklable.explain(
            error, {f"item {index} -> args": call.args, f"item {index} -> kwargs": call.kwargs}
        )

    sharing = Sharing(folder)
    if isinstance(batch.function, Submission):
        shutil.copyfile(batch.function.folder.function, folder.function)
    else:
        entries = _entries(batch.inputs, range(len(batch.inputs)))
        calls = ((position, call) for position, _, _, call, _ in entries if not isinstance(call, bytes))
        pickled = sharing.share(batch.function, calls, explain)
        records.append(folder.function, records.encode(events.FUNCTION, 0, pickled))

    tasks = batch.tasks
    position_of = tasks.index if isinstance(tasks, range) else dict(zip(tasks, itertools.count())).__getitem__
    for element, own_tasks in tasks_by_element.items():
        _write_inputs(
            folder.input(element), _entries(batch.inputs, list(map(position_of, own_tasks))), sharing
        )
    return sharing


def _entries(inputs: Sequence[Input], positions: Sequence[int]) -> Iterator[_Entry]:
    if isinstance(inputs, NewInputs):
        tasks, rows = (map(column.__getitem__, positions) for column in (inputs.tasks, inputs.rows))
        return zip(positions, tasks, rows, inputs.calls.arguments(positions), itertools.repeat(0))
    return (
        (position, task, row, call if isinstance(call, bytes) else (call.args, call.kwargs), attempts)
        for position in positions
        for task, row, call, attempts in [inputs[position]]
    )


def _write_inputs(path: Path, entries: Iterable[_Entry], sharing: Sharing) -> None:
    unwritten: list[bytes | memoryview] = []
    size = 0
    for position, task, row, call, earlier_attempts in entries:
        pickled = [call] if isinstance(call, bytes) else sharing.dump_call(position, call)
        if earlier_attempts or row != task:
            unwritten += records.encode(
                events.INPUT, task, pickled, earlier_attempts=earlier_attempts, index=row
            )
        else:
            unwritten += records.encode(events.INPUT, task, pickled)
        if (size := size + records.size_of(pickled)) > _BYTES_PER_WRITE:
            # A large pickle is not copied, and the many small ones before it take one write.
            records.append(path, [b"".join(unwritten[: -len(pickled)]), *pickled])
            unwritten, size = [], 0
    if unwritten:
        records.append(path, [b"".join(unwritten)])


def write_code(
    folder: SubmissionFolder, batch: TaskBatch, found: Sharing, snapshot: CodeSnapshot, *, may_add: bool
) -> int | None:
    """Store the user's files, and what the script has set up around today's function.

    Returns the submission that has those files, if there are any.
    """
    found.studies.check()
    state = StateRecords(found)
    if may_add:
        snapshot.add(state.capture.files.values())
    frozen_in, files = snapshot.store(folder) if snapshot.files else (None, {})
    stale = staleness.warn_of_changes(files, {entry.place for entry in state.capture.assigned})
    records.append(folder.function, state.encode(stale))
    return frozen_in
