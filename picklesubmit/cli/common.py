"""What the commands share."""

from __future__ import annotations

import contextlib
import json
import re
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import picklesubmit as ps

from .._support import Brief, printable

EXIT_NEGATIVE, EXIT_ERROR, EXIT_UNFINISHED, EXIT_INTERRUPTED = 1, 2, 3, 130

folder_option = click.option(
    "--folder", type=click.Path(path_type=Path), help="Where the sweeps are, if not in ./.picklesubmit."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
set_option = click.option("--set", "others", multiple=True, metavar="OPTION=VALUE", help="Any other option.")
profile_option = click.option("--profile", help="A profile of picklesubmit.toml.")
host_option = click.option("--host", help="A login node to reach over SSH.")

ABOUT_NAME = "NAME is a sweep's name, which gives its newest sweep, or its folder."


def complete_name(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    """Bash inserts a completion without quoting it, so only names that need no quotes are offered."""
    with warnings.catch_warnings(), contextlib.suppress(ps.PickleSubmitError, OSError):
        warnings.simplefilter("ignore")
        names = {sweep.name for sweep in ps.sweeps(context.params.get("folder"))}
        return sorted(name for name in names if name.startswith(start) and re.fullmatch(r"\w[\w.+-]*", name))
    return []


name_argument = click.argument("name", shell_complete=complete_name)
trust_option = click.option(
    "--trust", is_flag=True, help="Open a sweep that another user could have written."
)


def task_named(sweep: ps.Sweep[Any], index: str) -> ps.Task[Any]:
    try:
        return sweep[int(index) if re.fullmatch(r"-?[0-9]+", index) else index]
    except LookupError as error:
        raise ps.OptionError(error.args[0]) from None


def console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


def plain(text: str, style: str = "") -> Text:
    """One line of text that neither rich nor the terminal will take for a command."""
    return Text(printable(text).replace("\n", "\\n"), style)


def print_table(headings: Iterable[str | Text], rows: Iterable[Iterable[Text]]) -> None:
    table = Table(*map(Column, headings), box=None, pad_edge=False)
    table.columns[-1].overflow = "fold"
    for row in rows:
        table.add_row(*row)
    console().print(table)


def print_brief(brief: Brief) -> None:
    print_table(map(plain, brief.headings), (map(plain, row) for row in brief.rows))
    if brief.caption:
        console().print(plain(brief.caption, "dim"))


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def keywords(others: Iterable[str], **named: str | None) -> Any:
    """Turn the named flags and each ``--set`` into keywords for ``submit_array``."""
    return {name: value for name, value in named.items() if value} | dict(map(_option, others))


def _option(assignment: str) -> tuple[str, Any]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise click.BadParameter("expected OPTION=VALUE, such as partition=gpu", param_hint="--set")
    with contextlib.suppress(ValueError):
        return name.replace("-", "_"), json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(value, value)
        )
    return name.replace("-", "_"), value
