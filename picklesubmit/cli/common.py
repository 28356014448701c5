"""What the commands share."""

from __future__ import annotations

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

EXIT_NEGATIVE, EXIT_ERROR, EXIT_UNFINISHED = 1, 2, 3

Folder = Annotated[Path | None, typer.Option(help="Where the sweeps are, if not in ./.picklesubmit.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Others = Annotated[list[str] | None, typer.Option("--set", metavar="OPTION=VALUE", help="Any other option.")]
Profile = Annotated[str | None, typer.Option(help="A profile of picklesubmit.toml.")]
Host = Annotated[str | None, typer.Option(help="A login node to reach over SSH.")]


def console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


def plain(text: str, style: str = "") -> Text:
    """A user's text is neither markup nor terminal codes."""
    return Text("".join(character if character.isprintable() else "?" for character in text), style)


def keywords(others: list[str] | None, **named: str | None) -> Any:
    """Options as ``submit_array`` takes them."""
    return {name: value for name, value in named.items() if value} | dict(map(_option, others or ()))


def _option(assignment: str) -> tuple[str, Any]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise typer.BadParameter("expected OPTION=VALUE, such as partition=gpu", param_hint="--set")
    with contextlib.suppress(ValueError):
        return name.replace("-", "_"), json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(value, value)
        )
    return name.replace("-", "_"), value
