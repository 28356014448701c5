"""Saying what a pickle needed when it failed to load."""

from __future__ import annotations

import sys
import traceback
import types

from ..system.user_modules import is_third_party

_NEEDED = "_picklesubmit_needed"


def note_missing(error: BaseException, module: str, name: str) -> None:
    """The unpickler's own error does not say which name it was looking for."""
    vars(error)[_NEEDED] = module, name


def locate(error: BaseException, payload: str) -> dict[str, str]:
    """The fact ``where``, which begins with ``payload``; and ``library``, if a library lacks a name."""
    module, name = vars(error).get(_NEEDED, (None, None))
    needed = f"{module}.{name}" if name else class_that_raised(error)
    facts = {"where": f"{payload}, while loading {needed}" if needed else payload}
    lacking = _module_that_lacks(error) or module
    if lacking and _is_library(package := lacking.partition(".")[0]):
        facts["library"] = package
    return facts


def class_that_raised(error: BaseException) -> str | None:
    """The class of the first method that the unpickler has called, such as a ``__setstate__``."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_ours = str(frame.f_globals.get("__name__")).startswith("picklesubmit.")
        if not is_ours and frame.f_code.co_name.startswith("__") and "self" in frame.f_locals:
            return type(frame.f_locals["self"]).__qualname__
    return None


def _module_that_lacks(error: BaseException) -> str | None:
    if isinstance(error, ImportError):
        return error.name
    owner = getattr(error, "obj", None) if isinstance(error, AttributeError) else None
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    return owner.__module__ if isinstance(owner, type) else None


def _is_library(package: str) -> bool:
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return is_third_party(place)
