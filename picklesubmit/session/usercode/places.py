"""Places in the user's modules, such as ``knobs.CONFIG.rate``, and the values that they have now."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...picklerunner.modules import user_modules
from ...picklerunner.surroundings import Change
from .sources import Chain, Edit

UNKNOWN = object()


class Place(NamedTuple):
    module: str
    path: Chain

    @classmethod
    def of(cls, change: Change) -> Place:
        return cls(change.module, change.path)

    def overlaps(self, other: Place) -> bool:
        """Whether the two are the same, or one lies inside the other."""
        return self.module == other.module and self.path[: len(other.path)] == other.path[: len(self.path)]

    def __str__(self) -> str:
        return ".".join([self.module, *self.path])


def place_of(edit: Edit, targets: Mapping[str, str]) -> Place | None:
    if not edit.chain or edit.chain[0] not in targets:
        return None
    names = [*targets[edit.chain[0]].split("."), *edit.chain[1:]]
    for count in range(len(names), 0, -1):
        if (module := ".".join(names[:count])) in sys.modules:
            path = tuple(names[count:])
            # What the module has only imported, such as another module, is not its state.
            through = (value_at(Place(module, path[:n])) for n in range(1, len(path)))
            is_own = module in user_modules() and not any(isinstance(v, types.ModuleType) for v in through)
            return Place(module, path) if path and is_own else None
    return None


def value_at(place: Place) -> Any:
    return follow(sys.modules[place.module], place.path)


def follow(holder: Any, path: Sequence[str]) -> Any:
    try:
        # A class's own table has a static method as it was assigned.
        return functools.reduce(
            lambda h, n: vars(h)[n] if isinstance(h, type) else getattr(h, n), path, holder
        )
    except Exception:
        return UNKNOWN
