"""What a submission is to run: dealing its tasks to elements, and writing their pickles."""

from __future__ import annotations

import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...picklerunner import events, records
from ...picklerunner.layout import SubmissionFolder
from ...picklerunner.records import Chunks
from ..items import Call, name_of
from ..store.descriptions import Submission
from ..usercode import generators, staleness, unpicklable
from ..usercode.freezing import CodeSnapshot
from ..usercode.sharing import Sharing
from ..usercode.surroundings import Surroundings

# A generator that tasks have in common is looked for among this many items, in order to name it.
_ITEMS_SEARCHED = 1000


class Input(NamedTuple):
    task: int
    row: int
    # As bytes, it is a pickle that an earlier submission made.
    call: Call | bytes
    earlier_attempts: int = 0


class TaskBatch(NamedTuple):
    """What a submission is to run."""

    # A submission stands for its own function and frozen code.
    function: Callable[..., Any] | Submission
    inputs: list[Input]
    rows: list[int] | None = None
    # The script's functions and classes as of a resume, for the next resume to compare with.
    definitions: Sequence[object] = ()


def deal(tasks: list[int], workers: int) -> dict[int, list[int]]:
    """Each round goes to the elements in a new order; a fixed one would fall in step with a grid's axis."""
    elements = list(range(min(workers, len(tasks))))
    hands: dict[int, list[int]] = {element: [] for element in elements}
    dice = random.Random(0)
    for first in range(0, len(tasks), workers):
        for element, task in zip(elements, tasks[first : first + workers], strict=False):
            hands[element].append(task)
        dice.shuffle(elements)
    return hands


def write_pickles(
    folder: SubmissionFolder, batch: TaskBatch, tasks_by_element: dict[int, list[int]]
) -> Sharing:
    """Returns what was found while they were made."""
    calls = [(index, call) for _, index, call, _ in batch.inputs if isinstance(call, Call)]

    def explain(place: int, error: Exception) -> Exception:
        if place == 0:
            return unpicklable.explain(error, {name_of(batch.function): batch.function})
        index, call = calls[place - 1]
        return unpicklable.explain(
            error, {f"item {index} -> args": call.args, f"item {index} -> kwargs": call.kwargs}
        )

    sharing = Sharing(folder)
    if isinstance(batch.function, Submission):
        shutil.copyfile(batch.function.folder.function, folder.function)
        pickles: Iterator[Chunks] = iter(())
    else:
        pickles = sharing.dump_all(batch.function, [(call.args, call.kwargs) for _, call in calls], explain)
        records.append(folder.function, records.encode(events.FUNCTION, 0, next(pickles)))
    if batch.definitions:
        records.append(
            folder.function, records.encode(events.DEFINITIONS, 0, sharing.dump(batch.definitions))
        )

    element_of = {task: element for element, tasks in tasks_by_element.items() for task in tasks}
    unwritten: dict[int, list[bytes | memoryview]] = {}
    for task, index, call, earlier_attempts in batch.inputs:
        pickled = [call] if isinstance(call, bytes) else next(pickles)
        facts = (
            {"earlier_attempts": earlier_attempts, "index": index}
            if earlier_attempts or index != task
            else {}
        )
        element = element_of[task]
        unwritten.setdefault(element, []).extend(records.encode(events.INPUT, task, pickled, **facts))
        if task == tasks_by_element[element][-1] or records.size_of(pickled) > records.SMALL_PAYLOAD:
            records.append(folder.input(element), unwritten.pop(element))
    return sharing


def write_code(
    folder: SubmissionFolder, batch: TaskBatch, found: Sharing, snapshot: CodeSnapshot, *, may_add: bool
) -> None:
    """Store the user's files, and what the script has set up around today's function."""
    surroundings = Surroundings(found.names, found.source_files)
    if may_add:
        snapshot.add(surroundings.files.values())
    stale = (
        staleness.warn_of_changes(snapshot.write(folder.code), surroundings.edited) if snapshot.files else []
    )
    surroundings.find_changes(stale)
    records.append(folder.function, surroundings.to_record())
    if len(batch.inputs) > 1:
        roots: dict[str, object] = {name_of(batch.function): batch.function}
        roots |= {".".join([module, *path]): value for module, path, value, _ in surroundings.changes}
        for _, index, call, _ in batch.inputs[:_ITEMS_SEARCHED] if found.common_generators else ():
            if isinstance(call, Call):
                roots |= {f"item {index} -> args": call.args, f"item {index} -> kwargs": call.kwargs}
        generators.warn_of_copies(
            {*found.common_generators, *surroundings.generators}, roots, surroundings.modules
        )
