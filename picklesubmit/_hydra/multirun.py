"""One Hydra multirun as one sweep. Each batch that the sweeper launches extends it."""

from __future__ import annotations

import copy
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.errors import ConfigCompositionException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

import picklesubmit as ps

from . import keys, yaml_numbers
from .job import Application, Job

_log = logging.getLogger(__name__)


class Multirun:
    def __init__(self, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._hydra_context, self._task_function, self._config = hydra_context, task_function, config
        self._waits = config.hydra.launcher.wait
        if not isinstance(self._waits, bool):
            raise ps.OptionError(f"hydra.launcher.wait={self._waits!r} is not valid. Expected true or false.")
        if not (self._waits or config.hydra.sweeper["_target_"].endswith(".BasicSweeper")):
            raise ps.OptionError(
                "hydra.launcher.wait=false gives no results, which this sweeper needs to choose its next "
                "jobs. Leave it out, or use the basic sweeper."
            )
        self._sweep: ps.Sweep[Any] | None = None
        # The keywords on which the jobs of the first batch agree.
        self._common: dict[str, Any] = {}

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        keywords_by_job = dict(map(self._compose, itertools.count(first_number), job_overrides))
        jobs = list(keywords_by_job)
        returns = list(map(_expected_return, jobs))
        calls = [
            ps.call(job, **_columns(own_overrides))
            for job, own_overrides in zip(jobs, job_overrides, strict=True)
        ]
        sweep, tasks = self._submit(calls, keywords_by_job)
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

    def _compose(self, number: int, overrides: Sequence[str]) -> tuple[Job, dict[str, Any]]:
        """A job, and the keywords of ``submit_array`` that its own config asks for."""
        with yaml_numbers.watched(as_text=False) as misread:
            config = self._load(number, overrides)
        # The program gets its values as with any launcher. Only our keys are read as they were written.
        try:
            with yaml_numbers.watched(as_text=True):
                as_written = self._load(number, overrides) if misread else config
        except ConfigCompositionException as error:
            raise ps.OptionError(
                f"YAML reads {', '.join(sorted(set(misread)))} as a number in base 60 or 8, and a field that "
                "takes only numbers hides whether a launcher key is misread. Write it as a decimal number."
            ) from error
        given = cast("dict[str, Any]", OmegaConf.to_container(as_written.hydra.launcher, resolve=True))
        # A ${now:...} in a key must be the same for the next job.
        OmegaConf.copy_cache(from_config=as_written, to_config=self._config)
        if given.get("wait") != self._waits:
            raise ps.OptionError("hydra.launcher.wait is for the whole multirun, and cannot differ.")
        keywords = keys.keywords(given)
        if "job_name" not in keywords:
            keywords.setdefault("name", self._config.hydra.job.name)
        return Job(config), keywords

    def _load(self, number: int, overrides: Sequence[str]) -> DictConfig:
        config = self._hydra_context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
        return config

    def _submit(
        self, calls: list[Any], keywords_by_job: dict[Job, dict[str, Any]]
    ) -> tuple[ps.Sweep[Any], list[ps.Task[Any]]]:
        if self._sweep is None:
            self._common = keys.in_common(list(keywords_by_job.values()))
        own = {job: keys.beyond(self._common, keywords) for job, keywords in keywords_by_job.items()}
        resources = (lambda job, /, **_: own[job]) if any(own.values()) else None
        application = Application(self._task_function, self._hydra_context)
        if self._sweep is None:
            self._sweep = ps.submit_array(application, calls, resources=resources, **self._common)
            return self._sweep, list(self._sweep)
        options = {name: value for name, value in self._common.items() if name not in keys.FIRST_BATCH_ONLY}
        return self._sweep, self._sweep.extend(application, calls, resources=resources, **options)


def _columns(overrides: Sequence[str]) -> dict[str, Any]:
    parsed = OverridesParser.create().parse_overrides(list(filter_overrides(overrides)))
    return {override.get_key_element().lstrip("+"): override.value() for override in parsed}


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
