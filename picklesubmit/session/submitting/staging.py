"""Writing a sweep's folder, and each submission in it. All of it is on disk before anything starts."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ... import _script
from ...errors import SubmitError
from ...options import allowances
from ...options.request import Request
from ...picklerunner.dependencies.disk import digest
from ...picklerunner.format import protocol, records
from ...picklerunner.format.layout import DEFAULT_FOLDER, DELETED_PREFIX, SubmissionFolder, SweepFolder
from ...picklerunner.format.protocol import RunnerSettings
from ...picklerunner.packed import claims
from ...picklerunner.pickling import module_objects
from ...picklerunner.system.shared_disk import exists, is_there, retry_io
from ..backends.base import StagedSubmission
from ..backends.slurm import arrays
from ..changes.environment import Environment, python_flags, runs_clients_python
from ..hosts.connection import host_for
from ..items import positional_parameters
from ..script_state.capture import command_line
from ..stages import columns
from ..store import folder_names, shipping, transactions
from ..store.descriptions import GROWTH, PYTHON_VERSION, SEARCH, SHARED_TASKS, STAGES, Submission
from ..tracking.followers import Missing, View
from ..usercode import freezing
from ..usercode.origin import capture as capture_origin
from . import mapped_files
from .batch import TaskBatch, distribute, in_starting_order, write_code, write_pickles
from .earlier_tasks import EarlierTasks, Rerun
from .interpreter import lasting_executable
from .spec import SubmissionSpec

_HASH_SEED = "PYTHONHASHSEED"


class PlannedJob(NamedTuple):
    """The submissions that go to the back end together. Only a group has several, one for each role."""

    specs: Sequence[SubmissionSpec]
    batches: Sequence[TaskBatch]
    # It is the same for all the jobs of one transaction.
    rerun: Rerun = Rerun()
    # By its path, how each earlier sweep stood that has inputs of these tasks.
    views: Mapping[str, View | Missing] = {}

    @property
    def tasks(self) -> Iterator[int]:
        return chain.from_iterable(batch.tasks for batch in self.batches)


class _Origin(NamedTuple):
    """The fields of ``Submission`` that go with the function."""

    code_from: int
    python: str
    python_version: str
    python_release: str | None
    python_flags: Sequence[str] | None
    parameters: list[str]
    unfrozen: dict[str, int]


class _Code(NamedTuple):
    """The fields of ``RunnerSettings`` that go with the function."""

    path_before: list[str]
    path_after: list[str]
    path_inherited: list[str] | None
    path_installed: list[str] | None
    frozen_in: int | None
    sources: dict[str, str]


@contextlib.contextmanager
def new_sweep(root: Path, name: str) -> Iterator[SweepFolder]:
    """An empty sweep folder. If the block fails and leaves it no manifest, no trace of it stays."""
    folder = SweepFolder(root / folder_names.new(name))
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
        with explaining_os_errors(root):
            retry_io(make, folder.path)
        yield folder
    except BaseException:
        if not retry_io(lambda: is_there(folder.manifest), folder.path):
            shutil.rmtree(folder.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # It fails if another sweep has moved in.
                if made and os.listdir(root) == [".gitignore"]:
                    ignore_file.unlink()
                for path in made:
                    path.rmdir()
        raise


def remove(sweep: SweepFolder) -> None:
    """It is renamed first, so that dying tasks cannot add to it and nobody can load half of it."""
    doomed = sweep.path.rename(sweep.path.with_name(DELETED_PREFIX + sweep.path.name))
    # On NFS, a log that a dying task holds open cannot be removed yet.
    shutil.rmtree(doomed, ignore_errors=True)


def stage(
    folders: Sequence[SubmissionFolder], job: PlannedJob, earlier_tasks: EarlierTasks | None
) -> list[StagedSubmission]:
    """Write the submissions of one job, each into its folder. A new sweep has no earlier tasks."""

    def stage_once() -> list[StagedSubmission]:
        parts, tag = [], os.urandom(8).hex()
        for folder, spec, batch in zip(folders, job.specs, job.batches, strict=True):
            transactions.clear_files(folder)  # A try that met a passing error may have left files.
            parts.append(StagedSubmission(_fill(folder, spec, batch, tag, earlier_tasks), spec.request))
        if len(parts) > 1:
            flags = [arrays.flags(request, staged, [request.role]) for staged, request in parts]
            script = _script.group_script([staged.node_folder for staged, _ in parts], flags)
            _write_script(folders[-1].group_script, script)
        for submission, _ in parts:
            submission.write()
        return parts

    return retry_io(stage_once, folders[0].sweep.path)


def _fill(
    folder: SubmissionFolder,
    spec: SubmissionSpec,
    batch: TaskBatch,
    tag: str,
    earlier_tasks: EarlierTasks | None,
) -> Submission:
    request = dataclasses.replace(spec.request, is_search=bool(batch.search))
    for subfolder in folder.subfolders:
        subfolder.mkdir(exist_ok=True)
    # The tasks of a search have no order that could mislead the pruning.
    tasks = batch.tasks if batch.search else in_starting_order(batch.tasks, request)
    if request.workers:
        tasks_by_element = distribute(tasks, request.workers)
    else:
        tasks_by_element = {element: [task] for element, task in zip(batch.tasks, tasks, strict=True)}
    if isinstance(batch.function, Submission):
        earlier, settings = batch.function, batch.function.runner_settings()
        write_pickles(folder, batch, tasks_by_element)
        origin = _Origin(*(getattr(earlier, name) for name in _Origin._fields))
        code = _Code(*(getattr(settings, name) for name in _Code._fields))
        hash_seed = earlier.hash_seed
    else:
        snapshot = freezing.take(wanted := spec.options.get("snapshot", True))
        with (
            module_objects.submitting(),
            mapped_files.sending(spec, folder.sweep.path, batch, tasks_by_element),
        ):
            found = write_pickles(folder, batch, tasks_by_element)
            frozen_in = write_code(folder, batch, found, snapshot, may_add=wanted is True)
        parameters = positional_parameters(batch.function)
        python = sys.executable
        if request.python_command[-1] == python and spec.node_root is None and not request.container:
            python = lasting_executable(folder.sweep)
            request = dataclasses.replace(request, python_command=(*request.python_command[:-1], python))
        origin = _Origin(
            folder.number,
            python,
            PYTHON_VERSION,
            platform.python_version(),
            python_flags(spec.asked),
            parameters,
            snapshot.unfrozen(),
        )
        path = snapshot.import_path_elsewhere() if "host" in spec.options else freezing.import_path()
        sources = {name: text for name in found.source_files if (text := "".join(linecache.getlines(name)))}
        inherited = [] if "host" in spec.options else freezing.inherited_path()
        code = _Code(*path, inherited, freezing.installed_path(), frozen_in, sources)
        hash_seed = os.environ.get(_HASH_SEED)
    if batch.inherited:
        columns.write(folder, batch.inherited)
    hash_seed = (
        hash_seed
        or host_for(spec.options).facts().environment.get(_HASH_SEED)
        or (earlier_tasks.hash_seed if earlier_tasks else None)
        or "0"  # It is the same for every sweep, so that a seeded script repeats itself.
    )
    may_replace_python = bool(request.setup_commands) and runs_clients_python(spec.asked)
    if origin.python_flags is None and request.setup_commands:
        # The release that stored this code let the set-up choose neither the Python nor the directory.
        back = f"cd {_script.quote(request.working_directory)}"
        request = dataclasses.replace(request, setup_commands=(*request.setup_commands, back))
        may_replace_python = False
    environment = Environment.of(spec.asked, request.working_directory, folder.sweep.path.name)
    rerun = earlier_tasks.rerun if earlier_tasks else Rerun()
    search_path = host_for(spec.options).facts().environment.get("PATH")
    environment_digest = digest(repr((sorted(environment.variables.items()), search_path)).encode())
    # A sweep that an earlier release began has no digest, and its keeper would dismiss any other.
    needs_own_keeper = earlier_tasks and earlier_tasks.first_environment not in (None, environment_digest)
    features = {
        SHARED_TASKS: request.workers,
        GROWTH: allowances.may_grow(spec.options),
        SEARCH: batch.search,
        STAGES: spec.waits_for_inputs,
    }
    submission = Submission(
        folder=folder,
        tag=tag,
        created=time.time(),
        user=host_for(spec.options).facts().uid,
        backend=spec.backend,
        node_root=spec.node_root,
        runner=shipping.ship_runner(folder.sweep),
        by_hand=spec.by_hand,
        ranks=request.shape.ranks,
        packed=request.workers is not None,
        roles=list(request.roles),
        asked=spec.asked,
        options=spec.options,
        tasks_by_element=tasks_by_element,
        rows=batch.rows,
        requires=[feature for feature, is_used in features.items() if is_used],
        search=batch.search,
        upstream=batch.upstream,
        origin=capture_origin(command_line(), spec.asked),
        has_end_flags=len(tasks_by_element) > protocol.MOST_ELEMENTS_WITHOUT_FLAGS,
        asked_by_call=spec.asked_by_call,
        awaited_sweeps=spec.awaited_sweeps,
        variables=environment.variables,
        setup_files=environment.setup_files,
        afresh_since=earlier_tasks.afresh_since(tasks, folder.number) if earlier_tasks else {},
        hash_seed=hash_seed,
        accepted_changes=rerun.accepted_changes,
        accepted_for=rerun.accepted_for,
        first_of_call=earlier_tasks.next_number if earlier_tasks else 0,
        environment_digest=environment_digest,
        keeper_suffix=f".{environment_digest}" if needs_own_keeper else "",
        **origin._asdict(),
    )
    runner_settings = _runner_settings(request, code, may_replace_python)._replace(
        code_from=origin.code_from,
        afresh_since=submission.afresh_since,
        objective=batch.search["metric"] if batch.search else None,
    )
    if earlier_tasks:
        runner_settings = earlier_tasks.added_to(runner_settings, tasks)
    if request.tasks_at_once:
        sizes = {element: len(own_tasks) for element, own_tasks in tasks_by_element.items()}
        run_count = claims.create(folder, sizes, request.tasks_at_once)
        runner_settings = runner_settings._replace(hand_count=len(sizes), run_count=run_count)
    records.publish_json(folder.runner_settings, runner_settings._asdict())
    if tasks_by_element:
        flags = [] if submission.is_component else arrays.flags(request, submission, sorted(tasks_by_element))
        there = submission.node_folder
        runner = there.sweep.runner(submission.runner)
        interpreter = _script.Interpreter(
            origin.python_version, origin.python_flags or (), hash_seed, may_replace_python
        )
        helper = _script.helper_script(request, there, runner, submission.local_job, interpreter)
        launch = _script.launch_script(
            request, there, flags, submission.has_end_flags, submission.keeper_name
        )
        _write_script(folder.launch_script, launch)
        if spec.backend == "slurm" and not (spec.by_hand or request.roles):
            keeper = _script.keeper_script(request, there, runner, submission.keeper_name)
            _write_script(folder.keeper_script, keeper)
        _write_script(folder.helper_script, helper)
    return submission


def _write_script(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(text))
    path.chmod(0o700)


def _runner_settings(request: Request, code: _Code, may_replace_python: bool) -> RunnerSettings:
    is_set_up = (request.setup_commands and not request.container) or "PYTHONPATH" in dict(
        request.environment
    )
    inherited = code.path_inherited if is_set_up else None
    installed = code.path_installed if may_replace_python else None
    return RunnerSettings(
        working_directory=request.working_directory,
        **code._asdict(),
        path_last=[*(inherited or ()), *(installed or ())],
        ranks=request.shape.ranks,
        warning_signal=request.signal,
        requeue_exit_code=request.requeue_exit_code,
        print_environment_info=request.print_environment_info,
        in_container=request.container is not None,
        roles=list(request.roles),
        tasks_at_once=request.tasks_at_once,
        fresh_process=request.fresh_process,
        task_time=request.task_time,
        max_failures=request.max_failures,
        counted_together=list(request.counted_together),
        may_get_more_time=request.may_get_more_time,
        retries=request.retries,
        max_requeues=request.max_requeues,
        may_requeue=request.may_requeue,
        prune=request.prune,
        is_search=request.is_search,
        has_gpus=bool(request.shape.gpus_per_node),
    )


@contextlib.contextmanager
def explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SubmitError(
            f"Cannot write the sweep to {folder}: {error}. Nothing was queued. "
            "Free some space or quota, or pass another folder=."
        ) from error
