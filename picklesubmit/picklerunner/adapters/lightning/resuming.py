"""Finding the checkpoint that belongs to a fit, and resuming the fit from it.

A task may make several fits, and a later attempt need not make the same ones: it may skip the folds that it
has finished, or draw new trials. A fit that resumed from another's checkpoint would give a wrong result.
"""

from __future__ import annotations

import os
import pickle
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...context import context
from ...format.protocol import RunnerSettings
from ...system.shared_disk import log
from . import identity, position
from .files import count_use, file_for, was_left_earlier
from .identity import Identity
from .patches import Patch

# The key under which our checkpoints have each rank's position, pickled.
_POSITIONS = "picklesubmit_positions"
# Earlier releases have the names that we patch, but their loops go on from a checkpoint in other ways.
_OLDEST_RELEASE = (2, 6)

# The path is None for a fit that cannot be told from an earlier fit of the same attempt.
checkpoint_by_trainer: weakref.WeakKeyDictionary[Any, Path | None] = weakref.WeakKeyDictionary()
# The fits that have been called but have not yet looked for their checkpoint, each with its model's facts.
_starting: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_positions_to_save: weakref.WeakKeyDictionary[Any, list[bytes]] = weakref.WeakKeyDictionary()
_tuned_models: weakref.WeakSet[Any] = weakref.WeakSet()


def patches(package: Any, settings: RunnerSettings) -> Iterator[Patch]:
    connector_class = package.trainer.connectors.checkpoint_connector._CheckpointConnector
    select, load = connector_class._select_ckpt_path, connector_class.resume_start
    restore_modules, restore = connector_class._restore_modules_and_callbacks, connector_class.restore
    dump = connector_class.dump_checkpoint

    def note_fit(connector: Any, stage: Any, *args: Any, **kwargs: Any) -> Any:
        """This is the first thing that ``fit``, ``validate``, ``test`` and ``predict`` call."""
        trainer, model = connector.trainer, connector.trainer.lightning_module
        checkpoint_by_trainer.pop(trainer, None)
        _starting.pop(trainer, None)
        # The Tuner's searches pose as fits, and mark their callbacks so.
        if any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks):
            _tuned_models.add(model)
        elif stage == "fit":
            _starting[trainer] = list(identity.of_model(trainer, is_tuned=model in _tuned_models))
        return select(connector, stage, *args, **kwargs)

    def restore_own_first(connector: Any, path: Path | str | None = None, *args: Any, **kwargs: Any) -> None:
        """By now the data is set up, and the ranks can talk to each other."""
        trainer = connector.trainer
        if trainer in _starting:
            own, is_saved = _checkpoint_of(trainer, _starting.pop(trainer), settings)
            checkpoint_by_trainer[trainer] = own
            path = own if is_saved else path
        restore_modules(connector, path, *args, **kwargs)

    def load_checkpoint(connector: Any, path: Path | str | None = None, **kwargs: Any) -> None:
        trainer = connector.trainer
        is_own = path and path == checkpoint_by_trainer.get(trainer)
        # By default torch refuses hyperparameters that are objects, but this file is the task's own.
        if is_own and "weights_only" in kwargs:
            kwargs["weights_only"] = False
        load(connector, path, **kwargs)
        if is_own:
            warn_of_old_release(package)
            position.go_to(
                trainer, pickle.loads(connector._loaded_checkpoint[_POSITIONS][trainer.global_rank])
            )

    def restore_keeping_pending(connector: Any, *args: Any, **kwargs: Any) -> None:
        """A finder restores its own checkpoint after our weights are loaded, but before our optimiser is."""
        pending = connector._loaded_checkpoint, connector._ckpt_path
        restore(connector, *args, **kwargs)
        if pending[0]:
            connector._loaded_checkpoint, connector._ckpt_path = pending

    def dump_with_positions(connector: Any, *args: Any, **kwargs: Any) -> Any:
        positions = _positions_to_save.pop(connector.trainer, None)
        return dump(connector, *args, **kwargs) | ({_POSITIONS: positions} if positions else {})

    yield Patch(connector_class, "_select_ckpt_path", note_fit)
    yield Patch(connector_class, "_restore_modules_and_callbacks", restore_own_first)
    yield Patch(connector_class, "resume_start", load_checkpoint)
    yield Patch(connector_class, "restore", restore_keeping_pending)
    yield Patch(connector_class, "dump_checkpoint", dump_with_positions)
    # Every task would resume from an hpc_ckpt file that some other job has left in the working directory.
    yield Patch(connector_class, "_hpc_resume_path", None)


def warn_of_old_release(package: Any) -> None:
    release = sys.modules[package.__name__.partition(".")[0]].__version__
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_RELEASE:
        log(
            f"picklesubmit: with Lightning {release}, this resumed fit may not take the very steps of an "
            f"uninterrupted one. Install {'.'.join(map(str, _OLDEST_RELEASE))} or later."
        )


def save(trainer: Any, path: Path, own_position: position.Position) -> None:
    """The last checkpoint is not touched until the new one has been written."""
    _positions_to_save[trainer] = _from_each_rank(trainer, pickle.dumps(own_position))
    draft = path.with_suffix(".draft")
    trainer.save_checkpoint(draft)
    trainer.strategy.checkpoint_io.teardown()  # This waits for a plugin that saves in the background.
    if trainer.is_global_zero:
        if path.is_dir():  # Sharded strategies save a folder, which a rename cannot replace.
            trainer.strategy.remove_checkpoint(path)
        os.replace(draft, path)


def name_of_starting_fit() -> str:
    """A name for a logger, which asks for its version before the data is set up. Outside a fit it is ""."""
    for trainer, facts in _starting.items():
        if not trainer.interrupted:
            return Identity.of([*facts, *identity.of_data(trainer)]).timeless
    return ""


def _checkpoint_of(trainer: Any, of_model: list[str], settings: RunnerSettings) -> tuple[Path | None, bool]:
    """Where this fit saves, and whether an earlier attempt has done so."""
    facts = [*of_model, *identity.of_data(trainer)]
    own = _of_all_ranks(trainer, facts)
    with_weights = _of_all_ranks(trainer, [*facts, *identity.of_weights(trainer)])
    if count_use(with_weights.timeless) > 1:
        return None, False
    # Initial weights count only for a repeated fit, since unseeded weights are new in each attempt.
    own = with_weights if count_use(own.timeless) > 1 else own
    if context().attempt:
        names = (f"{own.exact}-*", f"*-{own.timeless}")
        saved = (path for name in names for path in _checkpoints(name, settings))
        if (path := trainer.strategy.broadcast(next(saved, None))) and was_left_earlier(path):
            return path, True
        if _checkpoints("*", settings):
            log(
                "picklesubmit: this fit starts afresh, as the task's checkpoint belongs to a fit with "
                "another model, other hyperparameters or other data. If it is meant to be the same, seed "
                "what is random in those, such as a split."
            )
    return file_for("ckpt", "-".join(own), settings), False


def _checkpoints(pattern: str, settings: RunnerSettings) -> list[Path]:
    path = file_for("ckpt", pattern, settings)
    return sorted(path.parent.glob(path.name))


def _of_all_ranks(trainer: Any, facts: Iterable[str]) -> Identity:
    """The ranks must agree on the checkpoint, though each may have a seed or a share of its own."""
    exact, timeless = zip(*_from_each_rank(trainer, tuple(Identity.of(facts))), strict=True)
    return Identity(identity.digest(repr(exact)), identity.digest(repr(timeless)))


def _from_each_rank(trainer: Any, value: Any) -> list[Any]:
    return [trainer.strategy.broadcast(value, src=rank) for rank in range(trainer.world_size)]
