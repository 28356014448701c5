"""Single values, as sinfo, scontrol and sacctmgr print them."""

from __future__ import annotations

import re

from ...options import units


def names(text: str) -> list[str]:
    return [name for name in text.strip().split(",") if name not in ("", "(null)", "N/A")]


def count(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def amounts(text: str) -> dict[str, int]:
    """``cpu=4,mem=2G``, with sizes in MiB."""
    found = {
        name: int(amount) if amount.isdecimal() else units.parse_size(amount)
        for name, amount in re.findall(r"([\w/:.-]+)=([^,]+)", text)
    }
    return {name: amount for name, amount in found.items() if amount is not None}


def pairs(line: str) -> dict[str, str]:
    """``Key=Value Key=Value``"""
    return dict(re.findall(r"(?:^| )(\w+)=(\S*)", line))
