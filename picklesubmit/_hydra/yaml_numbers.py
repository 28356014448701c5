"""Numbers that YAML reads in another base: ``30:00`` is 1800 to it, and ``0123`` is 83.

A config keeps no trace of the spelling, so the only way to learn it is to watch the files being read.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import yaml  # type: ignore[import-untyped]

_INTEGER = "tag:yaml.org,2002:int"


@contextlib.contextmanager
def watched(*, as_text: bool) -> Iterator[list[str]]:
    """Collects those that the block reads. With ``as_text``, they are read as if they were quoted."""
    found: list[str] = []
    usual = yaml.SafeLoader.yaml_constructors[_INTEGER]

    def construct(loader: Any, node: Any) -> Any:
        if is_in_other_base := re.match(r"0\d|.*:", node.value):
            found.append(node.value)
        return node.value if as_text and is_in_other_base else usual(loader, node)

    yaml.SafeLoader.add_constructor(_INTEGER, construct)
    try:
        yield found
    finally:
        yaml.SafeLoader.add_constructor(_INTEGER, usual)
