"""The errors and the warning that picklesubmit raises, and the error for an extra that is not installed."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

# What our own code may need to know of an error, so that it never has to read the message.
Reason = Literal[
    "array-too-large", "folder-not-shared", "no-fitting-python", "refused", "submit-limit", "time-too-long"
]
E = TypeVar("E", bound="PickleSubmitError")


class PickleSubmitError(Exception):
    """Base of our own errors. A task's own exception is raised as itself instead."""

    _reason: Reason | None = None

    def _because(self: E, reason: Reason | None) -> E:
        self._reason = reason
        return self


class OptionError(PickleSubmitError, ValueError):
    """An option or an argument is not acceptable. Nothing was written or queued."""


class SerializationError(PickleSubmitError):
    """A function, argument, value or exception could not be pickled or loaded."""


class SubmitError(PickleSubmitError):
    """The tasks could not be queued, or never were."""


class TaskError(PickleSubmitError):
    """A task ended without a value or an exception of its own.

    Attributes:
        index: The task's place in its sweep.
        job_id: Its ``ARRAYID_INDEX``, or ``None`` if it was never queued.
        log: The path of the log to read, or ``None`` if it never started.
    """

    index: int | None = None
    job_id: str | None = None
    log: Path | None = None


class SetupFailed(TaskError):
    """The function never ran: a set-up command, the interpreter or an import failed."""


class TaskCrashed(TaskError):
    """The task's process exited or was killed before the function returned."""


class TaskOutOfMemory(TaskError):
    """The task was killed for using more memory than it was given."""


class TaskTimedOut(TaskError):
    """The task reached its time limit."""


class TaskPreempted(TaskError):
    """The task made way for another job and was not requeued."""


class TaskCancelled(TaskError):
    """The task was cancelled."""


class TaskLost(TaskError):
    """The task's job is gone, and no whole outcome was stored."""


class RemoteTraceback(Exception):
    """The ``__cause__`` of a task's exception: where it was raised, as text."""


class PickleSubmitWarning(UserWarning):
    """Something that is allowed but is probably not what was meant."""


# The next errors are not public. They stand here because a task that submits can store them in a pickle.


class FolderUnreadable(PickleSubmitError):
    """The file system has been failing for a while. The tasks go on."""


class MaybeQueued(SubmitError):
    """Slurm may hold jobs of this submission, so its files must stay."""


class Undiscoverable(SubmitError):
    """Slurm did not tell what it has."""


class Unreachable(SubmitError):
    """The connection could not be made, or it broke."""

    def __init__(self, message: str, is_temporary: bool = True) -> None:
        super().__init__(message)
        self.is_temporary = is_temporary


class Diverged(SubmitError):
    """The far side has a submission of its own, which must be neither overwritten nor removed."""


class NewerFormat(PickleSubmitError):
    """A later release wrote the sweep, with something that this one cannot do without."""


class TooFewNodes(OptionError):
    """The roles of a group cannot each have nodes of their own."""

    rivals: Sequence[str] = ()


class NoFit(OptionError):
    """The request can never run as it stands."""


_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("collected", default=None)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Unlike ``warnings.catch_warnings``, it leaves other threads and other people's warnings alone."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def warn(message: str) -> None:
    """Warn at the user's line, however deep in the package the cause was found."""
    if (messages := _collected.get()) is not None:
        messages.append(message)
        return
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PickleSubmitWarning, stacklevel=level)


def require(module: str, extra: str, feature: str) -> Any:
    """Imports a library that only some features need."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"{feature} needs {package}, from picklesubmit's {extra!r} extra. Run: pip install {package}"
        ) from error
