"""Saving and restoring an epoch's logged metrics so far, which Lightning's checkpoint leaves out."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple


class Averages(NamedTuple):
    # By Lightning's key, the running value of each logged number, and the weight of a mean.
    numbers: dict[str, tuple[float, int]]
    # By its name in the model, the state of each of torchmetrics' metrics, and its count of updates.
    metrics: dict[str, tuple[dict[str, Any], int]]


def of(package: Any, trainer: Any) -> Averages:
    numbers = {
        key: (float(result.value), int(getattr(result, "cumulated_batch_size", 0)))
        for key, result in trainer.fit_loop.epoch_loop._results.items()
        if result.is_tensor and result.meta.on_epoch and not result.has_reset
    }
    metrics = {
        name: (package.utilities.move_data_to_device(module.metric_state, "cpu"), module.update_count)
        for name, module in trainer.lightning_module.named_modules()
        if isinstance(module, sys.modules["torchmetrics"].Metric) and module.update_count
    }
    return Averages(numbers, metrics)


def restore_metrics(package: Any, trainer: Any, saved: Averages) -> None:
    for name, (state, count) in saved.metrics.items():
        metric = trainer.lightning_module.get_submodule(name)
        for attribute, value in package.utilities.move_data_to_device(state, metric.device).items():
            setattr(metric, attribute, value)
        metric._update_count = count


def merge_numbers(trainer: Any, saved: Averages) -> None:
    """Moves saved numbers into Lightning's results, where each appears only once it has been logged again."""
    results = trainer.fit_loop.epoch_loop._results
    for key in saved.numbers.keys() & results.keys():
        result, (value, weight) = results[key], saved.numbers.pop(key)
        if result.meta.is_max_reduction or result.meta.is_min_reduction:
            result.value = result.meta.reduce_fx(result.value, result.value.new_tensor(value))
        else:
            result.value = result.value + value
        if result.meta.is_mean_reduction:
            result.cumulated_batch_size = result.cumulated_batch_size + weight
        result._computed = None
