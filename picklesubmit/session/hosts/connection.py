"""Another host, reached through the system's OpenSSH client. All channels share one connection."""

from __future__ import annotations

import atexit
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import SubmitError, Unreachable
from ...picklerunner.system import after_fork
from ..settings import settings
from ..store.shipping import source_of
from . import commands
from .channel import Channel
from .commands import Facts, Host, Reply
from .private_folder import private_folder

Frame = tuple[dict[str, Any], bytes]

# sshd allows a connection ten sessions by default, and the user has some of their own.
_MOST_CHANNELS = 4
_SECONDS_FOR_REPLY = 5.0
# A site may ban an address whose logins keep failing.
_SECONDS_AFTER_REFUSAL = 300.0
# ssh keeps the first value that it is given, so these come before the user's options.
_REQUIRED = (
    "BatchMode=yes",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
)
# These are required too, but ssh before 8.7 refuses them. So each is given only if ssh reports it.
_REQUIRED_IF_KNOWN = {"SessionType": "default", "StdinNull": "no", "ForkAfterAuthentication": "no"}
# For each option: the value that ssh reports if the user has not set it, and the value that we then use.
_DEFAULTS = {
    "ControlMaster": ("false", "auto"),
    "ControlPersist": ("no", "60"),
    "ConnectTimeout": ("none", "20"),
    "ServerAliveInterval": ("0", "15"),
}


class Connection(Host):
    def __init__(self, destination: str, options: Sequence[str]) -> None:
        self.destination = destination
        # The agent runs under this Python if the host has none on its PATH.
        self.python: str | None = None
        self._options = options
        self._facts: Facts | None = None
        self._idle: list[Channel] = []
        self._known_command: list[str] | None = None
        self._places = threading.BoundedSemaphore(_MOST_CHANNELS)
        self._opening = threading.Lock()
        self._has_connected = False
        # The latest failure, its time, and for how many seconds background requests then fail at once.
        self._setback: tuple[Unreachable, float, float] | None = None
        atexit.register(self.close)

    def facts(self) -> Facts:
        if self._facts is None or not self._facts.has_slurm:
            self.close()  # The user may have mended their login scripts since.
            self._facts = Facts(**self.request("describe"))
        return self._facts

    def look(self, questions: Sequence[Sequence[Any]]) -> list[Any]:
        source = source_of("picklerunner/dependencies/disk.py").decode()
        return self.request("look", source=source, questions=questions) if questions else []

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
        timeout = timeout or settings.command_timeout
        arguments: dict[str, Any] = {
            "command": command,
            "without": without,
            "adding": adding or {},
            "once": once and str(once),
        }
        try:
            return Reply(*self.request("run", in_background=in_background, timeout=timeout, **arguments))
        except SubmitError as error:
            return Reply(None, "", str(error))

    def request(
        self,
        name: str,
        /,
        *,
        upload: Callable[[], Iterable[Frame]] | None = None,
        on_frame: Callable[[dict[str, Any], bytes], None] | None = None,
        in_background: bool = False,
        **arguments: Any,
    ) -> Any:
        """Every request is safe to repeat, and is repeated for a while if the connection drops.

        A request ``in_background`` is not repeated, because its caller polls anyway. For a while after a
        failure it does not even try to connect.

        Raises:
            SubmitError: The host cannot be reached, or the agent met an error.
        """
        if in_background and self._setback and time.monotonic() < self._setback[1] + self._setback[2]:
            raise Unreachable(str(self._setback[0]))
        deadline = time.monotonic() + settings.command_timeout
        while True:
            with self._places:
                channel = None
                was_idle = False
                try:
                    channel, was_idle = self._channel()
                    answer = self._exchange(channel, {"request": name, **arguments}, upload, on_frame)
                    self._idle.append(channel)
                    channel, self._setback = None, None
                    break
                except Unreachable as error:
                    if was_idle:  # An idle agent exits after a while, so try a new channel.
                        self.close()
                        continue
                    gap = self._note_setback(error)
                    hopeless = in_background or not (error.is_temporary and self._has_connected)
                    if hopeless or time.monotonic() + gap > deadline:
                        raise
                finally:
                    if channel:
                        channel.close()
            time.sleep(gap)
        if "error" in answer:
            raise SubmitError(f"On {self.destination}: {answer['error']}")
        return answer["result"]

    def close(self) -> None:
        while channel := self._take_idle():
            channel.close()

    def reset_after_fork(self) -> None:
        """The channels still serve the parent, and its threads may have held the locks."""
        while channel := self._take_idle():
            channel.abandon()
        self._places = threading.BoundedSemaphore(_MOST_CHANNELS)
        self._opening = threading.Lock()

    def _take_idle(self) -> Channel | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _channel(self) -> tuple[Channel, bool]:
        if channel := self._take_idle():
            return channel, True
        with self._opening:  # Otherwise several ssh processes would each try to become the master.
            channel = Channel(self.destination, self._command, self.python)
        self._has_connected = True
        return channel, False

    def _exchange(
        self,
        channel: Channel,
        request: dict[str, Any],
        upload: Callable[[], Iterable[Frame]] | None,
        on_frame: Callable[[dict[str, Any], bytes], None] | None,
    ) -> dict[str, Any]:
        channel.send(request)
        if upload:
            for header, data in upload():
                channel.send(header | {"size": len(data)}, data)
            channel.send({})
        patience = request.get("timeout", settings.command_timeout) + _SECONDS_FOR_REPLY
        while True:
            header, data = channel.receive(patience)
            if on_frame is None or "name" not in header:
                return header
            on_frame(header, data)

    def _note_setback(self, error: Unreachable) -> float:
        gap = min(2 * self._setback[2], settings.poll_interval) if self._setback else 0.25
        self._setback = error, time.monotonic(), gap if error.is_temporary else _SECONDS_AFTER_REFUSAL
        return gap

    @property
    def _command(self) -> list[str]:
        """Not a ``cached_property``, whose lock before Python 3.12 a forked child could inherit."""
        self._known_command = self._known_command or self._make_command()
        return self._known_command

    def _make_command(self) -> list[str]:
        """A ControlPath of the user's is kept, since their own login may be open on it."""
        command = ["ssh", *(f"-o{option}" for option in _REQUIRED), *self._options]
        # In batch mode Debian's ssh has other defaults, which would be taken for the user's choices.
        query = ["ssh", "-oBatchMode=no", *command[1:], "-G", "--", self.destination]
        printed = commands.run(query, os.environ).stdout
        configured = dict(re.findall(r"^(\w+) (.*)$", printed, re.MULTILINE))
        ours = {
            name: value
            for name, (unset, value) in _DEFAULTS.items()
            if configured.get(name.lower(), unset) == unset
        }
        if configured.get("controlpath", "none") == "none" and (folder := private_folder()):
            ours["ControlPath"] = f"{folder}/ssh-{hashlib.sha256(printed.encode()).hexdigest()[:24]}"
        ours |= {name: value for name, value in _REQUIRED_IF_KNOWN.items() if name.lower() in configured}
        return [*command, *(f"-o{name}={value}" for name, value in ours.items())]


_connections: dict[tuple[str, ...], Connection] = {}


def _reset_after_fork() -> None:
    """Each is reset in place, because the sweeps that the child inherits still refer to it."""
    for connection in _connections.values():
        connection.reset_after_fork()


after_fork.in_every_child(_reset_after_fork)


def connection_for(options: Mapping[str, Any]) -> Connection:
    """A process has one connection for each host. Nothing is opened until it is needed."""
    host, flags = options["host"], options.get("ssh_options", ())
    key = (host, *flags)
    connection = _connections.get(key) or _connections.setdefault(key, Connection(host, flags))
    connection.python = options.get("python", connection.python)
    return connection


def host_for(options: Mapping[str, Any]) -> Host:
    return connection_for(options) if "host" in options else commands.THIS_HOST
