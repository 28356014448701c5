"""Recording dependencies in joblib's workers, which are new Pythons that know nothing of the task."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..format.layout import SweepFolder
from . import hooks
from .recorder import Recorder

MODULE = "joblib.externals.loky.process_executor"


def adapt(recorder: Recorder, module: ModuleType) -> None:
    submit = module.ProcessPoolExecutor.submit

    @functools.wraps(submit)
    def submit_with_recording(executor: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not recorder.is_recording or os.environ.get("LOKY_PICKLER", "cloudpickle") != "cloudpickle":
            return submit(executor, fn, *args, **kwargs)
        return submit(executor, _recording(recorder.address(), fn), *args, **kwargs)

    module.ProcessPoolExecutor.submit = submit_with_recording


def _recording(address: tuple[Any, ...], fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        """This travels by value, because the worker may find another release of this package first."""
        try:
            from picklesubmit.picklerunner.dependencies.loky import recorder_in_worker
        except ImportError:
            return fn(*args, **kwargs)
        recorder = recorder_in_worker(*address)
        try:
            return fn(*args, **kwargs)
        finally:
            recorder.end_task()

    return call


def recorder_in_worker(path: str, sweep: str, working_directory: str, task: int, start: int) -> Recorder:
    """A worker outlasts a packed task, and makes many calls for each."""
    recorder = _installed(path, sweep, working_directory)
    if (recorder.log.task, recorder.log.start) != (task, start):
        recorder.begin_task(task, start)
    recorder.is_recording = True
    return recorder


@functools.cache
def _installed(path: str, sweep: str, working_directory: str) -> Recorder:
    recorder = Recorder(Path(path), SweepFolder(Path(sweep)), working_directory)
    hooks.install(recorder)
    return recorder
