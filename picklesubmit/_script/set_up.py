"""The user's variables and set-up commands, which helper.sh and keeper.sh run in their own shell."""

from __future__ import annotations

import re

from ..options.request import Request
from .assembly import Script
from .quoting import quote

# A sourced file may activate an environment too.
_MAY_ACTIVATE = re.compile(r"conda|mamba|(?<![^\s;&|({])(source|\.)\s")


def add_environment(script: Script, request: Request) -> None:
    script.add_lines([f"export {name}={quote(value)}" for name, value in request.environment])


def add_commands(script: Script, request: Request) -> None:
    """They stay at top level. A function would hide their failures, and a loop would catch a ``break``."""
    may_activate = any(map(_MAY_ACTIVATE.search, request.setup_commands))
    if may_activate:
        script.include("rank/conda.sh")
    for command in request.setup_commands:
        script.add_lines([f"picklesubmit_command={quote(command)}", 'eval "$picklesubmit_command"'])
    if may_activate:
        script.include("rank/conda_end.sh")
