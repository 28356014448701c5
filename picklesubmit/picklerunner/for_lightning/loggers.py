"""A ``version_N`` folder for each task, which stays the same from one attempt to the next."""

from __future__ import annotations

import csv
import os
from collections.abc import Callable
from typing import Any

from .. import records
from ..context import context
from ..protocol import RunnerSettings
from .files import count_use, file_for, was_left_earlier


def adapt(package: Any, settings: RunnerSettings) -> None:
    for logger_class in (package.loggers.CSVLogger, package.loggers.TensorBoardLogger):
        _reserve_versions(logger_class, settings)
    _keep_earlier_rows(package.loggers.csv_logs.ExperimentWriter)
    _steady_default_version(package.trainer.connectors.logger_connector.logger_connector, settings)


def _reserve_versions(logger_class: Any, settings: RunnerSettings) -> None:
    """Lightning takes the highest number plus one, so tasks that start together would get the same."""
    first_unused = logger_class._get_next_version

    def next_version(logger: Any) -> int:
        if context().rank:  # Only rank 0 writes logs.
            return int(first_unused(logger))
        return _as_in_first_attempt("version", settings, lambda: reserve(logger))

    def reserve(logger: Any) -> int:
        logger._fs.makedirs(logger.root_dir, exist_ok=True)
        version = int(first_unused(logger))
        while True:
            try:  # Only without create_parents is it one mkdir, which only one task can win.
                logger._fs.mkdir(os.path.join(logger.root_dir, f"version_{version}"), create_parents=False)
            except FileExistsError:
                version += 1
            else:
                return version

    logger_class._get_next_version = next_version


def _as_in_first_attempt(kind: str, settings: RunnerSettings, choose: Callable[[], int]) -> int:
    """``ModelCheckpoint`` forgets its best score when a fit resumes in another folder."""
    note = file_for(kind, str(count_use(kind)), settings)
    if was_left_earlier(note):
        return int(note.read_bytes())
    number = choose()
    if not context().rank:
        records.publish(note, [b"%d" % number])
    return number


def _keep_earlier_rows(writer_class: Any) -> None:
    """Lightning would delete the metrics.csv of the earlier attempt."""
    clear_folder = writer_class._check_log_dir_exists

    def continue_or_clear(writer: Any) -> None:
        if context().attempt and writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
        else:
            clear_folder(writer)

    writer_class._check_log_dir_exists = continue_or_clear


def _steady_default_version(module: Any, settings: RunnerSettings) -> None:
    """The default logger's version is the job's id, which packed tasks share and a retry changes."""
    real_job_id = module.SLURMEnvironment.job_id

    class SteadyEnvironment(module.SLURMEnvironment):  # type: ignore[misc]
        @staticmethod
        def job_id() -> int | None:
            if settings.tasks_at_once or real_job_id() is None:
                return None
            return _as_in_first_attempt("job", settings, real_job_id)

    module.SLURMEnvironment = SteadyEnvironment
