"""Recognising an object's caches, which a fingerprint leaves out. In doubt, an attribute is not a cache."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

_NAME = re.compile(r"_(\w*_)?(cache|memo)")


def is_cache(name: object, value: object) -> bool:
    """A private mapping, or None, named like ``_cache``. A setting such as ``_use_cache=True`` is not."""
    is_table = value is None or isinstance(value, Mapping)
    return is_table and isinstance(name, str) and _NAME.fullmatch(name) is not None


def in_use(name: object, value: object, container: object) -> object:
    """For a public ``defaultdict`` cache, the entries that the container mentions. Other values pass as is.

    OmegaConf caches the time at which a config was composed, which matters only if it has a ``${now:...}``.
    """
    if container is None or not isinstance(value, defaultdict) or not _NAME.fullmatch(f"_{name}"):
        return value
    text = repr(container) if value else ""
    return {key: entry for key, entry in value.items() if entry and f"{key}:" in text}


def filled_properties(owner: object, state: Mapping[Any, Any]) -> list[str]:
    return [
        name
        for cls in type(owner).__mro__[:-1]
        for name in vars(cls).keys() & state.keys()
        if isinstance(vars(cls)[name], functools.cached_property)
    ]


def computed_again(owner: object, names: Iterable[str]) -> dict[str, Any]:
    """Compute the cached properties again, on a copy of their owner. A property that fails is left out."""
    values = {}
    with contextlib.suppress(Exception):
        if (twin := copy.copy(owner)) is owner or vars(twin) is vars(owner):
            return {}
        for name in names:
            vars(twin).pop(name, None)
        for name in names:
            with contextlib.suppress(Exception):
                values[name] = getattr(twin, name)
    return values
