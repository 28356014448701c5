"""submitit's ``Checkpointable``: at the warning, a callable returns the call with which it is to go on."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...context import TaskContext, has_been_warned
from ...format.protocol import RunnerSettings
from ...pickling import pickles
from ...system.shared_disk import is_there, log, retry_io

PACKAGE = "submitit"
# submitit prefers the first, for classes that use the second name for something else.
_METHODS = ("__submitit_checkpoint__", "checkpoint")


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any


def checkpoint_method(call: Call) -> Callable[[], Any] | None:
    """Bound to the call's arguments. A ``__getattr__`` that would make up such a method is not asked."""
    function, args, kwargs = call
    if function is pickles.invoke:  # An executor's task brings its own function as the first argument.
        function, *args = args
    for name in _METHODS:
        if hasattr(type(function), name) or name in getattr(function, "__dict__", ()):
            return (lambda: method(*args, **kwargs)) if callable(method := getattr(function, name)) else None
    return None


@contextlib.contextmanager
def resumed(call: Call, context: TaskContext, settings: RunnerSettings) -> Iterator[Call]:
    """Yields the last checkpointed call, or else ``call``. A warning during the block saves a checkpoint."""
    path = context.resubmission_path(settings.code_from)
    if context.attempt and retry_io(lambda: is_there(path), path):
        call = Call(*context.load_pickle(path))
    checkpoint = checkpoint_method(call)
    # As in submitit, rank 0 checkpoints for all. The others run on until its requeue ends them.
    if not (checkpoint and settings.warning_signal and settings.may_requeue) or context.rank:
        yield call
        return
    number = signal.Signals[f"SIG{settings.warning_signal}"]
    take_note: Any = signal.getsignal(number)

    def on_warning(*arguments: Any) -> None:
        take_note(*arguments)
        if PACKAGE in sys.modules:  # Without submitit, a method of that name means something else.
            signal.signal(number, take_note)
            _checkpoint_and_requeue(checkpoint, context, path)

    try:
        signal.signal(number, on_warning)
        # A wait for a subprocess would be restarted without the handler having run, unless it is interrupted.
        signal.siginterrupt(number, PACKAGE in sys.modules)
        if PACKAGE in sys.modules and has_been_warned():  # The warning came while the task was being loaded.
            context.requeue()
        yield call
    finally:
        signal.signal(number, take_note)
        signal.siginterrupt(number, False)


def _checkpoint_and_requeue(checkpoint: Callable[[], Any], context: TaskContext, path: Path) -> None:
    delayed = checkpoint()
    if type(delayed).__name__ != "DelayedSubmission":  # submitit too goes by the name, to allow for copies.
        kind = type(delayed).__name__
        log(f"picklesubmit: checkpoint() returned {kind}, not a DelayedSubmission, so the task runs on")
        return
    context.save_pickle(path, (delayed.function, delayed.args, delayed.kwargs))
    context.requeue()
