"""Pickling a submission's function and calls so that what they share is stored once.

The function goes to shared.rec, and so does each large object that two calls have in common. Other pickles
refer to them there. A reference can point at any object inside a shared one, so an argument that is also a
global of the function, or a part of another argument, is still the same object on the node.

Large tables (containers of constants: see picklerunner/pickling/tables.py) inside a shared object get a
record of their own, which a packed element loads only once.
"""

from __future__ import annotations

import contextlib
import enum
import operator
import pickle
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from ...picklerunner.format import records
from ...picklerunner.format.layout import SubmissionFolder
from ...picklerunner.format.records import Chunks
from ...picklerunner.pickling import module_objects, pickles, tables
from ...picklerunner.pickling.cloudpickle_internals import Recipe, share_namespaces
from ...picklerunner.pickling.pickles import WHOLE, Reference
from ...picklerunner.usercode.random_streams import is_random_generator
from ..arguments.item_states import are_alike
from ..items import Arguments
from . import seeds
from .arrays import BufferPickler
from .shared_file import SharedFile
from .studies import Studies

_LARGE = 4096
# A call with fewer scalars than this has nothing worth sharing.
_FEW = 20
# Smaller containers are not searched. They may still be part of a table, or hold one.
_FEWEST_ENTRIES = 100
# A table with fewer parts or characters loads in about a millisecond, and gets no record of its own.
_FEWEST_PARTS = 10_000
_FEWEST_CHARACTERS = 1 << 20
# A limit on the search for tables: a large container is surveyed again for each one that leads to it.
_MOST_PARTS_SURVEYED = 30_000_000
# These are found by name or have no identity, and a reference would load a shared object for no reason.
_NEVER_REFERRED_TO = (type, types.FunctionType, types.ModuleType, types.CodeType, types.CellType, enum.Enum)
_IMMUTABLE = (str, bytes, tuple, frozenset)
_TABLE_TYPES = {str, bytes, *tables.CONTAINERS}

Memo = dict[int, tuple[int, Any]]
Refer = Callable[[object], Reference | None]


class Sharing:
    def __init__(self, folder: SubmissionFolder) -> None:
        # All our picklers add to these two sets: see the attributes of ``Pickler``.
        self.source_files: set[str] = set()
        self.names: set[str] = set()
        self.studies = Studies()
        self._seeds, self._originals = seeds.current(), module_objects.current.get().originals
        # The ids of the instances pickled so far. Kept only if the arguments are an executor's copies.
        self._met: set[int] = set()
        # Whether what is being pickled goes to every task.
        self._is_for_all = False
        self._folder = folder
        # The keys are ids. Holding the objects keeps the ids from being reused.
        self._shared: dict[int, tuple[Reference, object]] = {}
        self._in_large_pickles: set[int] = set()
        self._too_small: set[int] = set()
        # cloudpickle's stand-ins for the namespaces of scripts.
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._parts_surveyed = 0
        self._file = SharedFile(folder)
        # By position, the pickles of small calls, kept from the first pass. Calls of a few scalars skip it.
        self._small: dict[int, bytes] = {}

    def share(
        self,
        function: object,
        calls: Iterable[tuple[int, Arguments]],
        on_error: Callable[[int | None, Exception], Exception],
    ) -> Chunks:
        """Stores what is shared, and returns the function's pickle.

        Each call comes with its position. ``on_error`` gets the position of the call that cannot be pickled,
        or None for the function, and returns the error to raise.
        """
        position = None
        try:
            pickled = self._share_function(function)
            for position, call in calls:
                if not _is_trivial(call) and (small := self._first_pass(call)):
                    self._small[position] = small
        except Exception as error:
            if isinstance(error, OSError) and error.filename == str(self._folder.shared):
                raise
            raise on_error(position, error) from error
        return pickled

    def dump_call(self, position: int, call: Arguments) -> Chunks:
        """The pickle of a call that ``share`` has seen."""
        if position in self._small:
            return [self._small.pop(position)]
        # A large call is pickled again, since a later call may have turned out to share its objects.
        return [pickle.dumps(call, 5)] if _is_trivial(call) else self.dump(call)

    def dump(self, value: object) -> Chunks:
        """A pickle that refers to what is shared so far."""
        return self._dump(value)[0]

    def dump_for_all(self, value: object, impostors: Container[int]) -> Chunks:
        """Like ``dump``, for a value that every task gets. For ``impostors``, see ``Pickler``."""
        pickler = self._pickler(self._reference)
        pickler.impostors = impostors
        with self._for_all():
            return pickler.dump_chunks(value)

    @contextlib.contextmanager
    def _for_all(self) -> Iterator[None]:
        self._is_for_all = True
        try:
            yield
        finally:
            self._is_for_all = False

    def _pickler(self, refer: Refer | None, *, is_shared: bool = False) -> pickles.Pickler:
        kind = BufferPickler if is_shared else pickles.ReferringPickler
        pickler = kind(refer) if refer else pickles.Pickler()
        pickler.source_files, pickler.names = self.source_files, self.names
        pickler.special_recipe = self._special_recipe
        share_namespaces(pickler, self._namespaces)
        return pickler

    def _special_recipe(self, obj: object) -> Recipe | None:
        # An executor copies arguments. If the function holds the original too, and the two are still alike,
        # send the original: the task may compare them by identity.
        original = self._originals.get(id(obj))
        if (id(original) in self._shared or id(original) in self._met) and are_alike(obj, original):
            return operator.itemgetter(0), ([original],)
        if not is_random_generator(obj):
            self._met.update([id(obj)] if self._originals else [])
            return self.studies.reduce(obj)
        if id(obj) in self.studies.in_samplers:
            return None
        is_common = self._is_for_all or self._seeds.is_in_several_calls(obj, self._folder.sweep.path)
        return self._seeds.reduce_common(obj) if is_common else None

    def _reference(self, obj: object) -> Reference | None:
        known = self._shared.get(id(obj))
        return known[0] if known else None

    def _dump(self, value: object) -> tuple[Chunks, Memo]:
        """The pickle and its memo. The memo keeps temporary objects alive, so their ids are not reused."""
        pickler = self._pickler(self._reference)
        return pickler.dump_chunks(value), pickler.memo.copy()

    def _share_function(self, function: object) -> Chunks:
        with self._for_all():
            chunks, pickler = self._dump_without_tables(function)
        # Every task loads the function anyway, so its definitions and namespace are free to refer to.
        self._store(
            function, chunks, pickler, lambda part: id(part) in pickler.by_value or _has_identity(part)
        )
        return self.dump(function)

    def _first_pass(self, call: Arguments) -> bytes | None:
        """Share what the call has in common with earlier calls. Returns its pickle if that is small."""
        chunks, memo = self._dump(call)
        # The (args, kwargs) pair and its halves may be temporary, and reuse the ids of earlier ones.
        wrappers = set(map(id, (call, *call)))
        if records.size_of(chunks) >= _LARGE and (
            common := (memo.keys() & self._in_large_pickles) - self._too_small - wrappers
        ):
            self._pickler(lambda obj: self._share_if_large(obj, common)).dump_chunks(call)
            # Pickle the call again: that walk may have met a part before the shared object that holds it.
            chunks, memo = self._dump(call)
        if records.size_of(chunks) < _LARGE:
            return b"".join(chunks)
        self._in_large_pickles |= memo.keys()
        return None

    def _share_if_large(self, obj: object, common: set[int]) -> Reference | None:
        if id(obj) in common and id(obj) not in self._shared and self._may_share(obj, whole=True):
            common.discard(id(obj))
            if self._is_table(obj):
                self._store_table(obj)
                return self._reference(obj)
            shared_before = len(self._shared)
            chunks, pickler = self._dump_without_tables(obj)
            if records.size_of(chunks) >= _LARGE or len(self._shared) > shared_before:
                self._store(obj, chunks, pickler, self._may_share)
            else:
                self._too_small.add(id(obj))
        return self._reference(obj)

    def _may_share(self, obj: object, *, whole: bool = False) -> bool:
        if any(obj is namespace for namespace in self._namespaces.values()):
            return False
        return _has_identity(obj) or (whole and isinstance(obj, _IMMUTABLE))

    def _dump_without_tables(self, whole: object) -> tuple[Chunks, pickles.Pickler]:
        """Store the tables inside ``whole`` in one record, as they may overlap. Then pickle the rest."""
        chunks, pickler, met = self._dump_up_to_tables(whole, {})
        if not met:
            return chunks, pickler
        del chunks, pickler  # They may hold copies of arrays.
        # A table that a second pass does not meet again was made just for the pickle. Its owner may write
        # into it on loading, as NumPy does, so it is not shared.
        if lasting := [table for key, table in self._dump_up_to_tables(whole, met)[2].items() if key in met]:
            self._store_table(lasting)
        pickler = self._pickler(self._reference, is_shared=True)
        return pickler.dump_chunks(whole), pickler

    def _dump_up_to_tables(
        self, whole: object, known: dict[int, object]
    ) -> tuple[Chunks, pickles.Pickler, dict[int, object]]:
        """Pickle ``whole`` and collect the tables that it holds. If there are any, the pickle is useless."""
        met: dict[int, object] = {}
        others: dict[int, object] = {}

        def refer(obj: Any) -> Reference | None:
            if (key := id(obj)) in self._shared:
                return self._shared[key][0]
            if type(obj) not in _TABLE_TYPES or len(obj) < _FEWEST_ENTRIES or key in others:
                return None
            if key in met or key in known or self._is_table(obj):
                met[key] = obj
                return 0, 0, WHOLE
            others[key] = obj
            return None

        pickler = self._pickler(refer, is_shared=True)
        return pickler.dump_chunks(whole), pickler, met

    def _is_table(self, obj: object) -> bool:
        if isinstance(obj, str | bytes):
            return type(obj) in _TABLE_TYPES and len(obj) >= _FEWEST_CHARACTERS
        if self._parts_surveyed > _MOST_PARTS_SURVEYED:
            return False
        is_table, size, mutable = tables.survey(obj)
        self._parts_surveyed += size
        # A container with a part that is stored already is no table: the part would load as two objects.
        return is_table and size >= _FEWEST_PARTS and self._shared.keys().isdisjoint(mutable.keys())

    def _store_table(self, table: object) -> None:
        pickler = self._pickler(None)
        self._store(table, pickler.dump_chunks(table), pickler, _is_worth_a_reference, is_table=True)

    def _store(
        self,
        whole: object,
        chunks: Chunks,
        pickler: pickles.Pickler,
        referable: Callable[[object], bool],
        *,
        is_table: bool = False,
    ) -> None:
        where = self._file.add(chunks, is_table=is_table)
        memo: Memo = pickler.memo.copy()
        self._shared.update(
            {key: ((*where, place), part) for key, (place, part) in memo.items() if referable(part)}
        )
        self._shared[id(whole)] = (*where, WHOLE), whole


def _is_trivial(call: Arguments) -> bool:
    args, kwargs = call
    values = (*args, *kwargs, *kwargs.values()) if kwargs else args
    return len(args) + len(kwargs) < _FEW and pickles.are_scalars(values)


def _is_worth_a_reference(part: Any) -> bool:
    """Whether other pickles should refer to this part of a table. Small constants are cheaper to repeat."""
    if type(part) in (str, bytes):
        return len(part) >= _LARGE
    if type(part) in (tuple, frozenset):
        return len(part) >= _FEWEST_ENTRIES
    return type(part) in tables.CONTAINERS


def _has_identity(obj: object) -> bool:
    if isinstance(obj, _IMMUTABLE):
        return len(obj) >= _LARGE
    # The memo also holds what is pickled by name, such as built-in functions and NumPy's.
    is_named = isinstance(obj, _NEVER_REFERRED_TO) or type(obj).__name__ in (
        "builtin_function_or_method",
        "ufunc",
    )
    return not is_named and not str(type(obj).__module__).startswith("numpy.dtype")
