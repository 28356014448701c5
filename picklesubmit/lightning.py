"""A Lightning callback that ties a ``Trainer`` to its task.

trainer = lightning.Trainer(callbacks=[picklesubmit.lightning.SweepCallback()])
"""

from __future__ import annotations

import contextlib
import importlib
import weakref
from typing import Any

import picklesubmit as ps

__all__ = ["SweepCallback"]

# Lightning comes under two names, and a trainer takes only callbacks that derive from its own copy.
_BASES = []
for _name in ("lightning.pytorch", "pytorch_lightning"):
    with contextlib.suppress(ModuleNotFoundError):
        _BASES.append(importlib.import_module(_name).Callback)
if not _BASES:
    raise ModuleNotFoundError("picklesubmit.lightning needs lightning. Run: pip install lightning")

# The steps go on from one of a task's fits to the next, whose callback may be a new one.
_step_by_task: weakref.WeakKeyDictionary[ps.Context, int] = weakref.WeakKeyDictionary()


def _step() -> int:
    return _step_by_task.get(ps.context(), 0)


def _validates(trainer: Any) -> bool:
    """The loaders are None until the first validation is due."""
    return trainer.enable_validation and (trainer.val_dataloaders is None or any(trainer.num_val_batches))


class SweepCallback(*_BASES):  # type: ignore[misc]
    """Reports what the model logs, stops a pruned task, and checkpoints and requeues at the warning.

    A step is one validation, or one epoch where there is no validation. Outside a task it does nothing.
    """

    # picklerunner/adapters/lightning/ does the requeue, since it also handles SIGUSR1. This flag turns it on.
    requeues_at_warning = True

    def __init__(self) -> None:
        self._epoch_ends_step = False
        # The model's own on_train_epoch_end runs after ours, so what it logs is reported a moment later.
        self._logged_late: set[str] = set()
        self._logged_by_epoch_end: set[str] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"step": _step()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not take the count back.
        _step_by_task[ps.context()] = max(_step(), state_dict["step"])

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if trainer.is_last_batch:  # The epoch's training metrics are not yet averaged.
            self._epoch_ends_step = True
        else:
            self._take_step(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._logged_by_epoch_end = set(trainer.callback_metrics)
        self._epoch_ends_step = self._epoch_ends_step or not _validates(trainer)
        if self._epoch_ends_step:
            self._take_step(trainer)

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        if self._logged_by_epoch_end is not None:
            self._logged_late |= trainer.callback_metrics.keys() - self._logged_by_epoch_end
            if self._epoch_ends_step:
                self._report(trainer, self._logged_late)
        self._logged_by_epoch_end, self._epoch_ends_step = None, False

    # No epoch follows the last one, or a requeue, to report its late metrics.
    on_train_end = on_train_epoch_start

    def on_exception(self, trainer: Any, _: Any, exception: BaseException) -> None:
        if not isinstance(exception, Exception):
            self.on_train_epoch_start(trainer)

    def on_test_end(self, trainer: Any, *_: Any) -> None:
        self._report(trainer, set(trainer.callback_metrics))

    def _take_step(self, trainer: Any) -> None:
        _step_by_task[ps.context()] = _step() + 1
        self._report(trainer, trainer.callback_metrics.keys() - self._logged_late)
        if ps.context().pruned:
            trainer.should_stop = True

    def _report(self, trainer: Any, names: set[str]) -> None:
        names = names - {"step"}  # A model logs this name to set its loggers' x axis.
        logged = trainer.callback_metrics.items()
        if metrics := {name: value for name, value in logged if name in names}:
            ps.context().report(_step(), **metrics)
