"""Loading as much of a pickle as possible, so that a table still shows a row whose class is missing."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from ...picklerunner.format import records
from ...picklerunner.format.layout import SweepFolder
from ...picklerunner.format.records import DamagedRecord, Record
from ...picklerunner.metrics.fields import Placeholder
from ...picklerunner.pickling import cloudpickle_internals as internals
from ...picklerunner.pickling import pickles

_PythonUnpickler: Any = pickle._Unpickler

# A data set must not be loaded only to say which task is which.
MOST_BYTES_LOADED = 1 << 20


class Unloadable(Placeholder):
    """The placeholder that a table shows for an object that cannot be loaded here.

    Attributes:
        fields: The attributes that the object was stored with.
    """

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self.fields: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<cannot be loaded: {self._reason}>"


class Salvager(pickles.Loader):
    """``load`` works as usual. Where it fails, ``salvage`` returns the parts that can be loaded."""

    def __init__(self, sweep: SweepFolder) -> None:
        super().__init__(sweep)
        self._failures: dict[pickles.Key, BaseException] = {}
        self._salvaged: dict[pickles.Key, _Unpickler] = {}

    def resolve(self, reference: pickles.Reference) -> Any:
        """Remembers a failure, since a shared object may be too large to try again for every row."""
        if failure := self._failures.get(reference[:2]):
            raise failure.with_traceback(None)
        try:
            return super().resolve(reference)
        except (Exception, SystemExit) as error:
            self._failures[reference[:2]] = error
            raise

    def salvage(self, record: Record) -> Any:
        """Load the lists, dicts and the like, with an ``Unloadable`` for each object that fails."""
        token = pickles.loading_from.set(self._sweep)
        try:
            return self._read(record).whole
        finally:
            pickles.loading_from.reset(token)

    def load_or_salvage(self, record: Record) -> Any:
        try:
            return self.load(record)
        except (Exception, SystemExit):
            return self.salvage(record)

    def salvage_shared(self, reference: pickles.Reference) -> Any:
        key, place = reference[:2], reference[2]
        with contextlib.suppress(Exception, SystemExit):
            return self.resolve(reference)
        if key not in self._salvaged:
            self._salvaged[key] = self._read(self._check(*key))
        stored = self._salvaged[key]
        return stored.whole if place == pickles.WHOLE else stored.stand_in(stored.memo[place])

    def _read(self, record: Record) -> _Unpickler:
        with record.payload() if record.kept is None else io.BytesIO(record.kept) as file:
            unpickler = _Unpickler(file, self)
            unpickler.whole = unpickler.stand_in(unpickler.load())
        return unpickler


class FrugalLoader(Salvager):
    def _check(self, submission: int, offset: int) -> Record:
        """Refuses a large shared object, which ``salvage`` then replaces with a placeholder."""
        shared = self._sweep.submission(submission).shared
        if records.read_at(shared, offset).payload_size > MOST_BYTES_LOADED:
            raise MemoryError("it is too large to show")
        return super()._check(submission, offset)


class _Unpickler(_PythonUnpickler):  # type: ignore[misc]
    """Puts an ``Unloadable`` in the place of each object that fails to load.

    An object that would be built from an ``Unloadable`` becomes one too, so none looks whole when it is not.
    """

    def __init__(self, file: BinaryIO, loader: Salvager) -> None:
        super().__init__(file)
        self.whole: Any = None
        self._loader = loader
        # By id: objects that were made but whose state could not be set, each with its placeholder.
        self._unfilled: dict[int, tuple[object, Unloadable]] = {}
        # cloudpickle's helpers that set the state of a function or class that travels by value.
        self._state_setters: list[object] = []
        # An unpickler finds dotted names only once it has seen a recent protocol, hence the empty load.
        self._usual = pickles._Unpickler(io.BytesIO(pickle.dumps(None, 5)), loader)
        self._usual.load()
        self.dispatch = dict(_PythonUnpickler.dispatch)
        for code, count in ((pickle.REDUCE, 2), (pickle.NEWOBJ, 2), (pickle.NEWOBJ_EX, 3), (pickle.BUILD, 2)):
            self.dispatch[code[0]] = functools.partial(_Unpickler._call, code=code, count=count)
        for code in (pickle.BINGET, pickle.LONG_BINGET):
            self.dispatch[code[0]] = functools.partial(_Unpickler._recall, code=code)
        for code in (pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS):
            self.dispatch[code[0]] = functools.partial(_Unpickler._fill, code=code)

    def stand_in(self, value: Any) -> Any:
        return self._unfilled[id(value)][1] if id(value) in self._unfilled else value

    def find_class(self, module: str, name: str) -> Any:
        found = _attempt(lambda: self._usual.find_class(module, name))
        self._state_setters += [found] if name in internals.STATE_SETTERS else []
        return found

    def persistent_load(self, reference: pickles.Reference) -> Any:
        return _attempt(lambda: self._loader.salvage_shared(reference))

    def _recall(self, code: bytes) -> None:
        _PythonUnpickler.dispatch[code[0]](self)
        self.stack[-1] = self.stand_in(self.stack[-1])

    def _call(self, code: bytes, count: int) -> None:
        """Run a pickle instruction that turns the top ``count`` items of the stack into one."""
        place, (first, second, *_) = len(self.stack) - count, (operands := self.stack[-count:])
        failure = self._first_unloadable(operands) or _attempt(
            lambda: _PythonUnpickler.dispatch[code[0]](self)
        )
        if failure is None:
            return
        stand_in = Unloadable(failure._reason)
        if code == pickle.BUILD:
            stand_in.fields = (first.fields if isinstance(first, Unloadable) else {}) | _fields_in(second)
            self._unfilled[id(first)] = first, stand_in
        elif any(first is setter for setter in self._state_setters):
            self._unfilled[id(second[0])] = second[0], stand_in
        elif isinstance(first, type) and issubclass(first, tuple):
            stand_in.fields = dict(zip(getattr(first, "_fields", ()), second, strict=False))
        self.stack[place:] = [stand_in]

    def _fill(self, code: bytes) -> None:
        """Run a pickle instruction that adds items to a list or a mapping, whose class may be missing."""
        count = {pickle.APPEND: 1, pickle.SETITEM: 2}.get(code)
        target = self.stack[-count - 1] if count else self.metastack[-1][-1]
        if not isinstance(target, Unloadable):
            _PythonUnpickler.dispatch[code[0]](self)
            return
        items = [self.stack.pop() for _ in range(count)][::-1] if count else self.pop_mark()
        if code in (pickle.SETITEM, pickle.SETITEMS):
            target.fields.update(zip(items[::2], items[1::2], strict=True))

    def _first_unloadable(self, values: Iterable[Any]) -> Unloadable | None:
        waiting, seen = list(values), set()
        for value in map(self.stand_in, waiting):
            if isinstance(value, Unloadable):
                return value
            if isinstance(value, dict | list | tuple | set | frozenset) and id(value) not in seen:
                seen.add(id(value))
                waiting += [*value, *value.values()] if isinstance(value, dict) else value
        return None


def _attempt(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except DamagedRecord:
        raise
    except (Exception, SystemExit) as error:
        return Unloadable(f"{type(error).__name__}: {error}")


def _fields_in(state: Any) -> dict[str, Any]:
    """The public attributes in a pickled state: a ``__dict__``, maybe with slots. pydantic nests its own."""
    halves = state if type(state) is tuple else (state,)
    merged = {name: part for half in halves if type(half) is dict for name, part in half.items()}
    merged = merged["__dict__"] if type(merged.get("__dict__")) is dict else merged
    return {name: part for name, part in merged.items() if not str(name).startswith("_")}
