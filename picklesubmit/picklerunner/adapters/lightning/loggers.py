"""Giving each task its own folders for Lightning's logs and checkpoints, the same in every attempt."""

from __future__ import annotations

import csv
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...context import context
from ...format import records
from ...format.protocol import RunnerSettings
from .files import count_use, file_for, was_left_earlier
from .identity import digest
from .patches import Patch
from .resuming import name_of_starting_fit


def patches(package: Any, settings: RunnerSettings) -> Iterator[Patch]:
    for logger_class in (package.loggers.CSVLogger, package.loggers.TensorBoardLogger):
        yield _reserve_versions(logger_class, settings)
    yield _keep_earlier_rows(package.loggers.csv_logs.ExperimentWriter)
    yield _steady_default_version(package.trainer.connectors.logger_connector.logger_connector, settings)
    yield _reserve_checkpoint_folders(package.callbacks.model_checkpoint, settings)


def _reserve_versions(logger_class: Any, settings: RunnerSettings) -> Patch:
    """Lightning takes the highest number plus one, so tasks that start together would get the same."""
    first_unused = logger_class._get_next_version

    def next_version(logger: Any) -> int:
        if _rank():  # Only rank 0 writes logs.
            return int(first_unused(logger))
        # A later attempt may skip the fits that are finished, and must not give their folders to others.
        fit = name_of_starting_fit()
        note = file_for("version", f"{fit}{count_use(f'version {fit}')}", settings)
        return _as_in_first_attempt(note, lambda: reserve(logger))

    def reserve(logger: Any) -> int:
        logger._fs.makedirs(logger.root_dir, exist_ok=True)
        numbers = itertools.count(int(first_unused(logger)))
        return next(n for n in numbers if _claim(logger._fs, os.path.join(logger.root_dir, f"version_{n}")))

    return Patch(logger_class, "_get_next_version", next_version)


def _reserve_checkpoint_folders(module: Any, settings: RunnerSettings) -> Patch:
    """Without a logger, all tasks would save in one folder, and replace or delete each other's files."""
    name, get_filesystem = "_ModelCheckpoint__resolve_ckpt_dir", module.get_filesystem
    usual_folder = getattr(module.ModelCheckpoint, name)

    def own_folder(callback: Any, trainer: Any) -> Any:
        usual = usual_folder(callback, trainer)
        if callback.dirpath is not None or trainer.loggers or Path(usual).is_relative_to(context().workdir):
            return usual

        def numbered(number: int) -> str:
            return f"{usual}_{number}" if number else str(usual)

        def reserve() -> int:
            if _rank():  # This rank soon gets rank 0's folder, and must find no checkpoint till then.
                return -1
            file_system = get_filesystem(usual)
            file_system.makedirs(trainer.default_root_dir, exist_ok=True)
            return next(n for n in itertools.count() if _claim(file_system, numbered(n)))

        note = file_for("folder", digest(os.path.abspath(usual)), settings)
        return numbered(_as_in_first_attempt(note, reserve))

    return Patch(module.ModelCheckpoint, name, own_folder)


def _rank() -> int:
    """A process that Lightning has spawned shares the context of the task's one rank."""
    return context().rank or int(os.environ.get("LOCAL_RANK", 0))


def _claim(file_system: Any, folder: str) -> bool:
    try:  # Only without create_parents is it one mkdir, which only one task can win.
        file_system.mkdir(folder, create_parents=False)
    except FileExistsError:
        return False
    return True


def _as_in_first_attempt(note: Path, choose: Callable[[], int]) -> int:
    """Repeats the first choice, since ``ModelCheckpoint`` forgets its best score in another folder."""
    is_asked_again = not _rank() and count_use(note.name) > 1
    if is_asked_again or was_left_earlier(note):
        return int(note.read_bytes())
    number = choose()
    if not _rank():
        records.publish(note, [b"%d" % number])
    return number


def _keep_earlier_rows(writer_class: Any) -> Patch:
    """Lightning would delete the metrics.csv of the earlier attempt."""
    clear_folder = writer_class._check_log_dir_exists

    def continue_or_clear(writer: Any) -> None:
        if context().attempt and writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
        else:
            clear_folder(writer)

    return Patch(writer_class, "_check_log_dir_exists", continue_or_clear)


def _steady_default_version(module: Any, settings: RunnerSettings) -> Patch:
    """The default logger's version is the job's id, which packed tasks share and a retry changes."""
    real_job_id = module.SLURMEnvironment.job_id

    class SteadyEnvironment(module.SLURMEnvironment):  # type: ignore[misc]
        @staticmethod
        def job_id() -> int | None:
            if settings.tasks_at_once or real_job_id() is None:
                return None
            return _as_in_first_attempt(file_for("job", str(count_use("job")), settings), real_job_id)

    return Patch(module, "SLURMEnvironment", SteadyEnvironment)
