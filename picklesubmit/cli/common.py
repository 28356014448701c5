"""What the commands share."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

import picklesubmit as ps

EXIT_NEGATIVE, EXIT_ERROR, EXIT_UNFINISHED = 1, 2, 3

app = typer.Typer(
    help="Look after sweeps that were submitted from Python, and look at the cluster.",
    epilog="Exit status: 0 success; 1 tasks failed, or nothing matched; 2 error; 3 tasks are unfinished.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Others = Annotated[list[str] | None, typer.Option("--set", metavar="OPTION=VALUE", help="Any other option.")]
Profile = Annotated[str | None, typer.Option(help="A profile of picklesubmit.toml.")]
Host = Annotated[str | None, typer.Option(help="A login node to reach over SSH.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"picklesubmit {ps.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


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
