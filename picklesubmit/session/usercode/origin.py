"""Who has submitted, from where and from which commit. Whatever may be a secret is left out."""

from __future__ import annotations

import contextlib
import getpass
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from ...options import layers
from . import git

HIDDEN = "***"

_SECONDS_FOR_GIT = 10
# "key" and "auth" count only as words of their own, or "monkey" would name a secret.
_SECRET_NAME = (
    r"(?:(?:passw(?:or)?d|passphrase|secret|credential)[\w.-]{0,40}"
    r"|(?:token|(?:api|access|private|(?<![a-z]))key|(?<![a-z])(?:auth|authorization))(?:_?\d+)?)"
)
_NAMES_A_SECRET = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
# In a script's argument, all that follows the "=" is the value. In shell text, a value ends as a word does.
_SECRET_ARGUMENT = re.compile(rf"^([\w.+-]{{0,100}}?{_SECRET_NAME}=).*", re.IGNORECASE | re.DOTALL)
_BEFORE_A_SECRET = (
    rf"""{_SECRET_NAME}["']?\s*[=:]\s*(?:(?:Bearer|Basic|token)\s+)?""",
    rf"(?<!\S)-[\w-]{{0,60}}?{_SECRET_NAME}\s+",
    r"\b(?:Bearer|login)\s+",
    r"\bexport\s+\w+=",
)
_SECRET_IN_TEXT = re.compile(
    rf"""({"|".join(_BEFORE_A_SECRET)})(?:"[^"]*"|'[^']*'|[^\s&;]+)""", re.IGNORECASE
)
_USER_IN_ADDRESS = re.compile(r"(?<=://)(?:[^/\s:]*:\S*|[^/\s]*)@")
_SHORTEST_SECRET = 8


def capture(command_line: list[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """``command_line`` is the script's ``sys.argv``."""
    user, directory = str(os.getuid()), None
    with contextlib.suppress(KeyError, OSError):  # A container may not know the user.
        user = getpass.getuser()
    with contextlib.suppress(FileNotFoundError):
        directory = os.getcwd()
    script = getattr(sys.modules.get("__main__"), "__file__", None) if command_line != [""] else None
    places = [os.path.dirname(os.path.abspath(script))] if script and directory else []
    repository = next(filter(None, map(git.repository_of, filter(None, [*places, directory]))), None)
    return {
        "user": user,
        "host": os.uname().nodename,
        "directory": directory,
        "command": _arguments_without_secrets(command_line) if command_line != [""] else None,
        "git": _commit_of(repository) if repository else None,
        "options": options_without_secrets(layers.readable(dict(options))),
    }


def options_without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    variables = (
        {"environment": dict.fromkeys(options["environment"], HIDDEN)} if "environment" in options else {}
    )
    return {name: without_secrets(value) for name, value in options.items()} | variables


def without_secrets(value: Any) -> Any:
    """Hides what follows a name such as ``--api-key``, a URL's login, and a secret variable's value."""
    if isinstance(value, Mapping):
        return options_without_secrets(value)
    if isinstance(value, list | tuple):
        return [_word(previous, word) for previous, word in itertools.pairwise([None, *value])]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if len(secret) >= _SHORTEST_SECRET and secret in value and _NAMES_A_SECRET.search(name):
            value = value.replace(secret, HIDDEN)
    return _SECRET_IN_TEXT.sub(rf"\1{HIDDEN}", _USER_IN_ADDRESS.sub("", value))


def _word(previous: object, word: object) -> Any:
    follows_a_flag = (
        isinstance(previous, str) and previous.startswith("-") and _NAMES_A_SECRET.search(previous)
    )
    return HIDDEN if follows_a_flag else without_secrets(word)


def _arguments_without_secrets(command_line: list[str]) -> Any:
    return without_secrets([_SECRET_ARGUMENT.sub(rf"\1{HIDDEN}", word) for word in command_line])


def _commit_of(repository: str) -> dict[str, Any]:
    """A fact is None if git does not tell it."""

    def ask(*words: str) -> str | None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            reply = git.run(repository, *words, timeout=_SECONDS_FOR_GIT)
            return None if reply.returncode else reply.stdout.decode(errors="replace").strip()
        return None

    changes = ask("status", "--porcelain", "--untracked-files=no")
    return {
        "repository": repository,
        "commit": ask("rev-parse", "--verify", "--quiet", "HEAD"),
        "dirty": None if changes is None else bool(changes),
        "remote": without_secrets(ask("config", "--get", "remote.origin.url")),
    }
