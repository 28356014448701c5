"""The commands that look at single tasks and their arguments: ``tasks``, ``plot`` and ``debug``."""

from __future__ import annotations

import itertools
import json
import os
import reprlib
import sys
import traceback
from pathlib import Path
from typing import Literal

import click

import picklesubmit as ps

from .._support import printable, require, surroundings_of, task_details, task_listing, tasks_in
from .common import (
    ABOUT_NAME,
    EXIT_NEGATIVE,
    folder_option,
    json_option,
    name_argument,
    print_brief,
    task_named,
    trust_option,
)
from .json_values import for_json


@click.command(epilog=ABOUT_NAME)
@name_argument
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice([state.value for state in ps.State]),
    help="Only the tasks in this state. May be repeated.",
)
@folder_option
@trust_option
@json_option
def tasks(name: str, states: tuple[str, ...], folder: Path | None, trust: bool, as_json: bool) -> None:
    """List the tasks, with the arguments that vary and the latest metrics."""
    sweep = ps.load(name, folder=folder, trust=trust)
    indices = tasks_in(sweep, states or [state.value for state in ps.State])
    if as_json:
        print(json.dumps(list(map(for_json, task_details(sweep, indices))), indent=2))
    elif indices:
        print_brief(task_listing(sweep, indices))
    else:
        print(f"No task is {' or '.join(states)}." if states else "The sweep has no tasks.")
    sys.exit(0 if indices else EXIT_NEGATIVE)


@click.command(epilog=f"{ABOUT_NAME} Without METRIC and --by, the picture shows each task's time and memory.")
@name_argument
@click.argument("metric", required=False)
@click.option("--by", multiple=True, help="Plot the metric against this argument. May be repeated.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Whether lower or higher is better.")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The file, whose ending gives its format. The default is a new PNG file here.",
)
@folder_option
@trust_option
@json_option
def plot(
    name: str,
    metric: str | None,
    by: tuple[str, ...],
    mode: Literal["min", "max"] | None,
    output: Path | None,
    folder: Path | None,
    trust: bool,
    as_json: bool,
) -> None:
    """Write a picture of a metric's curves, or of the metric against arguments."""
    sweep = ps.load(name, folder=folder, trust=trust)
    try:
        require("matplotlib", "plot", "plot").use("agg")  # A login node may have no display, or a slow one.
    except ModuleNotFoundError as error:
        raise ps.OptionError(str(error)) from None
    figure = sweep.plot(metric, mode, by=by or None)
    output = output or _unused_path(sweep.folder.name)
    if (form := output.suffix[1:].lower()) not in (forms := figure.canvas.get_supported_filetypes()):
        raise click.BadParameter(
            f"expected a name that ends in one of: {', '.join(forms)}", param_hint="--output"
        )
    figure.savefig(output, format=form, dpi=150)
    print(json.dumps({"path": str(output)}) if as_json else printable(f"Wrote {output}"))


@click.command(epilog=ABOUT_NAME)
@name_argument
@click.argument("index")
@folder_option
@trust_option
def debug(name: str, index: str, folder: Path | None, trust: bool) -> None:
    """Make one task's call here, and open pdb where it raises. Nothing is stored."""
    import bdb
    import pdb

    task = task_named(ps.load(name, folder=folder, trust=trust), index)
    directory, import_path = surroundings_of(task)
    sys.path += import_path
    if directory and os.path.isdir(directory):  # It may be gone, as for a copy of the sweep.
        os.chdir(directory)
    try:
        value = task.debug()
    except bdb.BdbQuit:  # The user has left a breakpoint with "q".
        sys.exit(EXIT_NEGATIVE)
    except SystemExit as stop:  # From Python 3.14 on, "q" exits too, so pdb must not open again.
        print(printable(f"The call has exited with {stop.code!r}."), file=sys.stderr)
        sys.exit(EXIT_NEGATIVE)
    except (ps.OptionError, ps.SerializationError):
        raise
    except Exception as error:
        print(printable(traceback.format_exc().rstrip()), file=sys.stderr)
        pdb.post_mortem(error.__traceback__)
        sys.exit(EXIT_NEGATIVE)
    print(printable(f"The task returned {reprlib.repr(value)}"))


def _unused_path(stem: str) -> Path:
    paths = (Path(f"{stem}-{number}.png" if number > 1 else f"{stem}.png") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
