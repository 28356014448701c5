"""Options from files: ``picklesubmit.toml`` and the user's own configuration.

defaults < user's file < project's file < user's profile < project's profile < the call
"""

from __future__ import annotations

import contextlib
import datetime
import difflib
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import OptionError, warn
from . import layers, paths
from .layers import Layer

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "picklesubmit.toml"
PROFILE_VARIABLE = "PICKLESUBMIT_PROFILE"
FROM_CALL, FROM_DEFAULTS = "call", "default"

_MOST_BYTES = 256 << 10
_DEEPEST = 32
# The parser's time and memory grow with the square of a dotted key's length, so such a key never reaches it.
_TOO_MANY_DOTS = re.compile(
    rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{_DEEPEST}}}[.=\]]"""
)


class Merged(NamedTuple):
    options: Layer
    # For each option, the name of the last layer that set it.
    sources: dict[str, str]


class _Table(NamedTuple):
    path: Path
    profile: str | None
    content: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.path} [profiles.{self.profile}]" if self.profile else str(self.path)

    def layer(self) -> Layer:
        try:
            if self.profile and "profile" in self.content:
                raise OptionError(
                    "profile cannot stand inside a profile. Put what they share in the defaults."
                )
            return layers.normalise(_keywords(self.content), false_removes=True)
        except OptionError as error:
            raise OptionError(f"{self}: {error}") from None


def merge_with_files(call: Layer) -> Merged:
    tables = list(_tables())
    chosen = [(table, table.layer()) for table in tables if table.profile is None]
    in_files = [layer["profile"] for _, layer in chosen if "profile" in layer]
    name = call.get("profile", os.environ.get(PROFILE_VARIABLE) or (in_files[-1] if in_files else None))
    stack = _stack([*chosen, *_profile(tables, name)], call)
    merged = _merge([(FROM_DEFAULTS, layers.DEFAULTS), *stack])
    merged.options.pop("profile", None)
    source = merged.sources["max_requeues"]
    options = layers.asking_for_requeues(merged.options, is_count_given=source != FROM_DEFAULTS)
    return Merged(options, merged.sources | dict.fromkeys(options.keys() - merged.options.keys(), source))


def with_profile(call: Layer) -> Layer:
    """One layer of the call and the profile that it names, for tasks that have their options already."""
    combined: Layer = {}
    if name := call.get("profile"):
        for _, layer in _stack(_profile(list(_tables()), name), {}):
            combined = layers.overlay(combined, layer)
    return layers.overlay(combined, call) | {"profile": None}


def _stack(chosen: list[tuple[_Table, Layer]], call: Layer) -> list[tuple[str, Layer]]:
    """A file's relative paths start at its folder, unless they are paths on another host."""
    hosts = [layer["host"] for layer in (*(layer for _, layer in chosen), call) if "host" in layer]
    elsewhere = bool(hosts and hosts[-1])
    anchored = [
        (str(table), layer if elsewhere else paths.anchor(layer, str(table.path.parent)))
        for table, layer in chosen
    ]
    return [*anchored, (FROM_CALL, call)]


def _merge(stack: list[tuple[str, Layer]]) -> Merged:
    options: Layer = {}
    sources: dict[str, str] = {}
    for place, (source, layer) in enumerate(stack):
        # Flags that a later list replaces must not hide the keywords below them.
        if any("sbatch_flags" in later for _, later in stack[place + 1 :]):
            layer = layers.without_flags(layer)
        options = layers.merge(options, layer)
        sources.update(dict.fromkeys(layer, source))
    return Merged(options, sources)


def _profile(tables: list[_Table], name: str | None) -> list[tuple[_Table, Layer]]:
    if name is None:
        return []
    if found := [(table, table.layer()) for table in tables if table.profile == name]:
        return found
    known = list(dict.fromkeys(table.profile for table in tables if table.profile))
    files = " or ".join(dict.fromkeys(str(table.path) for table in tables))
    origin = f"{PROFILE_VARIABLE}={name}" if name == os.environ.get(PROFILE_VARIABLE) else f"profile={name!r}"
    if not files:
        raise OptionError(f"{origin} names no profile: there is no {FILE_NAME} in or above {os.getcwd()}.")
    close = difflib.get_close_matches(name, known, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"The profiles are: {', '.join(known) or 'none'}."
    raise OptionError(f"{origin} names no [profiles.{name}] table of {files}. {advice}")


def _tables() -> Iterator[_Table]:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    own = [home / "picklesubmit" / "config.toml", home / "picklesubmit" / FILE_NAME, home / FILE_NAME]
    project = [folder / FILE_NAME for folder in (Path.cwd(), *Path.cwd().parents)]
    for candidates in (own, project):
        if path := next(filter(_is_usable, candidates), None):
            yield from _split(path, _read(path))


def _is_usable(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    if strangers := {path.stat().st_uid, path.lstat().st_uid} - {0, os.getuid()}:
        warn(f"{path} is not read: it belongs to another user (uid {min(strangers)}), and can hold commands.")
    return not strangers


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise OptionError(
            f"{path} is larger than {_MOST_BYTES >> 10} KiB. Keep only options in it, "
            "and move long commands to a script."
        )
    # Bad bytes do no harm in a comment. In a value, the option's check refuses their replacement.
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors="replace").read()
    with contextlib.suppress(RecursionError):
        if not _TOO_MANY_DOTS.search(text) and _depth(tables := _parse(path, text)) <= _DEEPEST:
            return tables
    raise OptionError(
        f"{path} nests its lists or tables more than {_DEEPEST} deep. Look for brackets that are not closed."
    )


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        raise OptionError(
            f"{path} is not valid TOML: {error}: {line.strip()[:200]!r}. "
            'Each key stands once, and text needs plain quotes, as in mem = "4G".'
        ) from None
    except ValueError:
        raise OptionError(f"{path} has a number of thousands of digits. Correct or remove it.") from None


def _split(path: Path, content: dict[str, Any]) -> Iterator[_Table]:
    defaults, profiles = content.pop("defaults", {}), content.pop("profiles", {})
    for name, value in content.items():
        if isinstance(value, dict) and name.lower() in ("default", "defaults", "profile", "profiles"):
            raise OptionError(f"{path}: [{name}] is not known. Expected [defaults] or [profiles.NAME].")
    if not isinstance(profiles, dict):
        raise OptionError(f"{path}: profiles is not a table. Expected [profiles.NAME].")
    yield _Table(path, None, content)
    for profile, table in [(None, defaults), *profiles.items()]:
        if not isinstance(table, dict):
            expected = "[defaults]" if profile is None else "[profiles.NAME]"
            raise OptionError(
                f"{path}: {profile or 'defaults'} is not a table. Put options under {expected}."
            )
        yield _Table(path, profile, table)


def _keywords(table: Mapping[str, Any]) -> dict[str, object]:
    keywords: dict[str, object] = {}
    for key, value in table.items():
        keyword = key.strip(" -").lower().replace("-", "_")
        if keyword in keywords:
            raise OptionError(f"{key} is given twice, in two spellings. Give only one.")
        if keyword == "alternatives" and isinstance(value, list | dict):
            entries = value if isinstance(value, list) else [value]
            value = [_keywords(entry) if isinstance(entry, dict) else entry for entry in entries]
        # TOML takes an unquoted 12:00:00 for a time of day.
        keywords[keyword] = value.isoformat() if type(value) in (datetime.time, datetime.date) else value
    return keywords
