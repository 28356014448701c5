"""The ``picklesubmit`` command: a thin adapter over the library."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Annotated

import typer

import picklesubmit as ps

from . import cluster, doctor, sweeps
from .common import EXIT_ERROR

app = typer.Typer(
    help="Look after sweeps that were submitted from Python, and look at the cluster.",
    epilog="Exit status: 0 success; 1 tasks failed, or nothing matched; 2 error; 3 tasks are unfinished.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command("list")(sweeps.list_sweeps)
for command in (sweeps.status, sweeps.logs, sweeps.cancel, sweeps.retry, sweeps.export, sweeps.clean):
    app.command()(command)
app.command()(cluster.cluster)
app.command()(doctor.doctor)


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


def main() -> None:
    warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.path.append(os.getcwd())  # Results may be of classes from the modules here.
    try:
        app()
    except (ps.PickleSubmitError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_ERROR)
