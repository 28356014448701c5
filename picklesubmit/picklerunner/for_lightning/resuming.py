"""Which checkpoint belongs to which fit, and how a fit takes it up.

A task may make several fits, and a later attempt need not make the same ones: it may skip the folds that it
has finished, or draw new trials. A fit that resumed from another's checkpoint would give a wrong result.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..context import context
from ..protocol import RunnerSettings
from ..shared_disk import log
from .files import count_use, file_for, was_left_earlier

# It is None for a fit that cannot be told from an earlier one of the same attempt.
checkpoint_by_trainer: weakref.WeakKeyDictionary[Any, Path | None] = weakref.WeakKeyDictionary()


def adapt(package: Any, settings: RunnerSettings) -> None:
    connector_class = package.trainer.connectors.checkpoint_connector._CheckpointConnector
    select, load = connector_class._select_ckpt_path, connector_class.resume_start
    restore = connector_class.restore

    def select_checkpoint(connector: Any, stage: Any, *args: Any, **kwargs: Any) -> Any:
        """It is the first thing that ``fit``, ``validate``, ``test`` and ``predict`` call."""
        trainer = connector.trainer
        checkpoint_by_trainer.pop(trainer, None)
        # The Tuner's searches pose as fits, and mark their callbacks so.
        is_search = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if stage == "fit" and not is_search:
            path = checkpoint_by_trainer[trainer] = _checkpoint_of(trainer, settings)
            if path and was_left_earlier(path):
                return path
            if path and context().attempt and any(path.parent.glob(file_for("ckpt", "*", settings).name)):
                log("picklesubmit: this fit starts afresh, as the task's checkpoint belongs to another fit")
        return select(connector, stage, *args, **kwargs)

    def load_checkpoint(connector: Any, path: Path | str | None = None, **kwargs: Any) -> None:
        # By default torch refuses hyperparameters that are objects, but this file is the task's own.
        if "weights_only" in kwargs and path == checkpoint_by_trainer.get(connector.trainer):
            kwargs["weights_only"] = False
        load(connector, path, **kwargs)

    def restore_keeping_pending(connector: Any, *args: Any, **kwargs: Any) -> None:
        """A finder restores its own checkpoint after our weights are loaded, but before our optimiser is."""
        pending = connector._loaded_checkpoint, connector._ckpt_path
        restore(connector, *args, **kwargs)
        if pending[0]:
            connector._loaded_checkpoint, connector._ckpt_path = pending

    connector_class._select_ckpt_path, connector_class.resume_start = select_checkpoint, load_checkpoint
    connector_class.restore = restore_keeping_pending
    # Every task would resume from an hpc_ckpt file that some other job has left in the working directory.
    connector_class._hpc_resume_path = None


def _checkpoint_of(trainer: Any, settings: RunnerSettings) -> Path | None:
    facts = [type(trainer.lightning_module).__name__, trainer.max_epochs, trainer.max_steps]
    if settings.ranks == 1:  # Several ranks must agree on the name, but may have a seed each.
        for owner in (trainer.lightning_module, trainer.datamodule):
            # The Tuner changes hparams itself, and may suggest another value in each attempt.
            facts += sorted(_numbers(getattr(owner, "hparams_initial", {})))
    name = f"{zlib.crc32(repr(facts).encode()):08x}"
    return file_for("ckpt", name, settings) if count_use(name) == 1 else None


def _numbers(hyperparameters: Mapping[Any, Any]) -> Iterator[str]:
    """Text is left out, as a run's name or folder often holds the time."""
    for name in hyperparameters:
        try:
            value = hyperparameters[name]
        except Exception:  # OmegaConf raises for a value that is missing.
            continue
        if isinstance(value, Mapping):
            yield from (f"{name}.{each}" for each in _numbers(value))
        elif isinstance(value, int | float):
            yield f"{name}={value}"
