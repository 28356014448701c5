"""Lightning with several devices in one task: each gets a process, or an error says which options to set.

Under Slurm, Lightning assumes that srun started every process. Those that it spawns would each train alone.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from ...format.protocol import RunnerSettings
from ...format.rank_info import free_port
from .patches import Patch


def patches(package: Any, connector_class: Any, settings: RunnerSettings) -> Iterator[Patch]:
    """``package`` is Lightning or Fabric, each of which has its own copy of these classes."""
    environments, launchers = sys.modules[connector_class.__module__], package.strategies.ddp
    choose = connector_class._choose_and_init_cluster_environment
    by_script, by_spawning = launchers._SubprocessScriptLauncher, launchers._MultiProcessingLauncher
    run_script, spawn = by_script.launch, by_spawning.launch

    def choose_environment(connector: Any) -> Any:
        chosen = choose(connector)
        if settings.ranks > 1:
            return chosen
        _choose_port()
        if (devices := len(connector._parallel_devices)) < 2:
            return chosen
        if chosen is not connector._cluster_environment_flag:
            return environments.LightningEnvironment()
        if isinstance(chosen, environments.SLURMEnvironment):
            raise ValueError(
                "A SLURMEnvironment needs a rank for each device, and the task has one rank. "
                f"Submit it with ntasks_per_node={devices} and strategy='ddp', or leave that plugin out."
            )
        return chosen

    def run_on_ranks(launcher: Any, *args: Any, **kwargs: Any) -> Any:
        """For the other devices, Lightning would start the submitting script again."""
        if settings.ranks == 1 and launcher.num_processes * launcher.num_nodes > 1:
            spawning = ", or give Lightning strategy='ddp_spawn'" if launcher.num_nodes == 1 else ""
            raise ValueError(
                "This strategy needs a rank for each device, and the task has one rank. "
                f"Submit it with {_options(launcher)}{spawning}."
            )
        return run_script(launcher, *args, **kwargs)

    def spawn_all(launcher: Any, *args: Any, **kwargs: Any) -> Any:
        strategy, trainer = launcher._strategy, kwargs.get("trainer")
        if strategy.num_nodes > 1 or settings.ranks > 1:
            obstacle = "over several ranks or nodes"
        elif any(
            getattr(callback, "requeues_at_warning", False) for callback in getattr(trainer, "callbacks", ())
        ):
            obstacle = "with a SweepCallback"
        else:
            return spawn(launcher, *args, **kwargs)
        raise ValueError(
            f"Lightning cannot spawn or fork its processes {obstacle}. "
            f"Give it strategy='ddp', and submit the task with {_options(strategy)}."
        )

    yield Patch(connector_class, "_choose_and_init_cluster_environment", choose_environment)
    yield Patch(by_script, "launch", run_on_ranks)
    yield Patch(by_spawning, "launch", spawn_all)


def _options(wanted: Any) -> str:
    nodes = f"nodes={wanted.num_nodes}, " if wanted.num_nodes > 1 else ""
    return f"{nodes}ntasks_per_node={wanted.num_processes}"


def _choose_port() -> None:
    """Picks a free port. Lightning would derive one from the job id, which packed tasks share."""
    if "MASTER_PORT" not in os.environ:
        os.environ["MASTER_PORT"] = str(free_port())
