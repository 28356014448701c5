"""Running external commands."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...picklerunner.dependencies import disk
from ..settings import settings
from . import forks, inherited


class Reply(NamedTuple):
    """``status`` is ``None`` if the command was cut off, in which case it may yet have had its effect."""

    status: int | None
    stdout: str
    stderr: str

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def words(self) -> str:
        """The command's output, for use in an error message."""
        return self.stderr.strip() or self.stdout.strip() or f"no output; exit status {self.status}"


class Facts(NamedTuple):
    """What we know of a host and of the user there."""

    uid: int
    user: str
    home: str
    name: str
    has_slurm: bool
    # The SBATCH_* variables.
    defaults: dict[str, str]
    # What a job that is submitted there inherits.
    environment: dict[str, str]


class Host:
    """Where Slurm's commands run. This class is this machine, and ``Connection`` is another."""

    def facts(self) -> Facts:
        import pwd  # Windows lacks it, and must still be able to import this module.

        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            user = os.environ.get("USER", "")
        defaults = {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}
        home, has_slurm = os.path.expanduser("~"), bool(shutil.which("sbatch"))
        return Facts(
            os.getuid(), user, home, os.uname().nodename, has_slurm, defaults, inherited.environment()
        )

    def look(self, questions: Sequence[Sequence[Any]]) -> list[Any]:
        """Each question is the name of a function in ``dependencies/disk.py``, and then its arguments."""
        return [getattr(disk, name)(*arguments) for name, *arguments in questions]

    def run(
        self,
        command: Sequence[str],
        *,
        without: str = "",
        adding: Mapping[str, str] | None = None,
        timeout: float | None = None,
        directory: Path | None = None,
        once: Path | None = None,
        in_background: bool = False,
    ) -> Reply:
        """Run a command in the user's environment, ``without`` the variables that match that pattern.

        It runs in ``directory`` if that exists. Over SSH it always runs in the home directory.

        ``once`` and ``in_background`` matter only over SSH, where a command is sent again if the connection
        drops. ``once`` names a file on the host that records the reply, so that the command never runs twice.
        A command ``in_background`` is not sent again.
        """
        kept = {
            name: text for name, text in inherited.environment().items() if not re.fullmatch(without, name)
        }
        directory = directory if directory and os.path.isdir(directory) else None
        return run(command, {**kept, **(adding or {})}, timeout=timeout, directory=directory)


THIS_HOST = Host()


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    stdin: str = "",
    timeout: float | None = None,
    directory: Path | None = None,
) -> Reply:
    """Run a command to its end, or to the time-out. Failure is part of the reply and is never raised."""
    pipe, timeout = subprocess.PIPE, timeout or settings.command_timeout
    try:
        # The input is a file, because a forked child could hold a pipe open and the input would never end.
        with tempfile.TemporaryFile() if stdin else open(os.devnull, "r+b") as source:
            source.write(stdin.encode())
            source.seek(0)
            # In a session of its own, Ctrl-C does not reach it, and it can be killed along with its children.
            process = forks.start_process(
                command,
                cwd=directory,
                env=environment,
                stdin=source,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
            )
    except OSError as error:
        return Reply(127, "", f"cannot run {command[0]}: {error.strerror}")
    with process:
        try:
            output = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expiry:
            said = (expiry.stderr or b"").decode(errors="replace")  # It may tell what the command waits for.
            return Reply(None, "", f"{said}{command[0]} timed out after {timeout:g} s")
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    stdout, stderr = (stream.decode(errors="replace") for stream in output)
    return Reply(process.returncode, stdout, stderr)
