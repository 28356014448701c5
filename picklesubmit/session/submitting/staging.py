"""Writing a sweep's folder, and each submission in it. All of it is on disk before anything starts."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ... import _script
from ...errors import SubmitError
from ...options.request import Request
from ...picklerunner import records
from ...picklerunner.layout import DEFAULT_FOLDER, SubmissionFolder, SweepFolder
from ...picklerunner.protocol import RunnerSettings
from ...picklerunner.shared_disk import exists, patiently, surely_exists
from ..backends.base import StagedSubmission
from ..backends.slurm import arrays
from ..hosts.connection import host_for
from ..items import positional_parameters
from ..store import shipping
from ..store.descriptions import Submission, submission_numbers
from ..usercode import freezing, staleness
from .batch import TaskBatch, deal, write_pickles
from .spec import PYTHON_VERSION, SubmissionSpec


class _Origin(NamedTuple):
    """The fields of ``Submission`` that go with the function."""

    code_from: int
    python: str
    python_version: str
    parameters: list[str]
    unfrozen: dict[str, int]


class _Code(NamedTuple):
    """The fields of ``RunnerSettings`` that go with the function."""

    path_before: list[str]
    path_after: list[str]
    frozen_in: int | None
    sources: dict[str, str]


@contextlib.contextmanager
def new_sweep(root: Path, name: str) -> Iterator[SweepFolder]:
    """An empty sweep folder. If the block fails and leaves it no submission, no trace of it stays."""
    slug = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.")[:60] or "sweep"
    folder = SweepFolder(root / f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    made = [path for path in (root, *root.parents) if not os.path.exists(path)]
    # A folder of the user's own choice may hold other things, which git should go on seeing.
    ignore_file = (root if root.name == DEFAULT_FOLDER else folder.path) / ".gitignore"

    def make() -> None:
        root.mkdir(parents=True, exist_ok=True)
        folder.path.mkdir(mode=0o700, exist_ok=True)
        folder.submissions.mkdir(exist_ok=True)
        if not exists(ignore_file):
            ignore_file.write_text("*\n")

    try:
        with _explaining_os_errors(root):
            patiently(make, folder.path)
            yield folder
    except BaseException:
        if not surely_exists(folder.submission(0).description):
            shutil.rmtree(folder.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # Another sweep has moved in.
                if made and os.listdir(root) == [".gitignore"]:
                    ignore_file.unlink()
                for path in made:
                    path.rmdir()
        raise


def stage(
    sweep: SweepFolder, orders: Sequence[SubmissionSpec], batches: Sequence[TaskBatch]
) -> list[StagedSubmission]:
    """Write the submissions of one job, all or none. Only a group has several."""
    with _explaining_os_errors(sweep.path):
        return patiently(lambda: _stage_once(sweep, orders, batches), sweep.path)


def _stage_once(
    sweep: SweepFolder, orders: Sequence[SubmissionSpec], batches: Sequence[TaskBatch]
) -> list[StagedSubmission]:
    folders: list[SubmissionFolder] = []
    parts, tag = [], os.urandom(8).hex()
    try:
        for order, batch in zip(orders, batches, strict=True):
            folders.append(_claim(sweep))
            parts.append(StagedSubmission(_fill(folders[-1], order, batch, tag), order.request))
        if len(parts) > 1:
            flags = [arrays.flags(request, each, [request.role]) for each, request in parts]
            script = _script.group_script([each.node_folder for each, _ in parts], flags)
            _write_script(folders[-1].group_script, script)
        for submission, _ in parts:
            submission.write()
    except BaseException:
        discard(folders)
        raise
    return parts


def discard(folders: Iterable[SubmissionFolder]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # First, so that no client opens the rest.
            folder.description.unlink()
        shutil.rmtree(folder.path, ignore_errors=True)


def _claim(sweep: SweepFolder) -> SubmissionFolder:
    numbers = itertools.count(max(submission_numbers(sweep), default=-1) + 1)
    while True:
        folder = sweep.submission(next(numbers))
        with contextlib.suppress(FileExistsError):  # Another client was quicker.
            folder.path.mkdir()
            return folder


def _fill(folder: SubmissionFolder, order: SubmissionSpec, batch: TaskBatch, tag: str) -> Submission:
    request = order.request
    for subfolder in folder.subfolders:
        subfolder.mkdir()
    if isinstance(batch.function, Submission):
        earlier, settings = batch.function, RunnerSettings.read(batch.function.folder.runner_settings)
        origin = _Origin(
            earlier.code_from, earlier.python, earlier.python_version, earlier.parameters, earlier.unfrozen
        )
        code = _Code(settings.path_before, settings.path_after, settings.frozen_in, settings.sources)
    else:
        snapshot, number = freezing.take(order.options.get("snapshot", True)), int(folder.path.name)
        if snapshot.files:
            staleness.warn_of_changes(snapshot.write(folder.code))
        origin = _Origin(
            number, sys.executable, PYTHON_VERSION, positional_parameters(batch.function), snapshot.unfrozen()
        )
        path = snapshot.import_path_elsewhere() if "host" in order.options else freezing.import_path()
        code = _Code(*path, number if snapshot.files else None, {})
    tasks = [each.task for each in batch.inputs]
    tasks_by_element = deal(tasks, request.workers) if request.workers else {task: [task] for task in tasks}
    for name in write_pickles(folder, batch, tasks_by_element):
        if text := "".join(linecache.getlines(name)):
            code.sources[name] = text
    submission = Submission(
        folder=folder,
        tag=tag,
        created=time.time(),
        user=host_for(order.options).facts().uid,
        backend=order.backend,
        node_root=order.node_root,
        runner=shipping.ship_runner(folder.sweep),
        by_hand=order.by_hand,
        ranks=request.shape.ranks,
        packed=request.workers is not None,
        roles=list(request.roles),
        asked=order.asked,
        options=order.options,
        tasks_by_element=tasks_by_element,
        rows=batch.rows,
        **origin._asdict(),
    )
    records.publish_json(folder.runner_settings, _runner_settings(request, code)._asdict())
    if tasks_by_element:
        flags = [] if submission.is_component else arrays.flags(request, submission, sorted(tasks_by_element))
        there = submission.node_folder
        runner = there.sweep.runner(submission.runner)
        helper = _script.helper_script(
            request, there, runner, submission.local_job, submission.python_version
        )
        _write_script(folder.launch_script, _script.launch_script(request, there, flags))
        _write_script(folder.helper_script, helper)
    return submission


def _write_script(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(text))
    path.chmod(0o700)


def _runner_settings(request: Request, code: _Code) -> RunnerSettings:
    return RunnerSettings(
        working_directory=request.working_directory,
        **code._asdict(),
        ranks=request.shape.ranks,
        warning_signal=request.signal,
        requeue_exit_code=request.requeue_exit_code,
        print_environment_info=request.print_environment_info,
        in_container=request.container is not None,
        roles=list(request.roles),
        tasks_at_once=request.tasks_at_once,
        retries=request.retries,
        max_requeues=request.max_requeues,
        may_requeue=request.may_requeue,
    )


@contextlib.contextmanager
def _explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SubmitError(
            f"Cannot write the sweep to {folder}: {error}. Nothing was queued. "
            "Free some space or quota, or pass another folder=."
        ) from error
