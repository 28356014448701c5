"""Text for messages: what came from a task or a folder, made safe to print, and counts of tasks."""

from __future__ import annotations

import re

# Control characters other than tab and newline, with which a terminal can be given commands.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells each control character out, as Python would in a string's repr."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))


def count_of_tasks(count: int) -> str:
    return f"{count:,} task{'' if count == 1 else 's'}"
