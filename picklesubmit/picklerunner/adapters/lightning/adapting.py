"""Adapts Lightning when a task imports it."""

from __future__ import annotations

import itertools
from types import ModuleType

from ...format.protocol import RunnerSettings
from . import devices, loggers, patches, position, requeueing, resuming


def adapt(package: ModuleType, settings: RunnerSettings) -> None:
    """``package`` is ``lightning.pytorch`` or ``lightning.fabric``, or the copy of one under its own name."""
    if package.__name__.endswith("fabric"):
        patches.apply(devices.patches(package, package.connector._Connector, settings))
        return
    # The device patches are applied separately, so that they hold even if another patch does not fit.
    connector_class = package.trainer.connectors.accelerator_connector._AcceleratorConnector
    patches.apply(devices.patches(package, connector_class, settings))
    parts = (module.patches(package, settings) for module in (resuming, requeueing, loggers))
    patches.apply(itertools.chain(position.patches(package), *parts))
