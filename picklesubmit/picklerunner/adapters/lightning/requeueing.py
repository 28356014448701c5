"""Checkpointing and requeueing a fit, whether Lightning or ``SweepCallback`` asks for it.

Lightning's own way saves in the midst of a step, to a folder that all tasks share, and calls ``scontrol``
behind the launcher's back.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from signal import Signals
from typing import Any

from ...context import context
from ...format.protocol import RunnerSettings
from ...system.shared_disk import log
from . import position
from .patches import Patch
from .resuming import checkpoint_by_trainer, save


class _Fit:
    """One call of ``Trainer.fit``."""

    def __init__(self, package: Any, checkpoint: Path | None, settings: RunnerSettings) -> None:
        self._package = package
        self.got_requeue_signal = False
        self._checkpoint = checkpoint
        self._settings = settings

    def after_batch(self, trainer: Any) -> None:
        """Requeues if asked, unless the epoch's last hooks are due or unsaved gradients have accumulated."""
        loop = trainer.fit_loop
        position.after_batch(trainer)
        if self._is_asked(trainer) and not (
            trainer.is_last_batch or loop.epoch_loop.done or loop._should_accumulate()
        ):
            self._requeue(trainer, is_mid_epoch=True)

    def after_epoch(self, trainer: Any) -> None:
        if self._is_asked(trainer) and not trainer.fit_loop.done:
            self._requeue(trainer, is_mid_epoch=False)

    def end(self, trainer: Any) -> None:
        """Removes the checkpoint. If a later attempt skipped this fit, the next fold would resume from it."""
        if self._checkpoint and not trainer.interrupted:
            trainer.strategy.remove_checkpoint(self._checkpoint)

    def _is_asked(self, trainer: Any) -> bool:
        environment = trainer._accelerator_connector.cluster_environment
        own_signal = Signals(environment.requeue_signal) if getattr(environment, "auto_requeue", 0) else None
        has_callback = any(getattr(callback, "requeues_at_warning", False) for callback in trainer.callbacks)
        if not (self._settings.may_requeue and (own_signal or has_callback)):
            return False
        # If Lightning's signal is our warning, Lightning installs no handler, so we must act for it.
        heeds_warning = has_callback or (own_signal and own_signal.name[3:] == self._settings.warning_signal)
        is_asked = self.got_requeue_signal or bool(heeds_warning and context().stop_requested)
        # The ranks get a signal at different moments, but must all save after the same batch.
        return bool(trainer.strategy.reduce_boolean_decision(is_asked, all=False))

    def _requeue(self, trainer: Any, *, is_mid_epoch: bool) -> None:
        if self._checkpoint:
            save(trainer, self._checkpoint, position.of(self._package, trainer, is_mid_epoch=is_mid_epoch))
        else:
            log(
                "picklesubmit: this fit takes no checkpoint, as it cannot be told from an earlier fit of the "
                "task. Seed each fit before you make its model, or give it a task of its own."
            )
        for logger in trainer.loggers:
            logger.save()
        context().requeue()


_fit_by_trainer: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()


def patches(package: Any, settings: RunnerSettings) -> Iterator[Patch]:
    connector_class = package.trainer.connectors.signal_connector._SignalConnector
    listen, stop_listening = connector_class.register_signal_handlers, connector_class.teardown

    def begin(connector: Any) -> None:
        """Lightning's finder callbacks run their trial steps before this, so those are not checkpointed."""
        if (trainer := connector.trainer) in checkpoint_by_trainer:
            _fit_by_trainer[trainer] = _Fit(package, checkpoint_by_trainer[trainer], settings)
        listen(connector)

    def end(connector: Any) -> None:
        if fit := _fit_by_trainer.pop(connector.trainer, None):
            fit.end(connector.trainer)
        stop_listening(connector)

    def note_signal(connector: Any, *_: Any) -> None:
        if fit := _fit_by_trainer.get(connector.trainer):
            fit.got_requeue_signal = True

    yield Patch(connector_class, "register_signal_handlers", begin)
    yield Patch(connector_class, "teardown", end)
    yield Patch(connector_class, "_slurm_sigusr_handler_fn", note_signal)
    # A callback's hooks would come too soon: before the model's own, and before a validation that is due.
    yield _after_each_pass(package.loops.training_epoch_loop._TrainingEpochLoop, _Fit.after_batch)
    yield _after_each_pass(package.loops.fit_loop._FitLoop, _Fit.after_epoch)


def _after_each_pass(loop_class: Any, action: Callable[[_Fit, Any], None]) -> Patch:
    end_pass = loop_class.on_advance_end

    def end_pass_and_act(loop: Any, *args: Any) -> None:
        end_pass(loop, *args)
        if fit := _fit_by_trainer.get(loop.trainer):
            action(fit, loop.trainer)

    return Patch(loop_class, "on_advance_end", end_pass_and_act)
