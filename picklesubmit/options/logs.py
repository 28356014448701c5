"""Log names with Slurm's ``%`` patterns."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..errors import OptionError

_FIELDS = "AabJjNnrstux"
_TELL_ELEMENTS_APART = set("aJj")


class Field(NamedTuple):
    """``%3a`` is the letter ``a``, padded with zeros to three digits."""

    letter: str
    width: int = 0


LogName = tuple[str | Field, ...]


def resolve(option: str, pattern: str, working_directory: str, ranks: int, home: str | None) -> LogName:
    """An absolute name that no two elements or ranks share. ``home`` is given only for another host."""
    if pattern == os.devnull:
        return (pattern,)
    base = working_directory
    if pattern.startswith("~"):
        tilde, _, pattern = pattern.partition("/")
        base = os.path.join(base, home if home and tilde == "~" else os.path.expanduser(tilde))
    if not os.path.basename(pattern) or (home is None and os.path.isdir(os.path.join(base, pattern))):
        raise OptionError(f"{option}={pattern!r} is a folder. Expected a file name such as 'logs/%a.out'.")

    letters = {part.letter for part in _parse(option, pattern) if isinstance(part, Field)}
    stem, extension = os.path.splitext(pattern)
    if not letters & _TELL_ELEMENTS_APART:
        stem += ".%a"
    if ranks > 1 and "t" not in letters:
        stem += ".%t"
    prefix = () if os.path.isabs(pattern) else (os.path.join(base, ""),)
    return (*prefix, *_parse(option, stem + extension))


def varies_by_attempt(option: str, pattern: str) -> bool:
    return any(isinstance(part, Field) and part.letter in "NrsJ" for part in _parse(option, pattern))


def _parse(option: str, pattern: str) -> list[str | Field]:
    parts: list[str | Field] = []
    for token in re.findall(r"%[0-9]*.?|[^%]+", pattern):
        if token == "%%" or not token.startswith("%"):
            parts.append(token.removeprefix("%"))
        elif token[-1] in _FIELDS:
            parts.append(Field(token[-1], min(int(token[1:-1] or 0), 10)))
        else:
            raise OptionError(
                f"{option}={pattern!r} has the unknown pattern {token!r}. "
                f"Expected {', '.join(f'%{letter}' for letter in _FIELDS)}, or %% for a percent sign."
            )
    return parts
