"""Keeping an import on the node from emptying a file, such as a log, that the script has begun to fill."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Collection, Iterator
from typing import IO, Any


@contextlib.contextmanager
def sparing(paths: Collection[str]) -> Iterator[None]:
    """Drops what the block writes to these files, such as a header. A file left open then appends."""
    real_open, spared = io.open, set(filter(os.path.exists, paths))
    opened: list[tuple[IO[Any], str]] = []

    def open_or_spare(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_emptied = "w" in mode and "+" not in mode and not isinstance(file, int)
        if is_emptied and (path := os.path.abspath(os.fsdecode(file))) in spared:
            opened.append((real_open(os.devnull, mode, *args, **kwargs), path))
            return opened[-1][0]
        return real_open(file, mode, *args, **kwargs)

    usual, builtins.open, io.open = builtins.open, open_or_spare, open_or_spare
    try:
        yield
    finally:
        builtins.open, io.open = usual, real_open
        spared.clear()  # A module may have kept our function.
        for file, path in opened:
            if not file.closed:
                file.flush()
                with real_open(path, "ab") as end:
                    os.dup2(end.fileno(), file.fileno(), inheritable=False)
