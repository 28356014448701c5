"""What runs on the node for one job of a multirun. Stored pickles name these classes, so they stay here."""

from __future__ import annotations

from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class Job:
    """A config that was composed at submission, so that a later edit of a YAML file cannot reach the job.

    It is not a dataclass, so that the sweep's table shows it as one short cell.
    """

    def __init__(self, config: DictConfig) -> None:
        self._config = config  # An export would write out a public attribute.

    @property
    def config(self) -> DictConfig:
        return self._config

    def __getstate__(self) -> dict[str, DictConfig]:
        return {"config": self._config}

    def __setstate__(self, state: dict[str, DictConfig]) -> None:
        self._config = state["config"]

    def __repr__(self) -> str:
        return f"#{self.config.hydra.job.num}"


class Application:
    """The user's function, with Hydra's callbacks, resolvers and other global state."""

    def __init__(self, task_function: TaskFunction, hydra_context: HydraContext) -> None:
        self._task_function = task_function
        self._hydra_context = hydra_context
        self._state = Singleton.get_state()

    def __call__(self, job: Job, /, **overrides: Any) -> Any:
        """The job has its overrides already. They are given again only to be columns of the sweep's table."""
        Singleton.set_state(self._state)
        setup_globals()
        returned = run_job(
            task_function=self._task_function,
            config=job.config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=self._hydra_context,
        )
        return returned.return_value  # This raises a failed job's exception, which the sweep must see.
