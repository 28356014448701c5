"""A ``version_N`` folder for each task, which stays the same from one attempt to the next."""

from __future__ import annotations

import contextlib
import csv
import itertools
import os
from typing import Any

from .. import records
from ..context import context
from ..protocol import RunnerSettings
from .files import next_file, was_left_earlier


def adapt(package: Any, settings: RunnerSettings) -> None:
    for logger_class in (package.loggers.CSVLogger, package.loggers.TensorBoardLogger):
        _reserve_versions(logger_class, settings)
    _keep_earlier_rows(package.loggers.csv_logs.ExperimentWriter)
    if settings.tasks_at_once:
        _hide_job_id(package.trainer.connectors.logger_connector.logger_connector)


def _reserve_versions(logger_class: Any, settings: RunnerSettings) -> None:
    """Lightning takes the highest number plus one, so tasks that start together would get the same."""
    first_unused = logger_class._get_next_version

    def next_version(logger: Any) -> int:
        if context().rank:  # Only rank 0 writes logs.
            return int(first_unused(logger))
        note = next_file("version", settings)
        if was_left_earlier(note):
            return int(note.read_bytes())
        for version in itertools.count(first_unused(logger)):
            with contextlib.suppress(FileExistsError):
                logger._fs.mkdir(os.path.join(logger.root_dir, f"version_{version}"))
                break
        records.publish(note, [b"%d" % version])
        return int(version)

    logger_class._get_next_version = next_version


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


def _hide_job_id(module: Any) -> None:
    """This module makes the default logger, whose version is the job's id. Packed tasks share that."""

    class WithoutJobId(module.SLURMEnvironment):  # type: ignore[misc]
        @staticmethod
        def job_id() -> None:
            return None

    module.SLURMEnvironment = WithoutJobId
