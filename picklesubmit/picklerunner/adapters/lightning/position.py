"""Saving a rank's place in its training data, so that a resumed fit goes on with the batch that was due.

Lightning restores only the count of batches. So we note the generators' states as each epoch begins, and a
resumed fit begins that epoch again from them and passes over the batches that it has had.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import averages, generators
from .averages import Averages
from .generators import States
from .patches import Patch


class _Pass(NamedTuple):
    """One pass over the loaders. They draw as their iterator is made, and again for its first batch."""

    at_iter: States
    # Persistent workers draw their seed only when they start.
    had_workers: bool
    at_first_batch: States | None = None


class Position(NamedTuple):
    # This is None between two epochs.
    current_pass: _Pass | None
    batches: int
    states: States
    of_stateful_loaders: list[Any]
    last_reload: float
    validation_has_workers: bool
    averages: Averages


_pass_by_fetcher: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
_destinations: weakref.WeakKeyDictionary[Any, Position] = weakref.WeakKeyDictionary()
_unmerged: weakref.WeakKeyDictionary[Any, Averages] = weakref.WeakKeyDictionary()


def of(package: Any, trainer: Any, *, is_mid_epoch: bool) -> Position:
    loop = trainer.fit_loop
    fetcher, combined = loop._data_fetcher, loop._combined_loader
    so_far = averages.of(package, trainer)
    if is_mid_epoch and trainer in _unmerged:
        so_far.numbers.update(_unmerged[trainer].numbers)
    return Position(
        _pass_by_fetcher[fetcher] if is_mid_epoch else None,
        # From a stream without a length, Lightning has fetched one batch ahead.
        fetcher.fetched - len(getattr(fetcher, "batches", ())),
        generators.get(package, combined.flattened),
        combined._state_dicts(),
        loop._last_train_dl_reload_epoch,
        _has_workers(loop.epoch_loop.val_loop._combined_loader),
        so_far,
    )


def go_to(trainer: Any, position: Position) -> None:
    """Sets the position from which the fit goes on, once its loop starts."""
    _destinations[trainer] = position
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")


def after_batch(trainer: Any) -> None:
    if trainer in _unmerged:
        averages.merge_numbers(trainer, _unmerged[trainer])


def patches(package: Any) -> Iterator[Patch]:
    fetcher_class = package.loops.fetchers._DataFetcher
    fit_class, epoch_class = package.loops.fit_loop._FitLoop, package.loops._TrainingEpochLoop
    make_iterator, start_epoch, start_batches = (
        fetcher_class.__iter__,
        fit_class.on_advance_start,
        epoch_class.on_run_start,
    )
    # The functions that we only call are looked up too, as nothing may be patched if one is missing.
    _ = package.utilities.seed._collect_rng_states, package.utilities.seed._set_rng_states

    def note_and_make_iterator(fetcher: Any) -> Any:
        combined = fetcher.combined_loader
        states = generators.get(package, combined.flattened)
        _pass_by_fetcher[fetcher] = _Pass(states, _has_workers(combined))
        return make_iterator(fetcher)

    def start_epoch_as_due(loop: Any) -> None:
        _unmerged.pop(loop.trainer, None)
        if position := _destination(loop.trainer):
            _restore_loops(package, loop.trainer, position)
        start_epoch(loop)

    def start_batches_as_due(loop: Any, fetcher: Any) -> None:
        start_batches(loop, fetcher)
        if position := _destination(loop.trainer):
            del _destinations[loop.trainer]
            if position.current_pass:
                _restore_epoch(package, loop.trainer, position, position.current_pass)
                return
        states = generators.get(package, fetcher.combined_loader.flattened)
        _pass_by_fetcher[fetcher] = _pass_by_fetcher[fetcher]._replace(at_first_batch=states)

    yield Patch(fetcher_class, "__iter__", note_and_make_iterator)
    yield Patch(fit_class, "on_advance_start", start_epoch_as_due)
    yield Patch(epoch_class, "on_run_start", start_batches_as_due)


def _destination(trainer: Any) -> Position | None:
    """A finder callback runs the loops for its trial steps while our checkpoint is still being restored."""
    return None if trainer._checkpoint_connector._loaded_checkpoint else _destinations.get(trainer)


def _restore_loops(package: Any, trainer: Any, position: Position) -> None:
    loop = trainer.fit_loop
    loop._last_train_dl_reload_epoch = position.last_reload
    if position.validation_has_workers:
        for loader in getattr(loop.epoch_loop.val_loop._combined_loader, "flattened", ()):
            iter(loader)
    averages.restore_metrics(package, trainer, position.averages)
    if not position.current_pass:
        # Lightning would keep an iterator that it made before the sampler knew the epoch. With max_steps,
        # it would also go on with the epoch that has ended.
        loop._restarting = loop._resuming_from_checkpoint = loop.epoch_loop.restarting = False
        loop._combined_loader._load_state_dicts(position.of_stateful_loaders)
        generators.put(package, loop._combined_loader.flattened, position.states)


def _restore_epoch(package: Any, trainer: Any, position: Position, begun: _Pass) -> None:
    loop = trainer.fit_loop
    fetcher, combined = loop._data_fetcher, loop._combined_loader
    if position.of_stateful_loaders:  # Lightning has given every rank the state of rank 0.
        combined._load_state_dicts(position.of_stateful_loaders)
        iter(fetcher)
        fetcher.fetched += position.batches
    else:
        if not begun.had_workers:
            combined.reset()
        generators.put(package, combined.flattened, begun.at_iter)
        with _skipping_indices(fetcher, position.batches - 1) as skipped:
            iter(fetcher)
        fetcher.fetched += skipped
        generators.put(package, combined.flattened, begun.at_first_batch or begun.at_iter)
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        for _ in range(position.batches - skipped):
            next(batches, None)
    _pass_by_fetcher[fetcher] = begun
    generators.put(package, combined.flattened, position.states)
    _unmerged[trainer] = position.averages
    loop._restarting = False  # Or a scheduler that follows a metric would miss this epoch's step.


class _Skipping:
    """A batch sampler without its first batches."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self.count = sampler, count

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self.count, None)


@contextlib.contextmanager
def _skipping_indices(fetcher: Any, count: int) -> Iterator[int]:
    """Lets an iterator that is made in the block skip batches unread, if it can. Yields how many it skips.

    Reading them again could take as long as training on them did, and the fit would never get further.
    """
    data = sys.modules["torch.utils.data"]
    loader, *others = fetcher.combined_loader.flattened
    is_plain = getattr(type(loader), "__iter__", None) is data.DataLoader.__iter__
    is_indexed = is_plain and not isinstance(loader.dataset, data.IterableDataset)
    if others or not is_indexed or hasattr(fetcher, "iterator_wrapper"):
        yield 0
        return
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    attributes = vars(loader)
    if loader._iterator is not None:  # Persistent workers keep their iterator, which keeps the sampler.
        attributes, name = vars(loader._iterator), "_index_sampler"
    usual = attributes[name]
    attributes[name] = skipping = _Skipping(usual, count)
    try:
        yield count
    finally:
        attributes[name], skipping.count = usual, 0


def _has_workers(combined: Any) -> bool:
    """Whether persistent workers are running."""
    return any(
        getattr(loader, "_iterator", None) is not None for loader in getattr(combined, "flattened", ())
    )
