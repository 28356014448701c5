"""One ssh process that talks to an agent on the host, and advice for when it fails."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from ..._script import quote
from ...errors import Unreachable
from ..settings import settings
from ..store.shipping import source_of
from . import forks
from .agent import BLOCK

_GREETING = b"picklesubmit-agent-listens\n"
_NO_PYTHON = "picklesubmit-found-no-python"
_LONGEST_CHATTER = 2000
# What ssh may print, each with whether asking again could help, and the next step.
_DIAGNOSES = [
    (
        r"Host key verification failed|IDENTIFICATION HAS CHANGED",
        False,
        "Its host key is unknown or has changed. Check it by running `ssh {host}` in a terminal.",
    ),
    (
        r"Permission denied|Too many authentication failures",
        False,
        "The login was refused, and picklesubmit never prompts. Add your key with ssh-add. For a password "
        "or a second factor, set ControlMaster and ControlPath in your ssh config, and log in with "
        "`ssh {host}` first.",
    ),
    (_NO_PYTHON, False, "It has no Python 3 on its PATH. Pass the path of one as python=."),
    (r"Bad configuration option|open user config file|usage: ssh", False, "Mend ssh_options=."),
    (r"Could not resolve", True, "Check the host's name, your ssh config and your network."),
    (r"refused|timed out|unreachable|No route", True, "Check that the host is up, and your network or VPN."),
]


class Channel:
    """Serves one request at a time. Every read and write has a time-out."""

    def __init__(self, host: str, command: Sequence[str], python: str | None) -> None:
        self._host = host
        self._unread = bytearray()
        # This is a file, because the master connection outlives this ssh and would keep a pipe open.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            # With no terminal and no askpass, not even a jump host can prompt.
            self._process = forks.start_process(
                [*command, "--", host, "sh"],
                env={**os.environ, "SSH_ASKPASS_REQUIRE": "never", "DISPLAY": ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise Unreachable(f"Cannot run ssh: {error.strerror}. Install OpenSSH's client.", False) from None
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        os.set_blocking(self._requests.fileno(), False)
        try:
            self._start_agent(python)
        except BaseException:
            self.close()
            raise

    def send(self, header: Mapping[str, Any], data: bytes = b"") -> None:
        self._write(json.dumps(header).encode() + b"\n" + data)

    def receive(self, patience: float) -> tuple[dict[str, Any], bytes]:
        try:
            header = json.loads(self._read_until(b"\n", patience))
            size = int(header["size"])
        except (ValueError, TypeError, KeyError):
            raise self._failure("Something on it writes to the connection") from None
        while len(self._unread) < size:
            self._read_more(patience)
        return header, self._take(size)

    def close(self) -> None:
        # Do not kill the whole group: it may include the ssh to a jump host, which the master still needs.
        self._process.kill()
        self._process.wait()
        self.abandon()

    def abandon(self) -> None:
        """Close our files but leave ssh running, as a forked child must, since its parent still uses it."""
        self._process.poll()  # Otherwise Popen warns that nobody has waited for the process.
        for stream in (self._requests, self._replies, self._stderr):
            stream.close()

    def _start_agent(self, python: str | None) -> None:
        """The remote command is a bare ``sh``, which means the same to every login shell."""
        source = source_of("session/hosts/agent.py")
        boot = f"import sys; print({_GREETING.decode().strip()!r}, flush=True); "
        boot += f"exec(sys.stdin.buffer.read({len(source)}))"
        is_recent = "'import sys; sys.exit(sys.version_info < (3, 6))'"
        given = (python or "python").removeprefix("~/").replace("'", "'\\''")
        candidates = ["python3", f"'{given}'", "/usr/libexec/platform-python"]
        candidates.append("\"$(bash -l -c 'command -v python3' </dev/null 2>/dev/null | tail -n 1)\"")
        boot = quote(boot.replace("'", '"'))
        attempt = f'"$1" -c {is_recent} </dev/null >/dev/null 2>&1 && exec "$1" -I -c {boot}'
        tries = "".join(f"try {candidate}; " for candidate in candidates)
        self._write(os.fsencode(f"try() {{ {attempt}; }}; {tries}echo {_NO_PYTHON} >&2; exit\n"))
        self._read_until(_GREETING, settings.command_timeout)  # This skips what login scripts print.
        self._write(source)
        self.receive(settings.command_timeout)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._await(self._requests.fileno(), select.POLLOUT, settings.command_timeout)
            try:
                rest = rest[self._requests.write(rest) or 0 :]
            except OSError:
                raise self._failure("The connection closed") from None

    def _read_until(self, ending: bytes, patience: float) -> bytes:
        searched = 0
        while (place := self._unread.find(ending, searched)) < 0:
            searched = max(0, len(self._unread) - len(ending))
            self._read_more(patience)
        return self._take(place + len(ending))

    def _read_more(self, patience: float) -> None:
        self._await(self._replies.fileno(), select.POLLIN, patience)
        if not (data := self._replies.read(BLOCK)):
            raise self._failure("The connection closed")
        self._unread += data

    def _take(self, size: int) -> bytes:
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken

    def _await(self, descriptor: int, event: int, patience: float) -> None:
        poll = select.poll()
        poll.register(descriptor, event)
        if not poll.poll(patience * 1000):
            raise self._failure(
                f"It gave no answer for {patience:g} s, perhaps because a login script waits for input"
            )

    def _failure(self, what: str) -> Unreachable:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)  # Give ssh time to print why it failed.
        self._stderr.seek(0)
        stderr = self._stderr.read().decode(errors="replace")[-_LONGEST_CHATTER:]
        fitting = (
            (is_temporary, text) for pattern, is_temporary, text in _DIAGNOSES if re.search(pattern, stderr)
        )
        is_temporary, advice = next(fitting, (True, f"{what}. Try `ssh {{host}} true` in a terminal."))
        said = "".join(
            f"    {line}\n" for line in stderr.replace(_NO_PYTHON, "").splitlines() if line.strip()
        )
        return Unreachable(
            f"Cannot reach {self._host} over SSH.\n{said}{advice.replace('{host}', self._host)}", is_temporary
        )
