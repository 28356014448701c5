"""One way for a fit to checkpoint, requeue and resume, whether Lightning or ``SweepCallback`` asks for it.

Lightning's own way saves in the midst of a step, to a folder that all tasks share, and calls ``scontrol``
behind the launcher's back.
"""

from __future__ import annotations

import functools
import os
import shutil
import signal
from pathlib import Path
from typing import Any

from ..context import context
from ..protocol import RunnerSettings
from .files import next_file, was_left_earlier


class Requeuer:
    """The hooks of a callback that a trainer has for the length of one fit."""

    def __init__(self, checkpoint: Path, heeds_warning: bool) -> None:
        self.has_lightnings_signal = False
        self._checkpoint = checkpoint
        self._heeds_warning = heeds_warning

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        if self._is_asked(trainer):
            # Lightning has counted this epoch as begun, and on resuming would take it to be over.
            progress = trainer.fit_loop.epoch_progress
            for count in (progress.total, progress.current):
                count.ready = count.started
            self._save_and_requeue(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # A fit that resumed here would skip any validation that is due after this batch.
        loop = trainer.fit_loop
        if self._is_asked(trainer) and not loop.epoch_loop._should_check_val_fx(loop._data_fetcher):
            self._requeue_within_epoch(trainer)

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._is_asked(trainer):
            self._requeue_within_epoch(trainer)

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]

    def _is_asked(self, trainer: Any) -> bool:
        is_asked = self.has_lightnings_signal or (self._heeds_warning and context().stop_requested)
        # The ranks get a signal at different moments, but must all save after the same batch.
        return bool(trainer.strategy.reduce_boolean_decision(is_asked, all=False))

    def _requeue_within_epoch(self, trainer: Any) -> None:
        """An epoch that is ending must run its last hooks, and a checkpoint holds no summed gradients."""
        loop = trainer.fit_loop
        if not (trainer.is_last_batch or loop.epoch_loop.done or loop._should_accumulate()):
            self._save_and_requeue(trainer)

    def _save_and_requeue(self, trainer: Any) -> None:
        """The last checkpoint stays until the new one is whole."""
        draft = self._checkpoint.with_suffix(".draft")
        trainer.save_checkpoint(draft)
        trainer.strategy.checkpoint_io.teardown()  # This waits for a plugin that saves in the background.
        if trainer.is_global_zero:
            if self._checkpoint.is_dir():  # Sharded strategies save a folder, which a rename cannot replace.
                shutil.rmtree(self._checkpoint)
            os.replace(draft, self._checkpoint)
        for logger in trainer.loggers:
            logger.save()
        context().requeue()


def adapt(package: Any, settings: RunnerSettings) -> None:
    connectors = package.trainer.connectors
    checkpoints = connectors.checkpoint_connector._CheckpointConnector
    select, load = checkpoints._select_ckpt_path, checkpoints.resume_start

    class RequeuerCallback(Requeuer, package.Callback):  # type: ignore[misc]
        pass

    def select_checkpoint(connector: Any, stage: Any, *args: Any, **kwargs: Any) -> Any:
        """It is the first thing that ``fit``, ``validate``, ``test`` and ``predict`` call."""
        trainer = connector.trainer
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Requeuer)]
        if stage == "fit":
            path = next_file("ckpt", settings)
            environment = trainer._accelerator_connector.cluster_environment
            own_signal = environment.requeue_signal if getattr(environment, "auto_requeue", False) else None
            heeds_warning = _heeds_warning(trainer, own_signal, settings)
            if settings.may_requeue and (own_signal or heeds_warning):
                trainer.callbacks.append(RequeuerCallback(path, heeds_warning))
            if was_left_earlier(path):
                return path
        return select(connector, stage, *args, **kwargs)

    @functools.wraps(load)
    def load_checkpoint(connector: Any, path: Any = None, **kwargs: Any) -> None:
        # By default torch refuses hyperparameters that are objects. This file is the task's own.
        if "weights_only" in kwargs and isinstance(path, Path) and path.parent == context().workdir:
            kwargs["weights_only"] = False
        load(connector, path, **kwargs)

    def note_signal(connector: Any, *_: Any) -> None:
        for callback in connector.trainer.callbacks:
            if isinstance(callback, Requeuer):
                callback.has_lightnings_signal = True

    checkpoints._select_ckpt_path, checkpoints.resume_start = select_checkpoint, load_checkpoint
    # Every task would resume from an hpc_ckpt file that some other job has left in the working directory.
    checkpoints._hpc_resume_path = None
    connectors.signal_connector._SignalConnector._slurm_sigusr_handler_fn = note_signal


def _heeds_warning(trainer: Any, own_signal: signal.Signals | None, settings: RunnerSettings) -> bool:
    """Where Lightning's signal is also our warning, it finds our handler there and installs none."""
    return (
        own_signal is not None and signal.Signals(own_signal).name == f"SIG{settings.warning_signal}"
    ) or any(getattr(callback, "requeues_at_warning", False) for callback in trainer.callbacks)
