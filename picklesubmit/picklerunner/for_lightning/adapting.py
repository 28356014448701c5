"""Adapts Lightning when a task imports it."""

from __future__ import annotations

import itertools
import os
from types import ModuleType

from ..protocol import RunnerSettings
from ..rank_info import RANKS_PER_NODE_VARIABLE, free_port
from . import loggers, patches, position, requeueing, resuming


def adapt(package: ModuleType, settings: RunnerSettings) -> None:
    """``package`` is ``lightning.pytorch`` or ``pytorch_lightning``, which are copies of each other."""
    if settings.ranks == 1:
        # Without this, Lightning accepts devices=2 in one process and trains on half of the data.
        os.environ.setdefault(RANKS_PER_NODE_VARIABLE, "1")
        # Lightning would derive it from the job id, which packed tasks share.
        os.environ.setdefault("MASTER_PORT", str(free_port()))
    parts = (module.patches(package, settings) for module in (resuming, requeueing, loggers))
    patches.apply(itertools.chain(position.patches(package), *parts))
