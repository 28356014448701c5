"""Run a function over a list of arguments as a Slurm job array."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from . import joblib as joblib
    from . import lightning as lightning
    from ._executor import Executor as Executor
    from ._group import Role as Role
    from ._group import role as role
    from ._group import submit_group as submit_group
    from ._plan import Plan as Plan
    from ._plan import plan as plan
    from ._submit import SubmitOutput as SubmitOutput
    from ._submit import submit_array as submit_array
    from ._submit import to_array_batch_script as to_array_batch_script
    from .errors import OptionError as OptionError
    from .errors import PickleSubmitError as PickleSubmitError
    from .errors import PickleSubmitWarning as PickleSubmitWarning
    from .errors import SerializationError as SerializationError
    from .errors import SetupFailed as SetupFailed
    from .errors import SubmitError as SubmitError
    from .errors import TaskCancelled as TaskCancelled
    from .errors import TaskCrashed as TaskCrashed
    from .errors import TaskError as TaskError
    from .errors import TaskLost as TaskLost
    from .errors import TaskOutOfMemory as TaskOutOfMemory
    from .errors import TaskPreempted as TaskPreempted
    from .errors import TaskTimedOut as TaskTimedOut
    from .options.keywords import SlurmJobKwargs as SlurmJobKwargs
    from .options.pruning import ASHA as ASHA
    from .picklerunner.context import Context as Context
    from .picklerunner.context import context as context
    from .session.catalog import load as load
    from .session.catalog import sweeps as sweeps
    from .session.cost.usage import Usage as Usage
    from .session.items import call as call
    from .session.items import grid as grid
    from .session.report import FailureGroup as FailureGroup
    from .session.searching.search import search as search
    from .session.settings import settings as settings
    from .session.state import State as State
    from .session.sweep import Sweep as Sweep
    from .session.task import Task as Task
else:
    # Names load on first use, so that a worker never pays for the client.
    _NAMES_BY_MODULE = {
        "_executor": "Executor",
        "_group": "Role role submit_group",
        "_plan": "Plan plan",
        "_submit": "SubmitOutput submit_array to_array_batch_script",
        "errors": "OptionError PickleSubmitError PickleSubmitWarning SerializationError SetupFailed "
        "SubmitError TaskCancelled TaskCrashed TaskError TaskLost TaskOutOfMemory TaskPreempted TaskTimedOut",
        "options.keywords": "SlurmJobKwargs",
        "options.pruning": "ASHA",
        "picklerunner.context": "Context context",
        "session.catalog": "load sweeps",
        "session.cost.usage": "Usage",
        "session.items": "call grid",
        "session.report": "FailureGroup",
        "session.searching.search": "search",
        "session.settings": "settings",
        "session.state": "State",
        "session.sweep": "Sweep",
        "session.task": "Task",
    }
    _MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name in ("joblib", "lightning"):
            return import_module(f".{name}", __name__)
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
