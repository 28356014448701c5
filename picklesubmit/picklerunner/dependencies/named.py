"""The files that a call names. Compiled code, as in h5py or polars, opens them where no hook can see it."""

from __future__ import annotations

import gc
import itertools
import os
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from ..modules import namespace_of
from .callers import is_users

# Settings lie near the top of an argument, and what lies deeper is data.
MOST_OBJECTS = 2000
_LONGEST_PATH = 1000
_FEW_TEXTS = 50
_LIKE_A_PATH = re.compile(r"^\S*/|\.[A-Za-z]\w*$")
_SHELL_WORD = re.compile(r"""(>\s*["']?)?([^\s=<>|;&'"()]+)""")
_NUMBERS = frozenset({int, float, bool, complex, type(None)})
_OPAQUE = (bytes, bytearray, types.ModuleType, types.BuiltinFunctionType, types.FrameType)


def files_in(values: Iterable[object], *, with_code: bool) -> list[str]:
    """``with_code`` also searches the user's functions that the values lead to, with their globals."""
    waiting = deque(value for value in values if type(value) not in _NUMBERS)
    texts: dict[str, None] = {}
    seen: dict[int, object] = {}
    while waiting and len(seen) < MOST_OBJECTS:
        if id(value := waiting.popleft()) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), str | PurePath):
            texts[os.fspath(value)] = None  # type: ignore[call-overload]
        elif len(waiting) < MOST_OBJECTS:
            parts = itertools.islice(_parts_of(value, with_code), MOST_OBJECTS)
            waiting.extend(part for part in parts if type(part) not in _NUMBERS)
    # Each look-up asks the file server, so among many texts only those that look like paths get one.
    likely = texts if len(texts) <= _FEW_TEXTS else filter(_LIKE_A_PATH.search, texts)
    paths = (os.path.expanduser(text) for text in likely if len(text) < _LONGEST_PATH)
    return list(filter(os.path.isfile, paths))


def words_of_command(text: str) -> tuple[list[str], list[str]]:
    """The words of shell text that may name an input, and those that output is redirected to."""
    matches = _SHELL_WORD.findall(text)
    return [word for sign, word in matches if not sign], [word for sign, word in matches if sign]


def _parts_of(value: Any, with_code: bool) -> Iterable[object]:
    """No method of the value is called, as that could have any effect."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return value  # type: ignore[no-any-return]
    if kind is dict:
        return itertools.chain.from_iterable(value.items())
    if kind is types.FunctionType:
        is_searched = with_code and is_users(value.__globals__.get("__name__"), value.__code__.co_filename)
        return _parts_of_function(value) if is_searched else ()
    if issubclass(kind, type):
        file = namespace_of(sys.modules.get(value.__module__)).get("__file__")
        is_searched = with_code and is_users(value.__module__, file)
        return [*vars(value).values(), *value.__bases__] if is_searched else ()
    return () if issubclass(kind, _OPAQUE) else gc.get_referents(value)


def _parts_of_function(function: types.FunctionType) -> Iterator[object]:
    yield from (function.__defaults__, function.__kwdefaults__, function.__closure__)
    codes, names = [function.__code__], set[str]()
    for code in codes:
        names.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                codes.append(constant)
            else:
                yield constant
    for name in names & function.__globals__.keys():
        yield (value := function.__globals__[name])
        namespace = namespace_of(value)
        if is_users(namespace.get("__name__"), namespace.get("__file__")):
            yield from (namespace[attribute] for attribute in names & namespace.keys())
