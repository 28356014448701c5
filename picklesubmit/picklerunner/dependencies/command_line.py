"""A ``sys.argv`` that records when the user's code reads it, so that a resume knows whether it counts."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import callers, entries, recorder

# These read it for the user. Other libraries only log it.
_PARSERS = ("argparse", "optparse", "click", "typer", "fire", "absl", "docopt", "jsonargparse", "omegaconf")


def _recording(method: Callable[..., Any]) -> Any:
    def read(self: list[str], *arguments: object) -> Any:
        is_script_name = method is list.__getitem__ and arguments == (0,)
        if recorder.current and recorder.current.is_recording and not is_script_name and _is_for_user():
            recorder.current.read_variable(entries.COMMAND_LINE)
        return method(self, *arguments)

    return read


def _is_for_user() -> bool:
    reader = sys._getframe(2)
    if str(reader.f_globals.get("__name__")).partition(".")[0] not in _PARSERS:
        return callers.owner_of(reader) is callers.Owner.USER
    # What a module parses with argparse on import is compared by the values that it has parsed.
    user = next((f for f in callers.stack(reader) if callers.owner_of(f) is callers.Owner.USER), None)
    return not (user and user.f_code.co_name == "<module>" and reader.f_globals["__name__"] == "argparse")


class CommandLine(list[str]):
    __getitem__ = _recording(list.__getitem__)
    __iter__ = _recording(list.__iter__)
    __len__ = _recording(list.__len__)
    __contains__ = _recording(list.__contains__)
    copy = _recording(list.copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list.copy(self),)
