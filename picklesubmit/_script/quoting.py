"""Keeping users' text as text, for bash and for sbatch."""

from __future__ import annotations

import re
import shlex

from ..options.sbatch_flags import Flag

# Control characters but tab and newline, and the bytes of a file name that is not UTF-8.
_UNPRINTABLE = r"[\x00-\x08\x0b-\x1f\x7f\udc80-\udcff]"
_SHELL_KEYWORDS = {"do", "done", "elif", "else", "esac", "fi", "then"}


def quote(text: str) -> str:
    """``text`` as one word for bash."""
    if "'" not in text and not re.search(_UNPRINTABLE, text):
        return f"'{text}'" if text in _SHELL_KEYWORDS else shlex.quote(text)
    text = re.sub(r"['\\]", r"\\\g<0>", text)
    text = re.sub(_UNPRINTABLE, lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)
    return f"$'{text}'"


def directive(flag: Flag) -> str:
    """sbatch has quoting rules of its own, in which a backslash escapes even between single quotes."""
    if flag.value is None or re.fullmatch(r"[\w@%+=:,./-]+", flag.value, re.ASCII):
        return f"#SBATCH {flag}"
    escaped = re.sub(r'[\\"]', r"\\\g<0>", flag.value)
    return f'#SBATCH --{flag.name}="{escaped}"'
