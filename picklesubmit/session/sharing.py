"""Pickling a submission's function and calls so that a large object which they share is stored once.

A pickle that comes out small is kept as it is. When a large one has objects in common with an earlier large
one, those that are large themselves move to shared.rec, and every pickle refers to them there. A reference
can point at any object inside a shared one, so two arguments that share a part still do on the node.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..picklerunner import pickling, records
from ..picklerunner.layout import SubmissionFolder
from ..picklerunner.pickling import Reference
from ..picklerunner.records import Chunks

_LARGE = 4096
# The identity of these means nothing, and a reference to one would load a shared object for no reason.
_NEVER_REFERRED_TO = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, types.CodeType, enum.Enum),
    *(int, float, type(None)),
)
_IMMUTABLE = (str, bytes, tuple, frozenset)


class Sharing:
    def __init__(self, folder: SubmissionFolder) -> None:
        self._folder = folder
        # By id. Holding the objects keeps the ids from being reused.
        self._shared: dict[int, tuple[Reference, object]] = {}
        self._in_large_pickles: set[int] = set()
        self._too_small: set[int] = set()
        self._offset = 0

    def dump_all(
        self, values: Sequence[object], on_error: Callable[[int, Exception], Exception]
    ) -> Iterator[Chunks]:
        """A pickle for each value, in order. ``on_error`` is given the place of one that has none."""
        small: list[bytes | None] = []
        for place, value in enumerate(values):
            try:
                small.append(self._first_pass(value))
            except OSError as error:
                raise (
                    error if error.filename == str(self._folder.shared) else on_error(place, error)
                ) from None
            except Exception as error:
                raise on_error(place, error) from error
        for value, pickled in zip(values, small, strict=True):
            # Pickled again, since a later value may have turned out to share its objects.
            yield [pickled] if pickled else self._pickler().dump_chunks(value)

    def _pickler(self, refer: Callable[[object], Reference | None] | None = None) -> pickling.Pickler:
        refer = refer or (self._reference if self._shared else None)
        return pickling.ReferringPickler(refer) if refer else pickling.Pickler()

    def _reference(self, obj: object) -> Reference | None:
        known = self._shared.get(id(obj))
        return known[0] if known else None

    def _first_pass(self, value: object) -> bytes | None:
        pickler = self._pickler()
        chunks = pickler.dump_chunks(value)
        if records.size_of(chunks) >= _LARGE:
            # The pickler keeps its temporary objects alive, so none that is made from here on has their ids.
            parts = pickler.memo.copy().keys()
            if common := (parts & self._in_large_pickles) - self._too_small:
                chunks = self._pickler(lambda obj: self._share_if_large(obj, common)).dump_chunks(value)
            if records.size_of(chunks) >= _LARGE:
                self._in_large_pickles |= parts
                return None
        return b"".join(chunks)

    def _share_if_large(self, obj: object, common: set[int]) -> Reference | None:
        if id(obj) in common and id(obj) not in self._shared and not isinstance(obj, _NEVER_REFERRED_TO):
            common.discard(id(obj))
            pickler = self._pickler()
            chunks = pickler.dump_chunks(obj)
            memo = pickler.memo.copy()
            if records.size_of(chunks) >= _LARGE and id(obj) in memo:
                self._store(obj, chunks, memo)
            else:
                self._too_small.add(id(obj))
                common.difference_update(memo)
        return self._reference(obj)

    def _store(self, root: object, chunks: Chunks, memo: dict[int, tuple[int, Any]]) -> None:
        for key, (place, part) in memo.items():
            if part is root or _has_identity(part):
                self._shared[key] = (int(self._folder.path.name), self._offset, place), part
        encoded = records.encode("shared", 0, chunks)
        records.append(self._folder.shared, encoded)
        self._offset += records.size_of(encoded)


def _has_identity(obj: object) -> bool:
    if isinstance(obj, _IMMUTABLE):
        return len(obj) >= _LARGE
    return not isinstance(obj, _NEVER_REFERRED_TO) and not type(obj).__module__.startswith("numpy.dtype")
