"""The entry, which is called when a task has imported Lightning."""

from __future__ import annotations

import os
from types import ModuleType

from ..protocol import RunnerSettings
from ..rank_info import RANKS_PER_NODE_VARIABLE, free_port
from ..shared_disk import log
from . import loggers, requeueing


def adapt(package: ModuleType, settings: RunnerSettings) -> None:
    """``package`` is ``lightning.pytorch`` or ``pytorch_lightning``, which are copies of each other."""
    if settings.ranks == 1:
        # Lightning then refuses several devices, where it would train on only the first one's share of data.
        os.environ.setdefault(RANKS_PER_NODE_VARIABLE, "1")
        # Lightning would derive it from the job id, which packed tasks share.
        os.environ.setdefault("MASTER_PORT", str(free_port()))
    try:
        loggers.adapt(package, settings)
        requeueing.adapt(package, settings)
    except AttributeError as error:
        log(
            f"picklesubmit: cannot adapt this release of {package.__name__} ({error}), so it will not "
            "requeue, and tasks may share its log folders. Use Lightning 2."
        )
