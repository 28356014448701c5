"""Pickling a submission's function and calls so that what they share is stored once.

The function goes to shared.rec, and so does each large object that two calls have in common. Other pickles
refer to them there. A reference can point at any object inside a shared one, so an argument that is also a
global of the function, or a part of another argument, is still the same object on the node.
"""

from __future__ import annotations

import enum
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...picklerunner import events, pickling, records
from ...picklerunner.cloudpickle_internals import share_namespaces
from ...picklerunner.layout import SubmissionFolder
from ...picklerunner.pickling import WHOLE, Reference
from ...picklerunner.records import Chunks

_LARGE = 4096
# A call with fewer scalars than this has nothing worth sharing.
_FEW = 20
# These are found by name or have no identity, and a reference would load a shared object for no reason.
_NEVER_REFERRED_TO = (type, types.FunctionType, types.ModuleType, types.CodeType, types.CellType, enum.Enum)
_IMMUTABLE = (str, bytes, tuple, frozenset)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Memo = dict[int, tuple[int, Any]]


class Sharing:
    def __init__(self, folder: SubmissionFolder) -> None:
        # These two are as for ``Pickler``.
        self.source_files: set[str] = set()
        self.names: set[str] = set()
        # The ids of the random generators that several tasks get copies of.
        self.common_generators: set[int] = set()
        self._generators: dict[int, object] = {}
        self._generators_of_call: dict[int, object] = {}
        self._folder = folder
        # The keys are ids. Holding the objects keeps the ids from being reused.
        self._shared: dict[int, tuple[Reference, object]] = {}
        self._in_large_pickles: set[int] = set()
        self._too_small: set[int] = set()
        # cloudpickle's stand-ins for the namespaces of scripts.
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._offset = 0

    def dump_all(
        self, function: object, calls: Sequence[Arguments], on_error: Callable[[int, Exception], Exception]
    ) -> Iterator[Chunks]:
        """Pickles the function, then each call. ``on_error`` gets the position of the one that fails."""
        small: list[bytes | None] = []
        try:
            small.append(self._share_function(function))
            small.extend(map(self._first_pass, calls))
        except Exception as error:
            if isinstance(error, OSError) and error.filename == str(self._folder.shared):
                raise
            raise on_error(len(small), error) from error
        for value, pickled in zip((function, *calls), small, strict=True):
            # A large one is pickled again, since a later call may have turned out to share its objects.
            yield [pickled] if pickled else self.dump(value)

    def dump(self, value: object) -> Chunks:
        """A pickle that refers to what is shared so far."""
        return self._dump(value)[0]

    def _pickler(self, refer: Callable[[object], Reference | None] | None = None) -> pickling.Pickler:
        pickler = pickling.ReferringPickler(refer) if refer else pickling.Pickler()
        pickler.source_files, pickler.names = self.source_files, self.names
        pickler.generators = self._generators_of_call
        share_namespaces(pickler, self._namespaces)
        return pickler

    def _reference(self, obj: object) -> Reference | None:
        known = self._shared.get(id(obj))
        return known[0] if known else None

    def _dump(self, value: object) -> tuple[Chunks, Memo]:
        """The memo keeps temporary objects alive, so none that is made while it is held has their ids."""
        pickler = self._pickler(self._reference)
        return pickler.dump_chunks(value), pickler.memo.copy()

    def _share_function(self, function: object) -> bytes:
        pickler = self._pickler()
        chunks = pickler.dump_chunks(function)
        self.common_generators.update(self._generators_of_call)
        self._generators |= self._generators_of_call
        # Every task loads the function anyway, so its definitions and namespace are free to refer to.
        self._store(
            function,
            chunks,
            pickler.memo.copy(),
            lambda part: id(part) in pickler.by_value or _has_identity(part),
        )
        return b"".join(self.dump(function))

    def _first_pass(self, call: Arguments) -> bytes | None:
        args, kwargs = call
        if len(args) + len(kwargs) < _FEW and pickling.are_scalars((*args, *kwargs, *kwargs.values())):
            return pickle.dumps(call, 5)
        self._generators_of_call.clear()
        chunks, memo = self._dump(call)
        self.common_generators |= self._generators_of_call.keys() & self._generators.keys()
        self._generators |= self._generators_of_call
        if records.size_of(chunks) >= _LARGE and (
            common := (memo.keys() & self._in_large_pickles) - self._too_small
        ):
            self._pickler(lambda obj: self._share_if_large(obj, common)).dump_chunks(call)
            # It is pickled again, as that walk may have met a part before the whole that it belongs to.
            chunks, memo = self._dump(call)
        if records.size_of(chunks) < _LARGE:
            return b"".join(chunks)
        self._in_large_pickles |= memo.keys()
        return None

    def _share_if_large(self, obj: object, common: set[int]) -> Reference | None:
        if id(obj) in common and id(obj) not in self._shared and self._may_share(obj, whole=True):
            common.discard(id(obj))
            chunks, memo = self._dump(obj)
            if records.size_of(chunks) >= _LARGE:
                self._store(obj, chunks, memo, self._may_share)
            else:
                self._too_small.add(id(obj))
        return self._reference(obj)

    def _may_share(self, obj: object, *, whole: bool = False) -> bool:
        if any(obj is namespace for namespace in self._namespaces.values()):
            return False
        return _has_identity(obj) or (whole and isinstance(obj, _IMMUTABLE))

    def _store(self, whole: object, chunks: Chunks, memo: Memo, referable: Callable[[object], bool]) -> None:
        where = int(self._folder.path.name), self._offset
        self._shared.update(
            {key: ((*where, place), part) for key, (place, part) in memo.items() if referable(part)}
        )
        self._shared[id(whole)] = (*where, WHOLE), whole
        encoded = records.encode(events.SHARED, 0, chunks)
        records.append(self._folder.shared, encoded)
        self._offset += records.size_of(encoded)


def _has_identity(obj: object) -> bool:
    if isinstance(obj, _IMMUTABLE):
        return len(obj) >= _LARGE
    # The memo also holds what is pickled by name, such as built-in functions and NumPy's.
    is_named = isinstance(obj, _NEVER_REFERRED_TO) or type(obj).__name__ in (
        "builtin_function_or_method",
        "ufunc",
    )
    return not is_named and not str(type(obj).__module__).startswith("numpy.dtype")
