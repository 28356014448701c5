"""Giving a task the script's ``sys.argv``, and recording for a resume whether the task reads it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType

from ..system import callers
from . import entries, recorder

# These libraries read sys.argv on the user's behalf. Others only log it.
_PARSERS = ("argparse", "optparse", "click", "typer", "fire", "absl", "docopt", "jsonargparse", "omegaconf")


def set_argv(arguments: Sequence[str]) -> None:
    """Reads are seen through ``sys.__getattr__``, because YAML and others refuse a subclass of list."""
    argv = list(arguments)

    def get_missing_attribute(name: str) -> list[str]:
        if name != "argv":
            raise AttributeError(f"module 'sys' has no attribute {name!r}")
        if recorder.current and recorder.current.is_recording and _is_for_user(sys._getframe(1)):
            recorder.current.read_variable(entries.COMMAND_LINE)
        return argv

    vars(sys).pop("argv", None)
    vars(sys)["__getattr__"] = get_missing_attribute


def _is_for_user(reader: FrameType) -> bool:
    module = str(reader.f_globals.get("__name__"))
    if module.partition(".")[0] not in _PARSERS:
        return callers.owner_of(reader) is callers.Owner.USER
    # What a module parses with argparse on import is compared by the values that it has parsed.
    user = next((f for f in callers.stack(reader) if callers.owner_of(f) is callers.Owner.USER), None)
    return not (module == "argparse" and user and user.f_code.co_name == "<module>")
