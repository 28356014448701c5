"""Finding file paths in a task's arguments and code, since compiled code and programs open files unseen."""

from __future__ import annotations

import gc
import itertools
import os
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from ..system.callers import is_users
from ..system.user_modules import namespace_of

# Settings lie near the top of an argument, and what lies deeper is data.
MOST_OBJECTS = 2000
_LONGEST_PATH = 1000
_FEW_TEXTS = 50
_LIKE_A_PATH = re.compile(r"^\S*/|\.[A-Za-z]\w*$")
_SHELL_WORD = re.compile(r"""(>\s*["']?)?([^\s=<>|;&'"()]+)""")
_NUMBERS = frozenset({int, float, bool, complex, type(None)})
_SEQUENCES = (list, tuple, set, frozenset)
_OPAQUE = (
    bytes,
    bytearray,
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.FrameType,
)


def files_in_arguments(arguments: Sequence[object]) -> list[str]:
    """An argument that is itself a path counts even if there is no such file yet."""
    if _NUMBERS.issuperset(map(type, arguments)):
        return []
    own = (os.fspath(value) for value in arguments if isinstance(value, str | PurePath))
    missing = [path for path in _as_paths(filter(_LIKE_A_PATH.search, own)) if not os.path.exists(path)]
    return missing + _files_among(_texts(arguments, _parts_of_data))


def files_in_code(function: object) -> list[str]:
    """The files named by the constants and globals of the user's code that the function leads to."""
    search = _CodeSearch()
    texts = _texts([function], search.parts_of)
    while wanted := search.take_wanted_values():
        texts += _texts(wanted, search.parts_of)
    return _files_among(texts)


def words_of_command(text: str) -> tuple[list[str], list[str]]:
    """The words of shell text that may name an input, and those that output is redirected to."""
    matches = _SHELL_WORD.findall(text)
    return [word for redirection, word in matches if not redirection], [
        word for redirection, word in matches if redirection
    ]


def _texts(values: Iterable[object], parts_of: Callable[[Any], Iterable[object]]) -> list[str]:
    waiting, texts = deque(values), []
    seen: dict[int, object] = {}
    while waiting and len(seen) < MOST_OBJECTS:
        if type(value := waiting.popleft()) in _NUMBERS or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), str | PurePath):
            texts.append(os.fspath(value))  # type: ignore[call-overload]
        elif len(waiting) < MOST_OBJECTS:
            waiting.extend(itertools.islice(parts_of(value), MOST_OBJECTS))
    return texts


def _files_among(texts: list[str]) -> list[str]:
    """Each look-up asks the file server, so among many texts only those that look like paths get one."""
    likely = texts if len(texts) <= _FEW_TEXTS else filter(_LIKE_A_PATH.search, texts)
    return list(filter(os.path.isfile, _as_paths(likely)))


def _as_paths(texts: Iterable[str]) -> Iterator[str]:
    possible = (text for text in dict.fromkeys(texts) if len(text) < _LONGEST_PATH and "\0" not in text)
    return (os.path.expanduser(text) for text in possible if "://" not in text)


def _parts_of_data(value: Any) -> Iterable[object]:
    """No method of the value is called, as that could have any effect."""
    if type(value) in _SEQUENCES:
        return value  # type: ignore[no-any-return]
    if type(value) is dict:
        return itertools.chain.from_iterable(value.items())
    return () if issubclass(type(value), _OPAQUE) else gc.get_referents(value)


class _CodeSearch:
    """In a dict, an object or a module, the search follows only the entries whose names the code spells out.

    A script's settings also hold paths that the function never looks at, such as that of the final table.
    """

    def __init__(self) -> None:
        self._names: set[object] = {"__call__", "__init__"}
        self._namespaces: dict[int, Any] = {}
        self._taken: set[tuple[int, object]] = set()

    def parts_of(self, value: Any) -> Iterable[object]:
        kind: Any = type(value)
        if kind is types.FunctionType:
            is_searched = is_users(value.__globals__.get("__name__"), value.__code__.co_filename)
            return self._parts_of_function(value) if is_searched else ()
        if kind is dict:
            self._namespaces[id(value)] = value
            return ()
        if issubclass(kind, type | types.ModuleType):
            if _is_users_definition(value):
                self._namespaces[id(value)] = value
            return value.__bases__ if issubclass(kind, type) else ()
        if _is_users_definition(kind) or kind.__module__ in ("argparse", "types"):
            self._namespaces[id(value)] = value
            return [kind, *(part for part in gc.get_referents(value) if callable(part))]
        return _parts_of_data(value)

    def take_wanted_values(self) -> list[object]:
        wanted = []
        for key, holder in self._namespaces.items() if len(self._taken) < MOST_OBJECTS else ():
            entries = holder if type(holder) is dict else getattr(holder, "__dict__", {})
            for name in self._names:
                if name in entries and (key, name) not in self._taken:
                    self._taken.add((key, name))
                    wanted.append(entries[name])
        return wanted

    def _parts_of_function(self, function: types.FunctionType) -> list[object]:
        parts: list[object] = [function.__defaults__, function.__kwdefaults__, function.__closure__]
        codes = [function.__code__]
        for code in codes:
            codes += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
            self._names.update(code.co_names, (text for text in code.co_consts if type(text) is str))
            parts += (constant for constant in code.co_consts if type(constant) in (str, tuple))
            parts += (function.__globals__.get(name) for name in code.co_names)
        return parts


def _is_users_definition(value: Any) -> bool:
    """``value`` is a class or a module."""
    namespace = namespace_of(sys.modules.get(value.__module__) if isinstance(value, type) else value)
    return is_users(namespace.get("__name__"), namespace.get("__file__"))
