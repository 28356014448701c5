"""The ``picklesubmit`` command: a thin adapter over the library."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

import click

import picklesubmit as ps

from .._support import printable
from . import cluster, doctor, sweeps
from .common import EXIT_ERROR, EXIT_INTERRUPTED, warn


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """Keep the order in which the commands were added, which click would sort."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means that tasks have failed.
            sys.exit(EXIT_INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[*sweeps.COMMANDS, cluster.cluster, doctor.doctor],
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"max_content_width": 110},
    epilog="Exit status: 0 success; 1 tasks failed, or nothing matched; 2 error; 3 tasks are unfinished.",
)
@click.version_option(ps.__version__, message="picklesubmit %(version)s", help="Print the version.")
@click.pass_context
def app(context: click.Context) -> None:
    """Look after sweeps that were submitted from Python, and look at the cluster."""
    if context.invoked_subcommand is None:  # Releases of click differ in the status that they give here.
        print(context.get_help())
        sys.exit(EXIT_ERROR)


def main() -> None:
    warnings.showwarning = lambda message, *_: warn(str(message))
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.path.append(os.getcwd())  # A result's class may be defined in a module of this directory.
    try:
        app(prog_name="picklesubmit")
    except (ps.PickleSubmitError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(EXIT_ERROR)
