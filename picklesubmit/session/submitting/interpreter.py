"""Keeping the submitter's Python usable after the submitter has ended."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from ...picklerunner.format.layout import SweepFolder


def lasting_executable(sweep: SweepFolder) -> str:
    """``uv run --with`` makes an environment for one run, of a few files. The sweep keeps a copy of it."""
    prefix = Path(sys.prefix)
    settings = prefix / "pyvenv.cfg"
    if not (prefix.name.startswith(".tmp") and settings.exists() and b"\nuv = " in settings.read_bytes()):
        return sys.executable
    copy = sweep.runner(f"python{prefix.name}").path
    if not copy.exists():
        draft = copy.with_name(f".{os.urandom(4).hex()}")

        def scripts(folder: str, names: list[str]) -> list[str]:
            """Console scripts are left out, since their first lines name the environment that uv deletes."""
            return [name for name in names if Path(folder) == prefix / "bin" and name[:6] != "python"]

        shutil.copytree(prefix, draft, symlinks=True, ignore=scripts, copy_function=_link_or_copy)
        draft.rename(copy)
    return str(copy / "bin" / Path(sys.executable).name)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
