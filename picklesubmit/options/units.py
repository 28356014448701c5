"""Durations and sizes, as people and Slurm write them. Fractions are always rounded up."""

from __future__ import annotations

import math
import re
from datetime import datetime
from fractions import Fraction

MINUTE, HOUR, DAY = 60, 3600, 86400

_EARLIEST_MOMENT = 1_000_000  # Slurm refuses fewer seconds since 1970.
# Python cannot read a number of thousands of digits, and no size or duration needs this many characters.
_LONGEST_TEXT = 100
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SECONDS_IN = {"d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_DURATION = (
    rf"(?:{_NUMBER} *d(?:ays?)? *)?(?:{_NUMBER} *h(?:rs?|ours?)? *)?"
    rf"(?:{_NUMBER} *m(?:ins?|inutes?)? *)?(?:{_NUMBER} *s(?:ecs?|econds?)?)?"
)
# What the fields of Slurm's own forms stand for depends on how many there are.
_SLURM_FORMS = {
    r"(\d+):(\d+)": "ms",
    r"(\d+):(\d+):(\d+)": "hms",
    r"(\d+)-(\d+)": "dh",
    r"(\d+)-(\d+):(\d+)": "dhm",
    r"(\d+)-(\d+):(\d+):(\d+)": "dhms",
}
_SIZE = re.compile(rf"{_NUMBER} *([kmgt])(?:i?b)?", re.ASCII)
_MIB_IN = {"t": Fraction(1024**2), "g": Fraction(1024), "m": Fraction(1), "k": Fraction(1, 1024)}


def parse_duration(text: str) -> int | None:
    """Seconds in ``"1d12h"`` or ``"1-12:00"``. A bare number gives None, as the caller knows its unit."""
    text = text.strip().lower()
    for pattern, units in [*_SLURM_FORMS.items(), (_DURATION, "dhms")]:
        if 0 < len(text) <= _LONGEST_TEXT and (match := re.fullmatch(pattern, text, re.ASCII)):
            amounts = zip(match.groups("0"), units, strict=True)
            return math.ceil(sum(Fraction(amount) * _SECONDS_IN[unit] for amount, unit in amounts))
    return None


def parse_size(text: str) -> int | None:
    """MiB in ``"1.5G"``. Every unit is binary, as in Slurm."""
    match = _SIZE.fullmatch(text.strip().lower()) if len(text) <= _LONGEST_TEXT else None
    return math.ceil(Fraction(match[1]) * _MIB_IN[match[2]]) if match else None


def slurm_duration(seconds: int) -> str:
    """Slurm counts limits in whole minutes; zero is no limit."""
    if seconds == 0:
        return "UNLIMITED"
    hours, minutes = divmod(-(-seconds // MINUTE), 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:00"


def slurm_moment(text: str) -> str:
    """sbatch reads a date in its own zone and takes no offset, but "uts" means the same everywhere."""
    try:
        moment = datetime.fromisoformat(re.sub("Z$", "+00:00", text))
    except ValueError:
        return text
    if moment.tzinfo is None or not re.match(r"[\d-]{10}[T ]", text):
        return text
    return f"uts{max(_EARLIEST_MOMENT, int(moment.timestamp()))}"


def human_duration(seconds: int) -> str:
    parts = []
    for unit, size in _SECONDS_IN.items():
        amount, seconds = divmod(seconds, size)
        if amount:
            parts.append(f"{amount}{unit}")
    return "".join(parts) or "0s"


def slurm_size(mebibytes: int) -> str:
    return f"{mebibytes // 1024}G" if mebibytes and mebibytes % 1024 == 0 else f"{mebibytes}M"
