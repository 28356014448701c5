"""Which of the user's files a task has used, as far as that is known."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ...picklerunner.format.layout import original_of
from ...picklerunner.format.records import Record

_WORD = re.compile(r"\w+")
_FILE_NAME = re.compile(r"(?<![\w.-])[\w.-]+\.\w+")
_COMMENT = re.compile(r"(?m)(?:^|\s)# .*$")


class Usage(NamedTuple):
    imported: frozenset[str] = frozenset()
    # The task may have imported more, unseen: in a child process, or in an attempt that was killed.
    is_partial: bool = False
    # The runner has recorded which data files Python opened.
    has_recorded_reads: bool = False

    @staticmethod
    @functools.lru_cache(64)
    def of(outcomes: tuple[Record, ...], is_partial: bool, has_recorded_reads: bool) -> Usage:
        facts = [record.facts for record in outcomes]
        imported = frozenset(path for told in facts for path in told.get("imported", ()))
        return Usage(imported, is_partial or any(told.get("children") for told in facts), has_recorded_reads)

    def among(self, files: Collection[str], texts: Iterable[str]) -> set[str]:
        """The files that may have had a part in a result. ``texts`` are the strings in the stored calls.

        Code can be run without an import, as by ``runpy`` or another Python. So a file also counts if those
        strings or a used file mention its name, and so do the modules that it mentions in turn. The same
        goes for data files, which compiled code can read unseen.
        """
        imported = {os.path.realpath(original_of(path)) for path in self.imported}
        code = {path for path in files if path.endswith(".py")}
        unused = {path for path in code if os.path.realpath(path) not in imported}
        unused |= set(files) - code if self.has_recorded_reads else set()
        unread = [(text, self.is_partial) for text in ("\n".join(texts), *map(_text, code - unused))]
        while unread and unused:
            text, may_import = unread.pop()
            names = {*_FILE_NAME.findall(text), *(_WORD.findall(text) if may_import else ())}
            named = {path for path in unused if not names.isdisjoint(_names_of(path))}
            unused -= named
            unread += [(_text(path), True) for path in named & code]
        return set(files) - unused


def _names_of(path: str) -> tuple[str, ...]:
    folder, name = os.path.split(path)
    if not name.endswith(".py"):
        return (name,)
    return (os.path.basename(folder),) if name in ("__init__.py", "__main__.py") else (name, name[:-3])


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        return _COMMENT.sub("", Path(path).read_text("utf-8", "replace"))
    return ""
