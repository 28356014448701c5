"""One Hydra multirun as one sweep. Each batch that the sweeper launches extends it."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

import picklesubmit as ps

from . import keys
from .job import Application, Job

_log = logging.getLogger(__name__)


class Multirun:
    def __init__(self, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._hydra_context, self._task_function, self._config = hydra_context, task_function, config
        given = _launcher_keys(config)
        self._keywords, self._waits = keys.keywords(given), given["wait"]
        if "job_name" not in self._keywords:
            self._keywords.setdefault("name", config.hydra.job.name)
        if not isinstance(self._waits, bool):
            raise ps.OptionError(f"hydra.launcher.wait={self._waits!r} is not valid. Expected true or false.")
        if not (self._waits or config.hydra.sweeper["_target_"].endswith(".BasicSweeper")):
            raise ps.OptionError(
                "hydra.launcher.wait=false gives no results, which this sweeper needs to choose its next "
                "jobs. Leave it out, or use the basic sweeper."
            )
        self._sweep: ps.Sweep[Any] | None = None

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        jobs = [self._compose(number, each) for number, each in enumerate(job_overrides, first_number)]
        returns = list(map(_expected_return, jobs))
        self._warn_of_per_job_keys(jobs)
        calls = [ps.call(job, **_columns(each)) for job, each in zip(jobs, job_overrides, strict=True)]
        sweep, tasks = self._submit(calls)
        _log.info("Submitted %d job(s) to the sweep in %s", len(tasks), sweep.folder)
        for job, overrides in zip(jobs, job_overrides, strict=True):
            _log.info("\t%r : %s", job, " ".join(filter_overrides(overrides)))
        if self._waits:
            sweep.wait()
            for returned, task in zip(returns, tasks, strict=True):
                _fill_in(returned, task)
        else:
            _log.info("Not waiting. Follow them with: picklesubmit status %s", sweep.folder)
        return returns

    def _compose(self, number: int, overrides: Sequence[str]) -> Job:
        config = self._hydra_context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return Job(config)

    def _warn_of_per_job_keys(self, jobs: list[Job]) -> None:
        common = _launcher_keys(self._config)
        differing = {
            key
            for job in jobs
            for key, value in _launcher_keys(job.config).items()
            if value != common.get(key)
        }
        for key in sorted(differing):
            _log.warning(
                "hydra.launcher.%s differs from job to job, but all get %r. Start a multirun for each value.",
                key,
                common.get(key),
            )

    def _submit(self, calls: list[Any]) -> tuple[ps.Sweep[Any], list[ps.Task[Any]]]:
        application = Application(self._task_function, self._hydra_context)
        if self._sweep is None:
            self._sweep = ps.submit_array(application, calls, **self._keywords)
            return self._sweep, list(self._sweep)
        options = {name: value for name, value in self._keywords.items() if name not in keys.FIRST_BATCH_ONLY}
        return self._sweep, self._sweep.extend(application, calls, **options)


def _launcher_keys(config: DictConfig) -> dict[str, Any]:
    return cast("dict[str, Any]", OmegaConf.to_container(config.hydra.launcher, resolve=True))


def _columns(overrides: Sequence[str]) -> dict[str, Any]:
    parsed = OverridesParser.create().parse_overrides(list(filter_overrides(overrides)))
    return {each.get_key_element().lstrip("+"): each.value() for each in parsed}


def _expected_return(job: Job) -> JobReturn:
    """What ``run_job`` will return on the node, but for the value.

    The task's result is the bare value, so that the sweep's table and ``best`` can use it. Working this out
    before the submission also fixes any ``${now:...}`` in the job's folder.
    """
    config, hydra_config = job.config, HydraConfig.instance()
    before = hydra_config.cfg
    try:
        hydra_config.set_config(config)
        folder = os.path.join(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir))
        with read_write(config.hydra.runtime), open_dict(config.hydra.runtime):
            config.hydra.runtime.output_dir = os.path.abspath(folder)
        hydra_config.set_config(config)
        hydra_cfg: Any = copy.deepcopy(hydra_config.cfg)
    finally:
        hydra_config.cfg = before
    task_cfg = copy.deepcopy(config)
    with read_write(task_cfg), open_dict(task_cfg):
        del task_cfg["hydra"]
    chdir = config.hydra.job.chdir
    changes_directory = not version.base_at_least("1.2") if chdir is None else chdir
    return JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=task_cfg,
        hydra_cfg=hydra_cfg,
        working_dir=folder if changes_directory else os.getcwd(),
        task_name=config.hydra.job.name,
        status=JobStatus.COMPLETED,
    )


def _fill_in(returned: JobReturn, task: ps.Task[Any]) -> None:
    if (error := task.exception()) is None:
        returned.return_value = task.result()
    else:
        returned.status, returned.return_value = JobStatus.FAILED, error
