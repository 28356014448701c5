"""Places in modules, such as ``knobs.CONFIG.rate``, and the values that they have now."""

from __future__ import annotations

import itertools
import sys
from typing import Any, NamedTuple

from ...picklerunner.script_state.changes import Change, How
from ...picklerunner.system.user_modules import Step, follow

ABSENT = object()


class Place(NamedTuple):
    module: str
    path: tuple[Step, ...]

    @classmethod
    def of(cls, change: Change) -> Place:
        return cls(change.module, change.path)

    def value(self) -> Any:
        """The value that is there now, or ``ABSENT`` if the place does not exist."""
        try:
            return follow(sys.modules[self.module], self.path)
        except Exception:
            return ABSENT

    def change(self, how: How) -> Change:
        return Change(*self, None if how == "delete" else self.value(), how)

    def inside(self, step: Step) -> Place:
        return Place(self.module, (*self.path, step))

    def with_holders(self) -> list[Place]:
        """The place, and each place that it lies inside, up to the whole module."""
        return [Place(self.module, self.path[:length]) for length in range(len(self.path), -1, -1)]

    @property
    def variable(self) -> str:
        """The place's dotted name for a message. It ends before the first key or private attribute."""
        first, *rest = self.path
        names = itertools.takewhile(lambda step: isinstance(step, str) and not step.startswith("_"), rest)
        return ".".join(map(str, [self.module, first, *names]))
