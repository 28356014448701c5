"""Recording the files that torch, h5py and polars open in compiled code, which raises no audit event."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..system.callers import THE_USER
from ..usercode import frozen
from .recorder import Recorder

# For each call: the position and the keyword of its path, and what it does with the file.
_READS, _WRITES, _BY_MODE = "reads", "writes", "by mode"
_POLARS_FORMATS = ("csv", "parquet", "ipc", "ndjson")
CALLS: dict[str, dict[str, tuple[int, str, str]]] = {
    "torch": {"save": (1, "f", _WRITES)},
    "h5py": {"File.__init__": (1, "name", _BY_MODE)},
    "polars": {
        **{f"{verb}_{kind}": (0, "source", _READS) for verb in ("read", "scan") for kind in _POLARS_FORMATS},
        **{f"DataFrame.write_{kind}": (1, "file", _WRITES) for kind in _POLARS_FORMATS},
        **{f"LazyFrame.sink_{kind}": (1, "path", _WRITES) for kind in _POLARS_FORMATS},
    },
}


def adapt(recorder: Recorder, library: ModuleType) -> None:
    for name, call in CALLS[library.__name__].items():
        holder_name, _, attribute = name.rpartition(".")
        holder = operator.attrgetter(holder_name)(library) if holder_name else library
        if original := getattr(holder, attribute, None):  # Not every release has every call.
            setattr(holder, attribute, wrapper := _wrapped(recorder, original, *call))
            # Pickle looks a function up in the module that defines it, so the wrapper goes there too.
            if getattr(home := sys.modules.get(original.__module__), attribute, None) is original:
                setattr(home, attribute, wrapper)


def _wrapped(recorder: Recorder, original: Callable[..., Any], position: int, keyword: str, use: str) -> Any:
    files = recorder.files

    def record(path: str, mode: object) -> None:
        if use == _WRITES or (use == _BY_MODE and mode in ("w", "w-", "x")):
            files.write(path, THE_USER)
        elif use == _BY_MODE and mode != "r":
            files.name(path, THE_USER)
        elif "*" in path or os.path.isdir(path):
            files.read_matching(os.path.join(path, "**") if os.path.isdir(path) else path)
        elif "://" not in path:
            files.read(path, THE_USER)

    @functools.wraps(original)
    def record_and_call(*args: Any, **kwargs: Any) -> Any:
        given = args[position] if len(args) > position else kwargs.get(keyword)
        mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")
        is_read = use == _READS or (use == _BY_MODE and mode == "r")
        if (actual := frozen.path_for(given, is_read=is_read)) is not given:
            if len(args) > position:
                args = *args[:position], actual, *args[position + 1 :]
            else:
                kwargs[keyword] = actual
            given = actual
        for path in (given if isinstance(given, list | tuple) else [given]) if recorder.is_recording else ():
            if isinstance(path, str | os.PathLike):
                # The call itself is about to say what is wrong.
                with contextlib.suppress(ValueError, OSError):
                    record(os.path.expanduser(os.fsdecode(path)), mode)
        return original(*args, **kwargs)

    return record_and_call
