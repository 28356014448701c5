"""Changes to Lightning's classes, which work only together and so are made all or not at all."""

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
