"""Applying patches to Lightning's classes. They work only together, so either all are applied or none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple


class Patch(NamedTuple):
    owner: Any
    name: str
    value: object


def apply(patches: Iterable[Patch]) -> None:
    """Raises AttributeError, with nothing changed, if this release of Lightning lacks one of the names."""
    complete = list(patches)
    for owner, name, _ in complete:
        getattr(owner, name)
    for owner, name, value in complete:
        setattr(owner, name, value)
