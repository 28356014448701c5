"""One way for a fit to checkpoint, requeue and resume, whether Lightning or ``SweepCallback`` asks for it.

Lightning's own way saves in the midst of a step, to a folder that all tasks share, and calls ``scontrol``
behind the launcher's back.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from signal import Signals
from typing import Any

from ..context import context
from ..protocol import RunnerSettings
from .files import next_file, was_left_earlier


class _Fit:
    """One call of ``Trainer.fit``."""

    def __init__(self, settings: RunnerSettings) -> None:
        self.checkpoint = next_file("ckpt", settings)
        self.got_requeue_signal = False
        self._settings = settings

    def after_batch(self, trainer: Any) -> None:
        """An epoch that is ending must first run its last hooks, and a checkpoint holds no gradients."""
        loop = trainer.fit_loop
        if self._is_asked(trainer) and not (
            trainer.is_last_batch or loop.epoch_loop.done or loop._should_accumulate()
        ):
            self._save_and_requeue(trainer)

    def after_epoch(self, trainer: Any) -> None:
        if self._is_asked(trainer) and not trainer.fit_loop.done:
            self._save_and_requeue(trainer)

    def _is_asked(self, trainer: Any) -> bool:
        environment = trainer._accelerator_connector.cluster_environment
        own_signal = Signals(environment.requeue_signal) if getattr(environment, "auto_requeue", 0) else None
        has_callback = any(getattr(each, "requeues_at_warning", False) for each in trainer.callbacks)
        if not (self._settings.may_requeue and (own_signal or has_callback)):
            return False
        # If Lightning's signal is our warning, Lightning installs no handler, so we must act for it.
        heeds_warning = has_callback or (own_signal and own_signal.name[3:] == self._settings.warning_signal)
        is_asked = self.got_requeue_signal or bool(heeds_warning and context().stop_requested)
        # The ranks get a signal at different moments, but must all save after the same batch.
        return bool(trainer.strategy.reduce_boolean_decision(is_asked, all=False))

    def _save_and_requeue(self, trainer: Any) -> None:
        """The last checkpoint is not touched until the new one has been written."""
        draft = self.checkpoint.with_suffix(".draft")
        trainer.save_checkpoint(draft)
        trainer.strategy.checkpoint_io.teardown()  # This waits for a plugin that saves in the background.
        if trainer.is_global_zero:
            if self.checkpoint.is_dir():  # Sharded strategies save a folder, which a rename cannot replace.
                trainer.strategy.remove_checkpoint(self.checkpoint)
            os.replace(draft, self.checkpoint)
        for logger in trainer.loggers:
            logger.save()
        context().requeue()


_fit_by_trainer: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()


def adapt(package: Any, settings: RunnerSettings) -> None:
    _resume_from_own_checkpoint(
        package.trainer.connectors.checkpoint_connector._CheckpointConnector, settings
    )
    # A callback's hooks would come too soon: before the model's own, and before a validation that is due.
    _after_each_pass(package.loops.training_epoch_loop._TrainingEpochLoop, _Fit.after_batch)
    _after_each_pass(package.loops.fit_loop._FitLoop, _Fit.after_epoch)
    package.trainer.connectors.signal_connector._SignalConnector._slurm_sigusr_handler_fn = _note_signal


def _note_signal(connector: Any, *_: Any) -> None:
    if fit := _fit_by_trainer.get(connector.trainer):
        fit.got_requeue_signal = True


def _after_each_pass(loop_class: Any, action: Callable[[_Fit, Any], None]) -> None:
    end_pass = loop_class.on_advance_end

    def end_pass_and_act(loop: Any, *args: Any) -> None:
        end_pass(loop, *args)
        if fit := _fit_by_trainer.get(loop.trainer):
            action(fit, loop.trainer)

    loop_class.on_advance_end = end_pass_and_act


def _resume_from_own_checkpoint(connector_class: Any, settings: RunnerSettings) -> None:
    select, load = connector_class._select_ckpt_path, connector_class.resume_start

    def select_checkpoint(connector: Any, stage: Any, *args: Any, **kwargs: Any) -> Any:
        """It is the first thing that ``fit``, ``validate``, ``test`` and ``predict`` call."""
        if stage == "fit":
            fit = _fit_by_trainer[connector.trainer] = _Fit(settings)
            if was_left_earlier(fit.checkpoint):
                return fit.checkpoint
        return select(connector, stage, *args, **kwargs)

    def load_checkpoint(connector: Any, path: Path | str | None = None, **kwargs: Any) -> None:
        # By default torch refuses hyperparameters that are objects, but this file is the task's own.
        fit = _fit_by_trainer.get(connector.trainer)
        if fit and path == fit.checkpoint and "weights_only" in kwargs:
            kwargs["weights_only"] = False
        load(connector, path, **kwargs)

    connector_class._select_ckpt_path, connector_class.resume_start = select_checkpoint, load_checkpoint
    # Every task would resume from an hpc_ckpt file that some other job has left in the working directory.
    connector_class._hpc_resume_path = None
