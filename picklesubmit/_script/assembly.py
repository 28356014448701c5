"""Joining values and the .sh files of this package into one script that needs no other file."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Sequence
from pathlib import PurePath

from .quoting import quote

# In bash, True is "yes", False and None are empty, a record is its line, and a sequence is an array.
Value = bool | int | str | bytes | PurePath | Sequence[int | str | PurePath] | None

# These shellcheck rules mistake a `$`, `~`, backslash or typographic quote in the user's text for an error.
_QUOTED_TEXT_CHECKS = "SC1003,SC1111,SC1112,SC2016,SC2026,SC2088,SC2089,SC2090,SC2123,SC2140"


class Script:
    """The values of all parts come first, in one block, and then the parts in the order they were added."""

    def __init__(self, *comments: str, directives: Sequence[str] = (), prefix: str = "") -> None:
        """``prefix`` goes before the name of each variable. Without one, the user's own are saved first."""
        comments = (*comments, f"shellcheck disable={_QUOTED_TEXT_CHECKS}")
        head = "\n".join(["#!/usr/bin/env bash", *(f"# {comment}" for comment in comments), *directives])
        self._opening = [head] if prefix else [head, _read("batch/inherited_variables.sh")]
        self._prefix = prefix
        self._assignments: list[str] = []
        self._parts: list[str] = []

    def define(self, **values: Value) -> None:
        self._assignments += [f"{self._prefix}{name}={_literal(value)}" for name, value in values.items()]

    def include(self, file: str, /, **values: Value) -> None:
        self.define(**values)
        self._parts.append(_read(file))

    def add_lines(self, lines: Sequence[str]) -> None:
        self._parts.append("\n".join(lines))

    def text(self) -> str:
        return "\n\n".join(filter(None, [*self._opening, "\n".join(self._assignments), *self._parts])) + "\n"


@functools.cache
def _read(file: str) -> str:
    """It may lie in runner.zip, since tasks and keepers submit from there."""
    content = pkgutil.get_data(__package__, file)
    assert content is not None
    return content.decode().strip()


def _literal(value: Value) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else "''"
    if isinstance(value, bytes):
        return quote(value.decode().strip())
    if isinstance(value, int | str | PurePath):
        return quote(str(value))
    words = (quote(str(item)) for item in value)
    # In an array, shellcheck takes a bare comma or equals sign for a mistake.
    return "({})".format(" ".join(word if word.endswith("'") else f"'{word}'" for word in words))
