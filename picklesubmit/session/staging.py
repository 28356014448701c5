"""Writing a sweep's folder, and each submission in it. All of it is on disk before anything starts."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import _script
from ..errors import SubmitError
from ..options.layers import Layer
from ..options.request import Request
from ..picklerunner import records
from ..picklerunner.layout import DEFAULT_FOLDER, SubmissionFolder, SweepFolder
from ..picklerunner.protocol import RunnerSettings
from ..picklerunner.records import Chunks
from .items import Call, name_of
from .slurm import arrays
from .stored import Submission, submission_numbers
from .unpicklable import dump_or_explain


class Order(NamedTuple):
    """How a submission is to run."""

    options: Layer
    request: Request
    backend: str
    dry_run: bool
    by_hand: bool = False


class Input(NamedTuple):
    task: int
    earlier_attempts: int
    pickled: Chunks


def pickle_function(fn: Callable[..., Any]) -> Chunks:
    return dump_or_explain(fn, {name_of(fn): fn})


def pickle_call(index: int, call: Call) -> Chunks:
    names: dict[str, object] = {f"item {index} -> args": call.args, f"item {index} -> kwargs": call.kwargs}
    return dump_or_explain((call.args, call.kwargs), names)


@contextlib.contextmanager
def new_sweep(root: Path, name: str) -> Iterator[SweepFolder]:
    """An empty sweep folder. Unless it has a submission when the block is left, no trace of it stays."""
    slug = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.")[:60] or "sweep"
    folder = SweepFolder(root / f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
    made = [path for path in (root, *root.parents) if not os.path.exists(path)]
    # A folder of the user's own choice may hold other things, which git should go on seeing.
    ignore_file = (root if root.name == DEFAULT_FOLDER else folder.path) / ".gitignore"
    try:
        with _explaining_os_errors(root):
            root.mkdir(parents=True, exist_ok=True)
            folder.path.mkdir(mode=0o700)
            folder.submissions.mkdir()
            if not ignore_file.exists():
                ignore_file.write_text("*\n")
            yield folder
    finally:
        if not os.path.exists(folder.submission(0).description):
            shutil.rmtree(folder.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # Another sweep has moved in.
                if made and os.listdir(root) == [".gitignore"]:
                    ignore_file.unlink()
                for path in made:
                    path.rmdir()


def add_submission(
    sweep: SweepFolder, order: Order, function: Chunks, inputs: Iterable[Input], rows: list[int] | None
) -> Submission:
    """Write a whole submission, or nothing. ``inputs`` is drawn on one at a time, to spare memory."""
    with _explaining_os_errors(sweep.path):
        folder = _claim(sweep)
        try:
            return _fill(folder, order, function, inputs, rows)
        except BaseException:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise


def _claim(sweep: SweepFolder) -> SubmissionFolder:
    numbers = itertools.count(max(submission_numbers(sweep), default=-1) + 1)
    while True:
        folder = sweep.submission(next(numbers))
        with contextlib.suppress(FileExistsError):  # Another client was quicker.
            folder.path.mkdir()
            return folder


def _fill(
    folder: SubmissionFolder, order: Order, function: Chunks, inputs: Iterable[Input], rows: list[int] | None
) -> Submission:
    request = order.request
    for subfolder in folder.subfolders:
        subfolder.mkdir()
    records.append(folder.function, records.encode({"event": "function"}, function))
    tasks_by_element = {}
    for task, earlier_attempts, pickled in inputs:
        header = {"event": "input", "task": task, "earlier_attempts": earlier_attempts}
        records.append(folder.input(task), records.encode(header, pickled))
        tasks_by_element[task] = [task]
    submission = Submission(
        folder=folder,
        tag=os.urandom(8).hex(),
        created=time.time(),
        user=os.getuid(),
        backend=order.backend,
        by_hand=order.by_hand,
        ranks=request.shape.ranks,
        options=order.options,
        tasks_by_element=tasks_by_element,
        rows=rows,
    )
    if tasks_by_element:
        records.publish_json(folder.runner_settings, _runner_settings(request)._asdict())
        flags = arrays.flags(request, submission, sorted(tasks_by_element))
        _write_script(folder.launch_script, _script.launch_script(request, folder, flags))
        _write_script(folder.helper_script, _script.helper_script(request, folder, submission.local_job))
    submission.write()
    return submission


def _write_script(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(text))
    path.chmod(0o700)


def _runner_settings(request: Request) -> RunnerSettings:
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    own = list(map(_belongs_to_interpreter, entries))
    first = own.index(True) if any(own) else len(own)
    return RunnerSettings(
        working_directory=request.working_directory,
        path_before=entries[:first],
        path_after=[entry for entry, is_own in zip(entries[first:], own[first:], strict=True) if not is_own],
        ranks=request.shape.ranks,
        warning_signal=request.signal,
        requeue_exit_code=request.requeue_exit_code,
        print_environment_info=request.print_environment_info,
    )


def _belongs_to_interpreter(entry: str) -> bool:
    """The node's Python brings its own such entries, and it may be another Python than this one."""
    library = sysconfig.get_path("stdlib")
    if re.fullmatch(r"python\d+t?\.zip", os.path.basename(entry)):
        return True
    provided = (library, sysconfig.get_config_var("DESTSHARED"), os.path.join(library, "lib-dynload"))
    return entry in (*provided, *site.getsitepackages(), site.getusersitepackages())


@contextlib.contextmanager
def _explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SubmitError(
            f"Cannot write the sweep to {folder}: {error}. Nothing was queued. "
            "Free some space or quota, or pass another folder=."
        ) from error
