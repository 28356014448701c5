"""Installed as ``hydra_plugins.picklesubmit_launcher``. Every Hydra program imports it, so it stays light."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from picklesubmit._hydra.keys import DEFAULTS


class PicklesubmitLauncher(Launcher):
    def __init__(self, **_: Any) -> None:
        """Hydra passes the launcher's keys. They are read from the config instead, as plain values."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from picklesubmit._hydra.multirun import Multirun

        self._multirun = Multirun(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="picklesubmit",
    node={"_target_": f"{__name__}.{PicklesubmitLauncher.__name__}", **DEFAULTS},
    provider="picklesubmit",
)
