"""Finding the part of a pickle that cannot be loaded. Like parts.py, it is imported only after a failure.

The pickle is loaded again by the pure-Python unpickler, to learn which instruction fails. It is then read
as a sketch in which nothing is imported or called, to find the path to what that instruction makes.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, ClassVar

from . import cloudpickle_internals as internals
from . import parts, pickling
from .layout import SweepFolder
from .modules import is_third_party
from .parts import Part
from .records import Record, read_at

_PythonUnpickler: Any = pickle._Unpickler


def diagnose(
    error: BaseException, sweep: SweepFolder, loader: pickling.Loader, payloads: Sequence[tuple[str, Record]]
) -> dict[str, str]:
    """The facts ``where`` and ``library``, each only if it is known. It never raises.

    Each payload comes with its name. "function" and "arguments" are named as the user knows them.
    """
    facts, lacking = {}, _module_that_lacks(error)
    try:
        for name, record in payloads if not isinstance(error, MemoryError) else ():
            if (search := _Search(sweep, loader, name)).fails_in(record):
                if type(search.error) is type(error):
                    facts["where"] = parts.path_of(search.steps) + search.kind
                    lacking = search.lacking or lacking
                break
    except (Exception, SystemExit):
        pass  # The error itself matters more than its place.
    if lacking and _is_library(package := lacking.partition(".")[0]):
        facts["library"] = package
    return facts


def _module_that_lacks(error: BaseException) -> str | None:
    if isinstance(error, ImportError):
        return error.name
    owner = getattr(error, "obj", None) if isinstance(error, AttributeError) else None
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    return owner.__module__ if isinstance(owner, type) else None


def _is_library(package: str) -> bool:
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    return is_third_party(place)


class _Search:
    """Follows a failure from a payload into the shared objects that it refers to."""

    def __init__(self, sweep: SweepFolder, loader: pickling.Loader, name: str) -> None:
        self.steps = [name]
        self.kind = ""
        self.error: Exception | None = None
        self.lacking: str | None = None
        self._sweep, self._loader = sweep, loader

    def fails_in(self, record: Record) -> bool:
        with _opened(record) as file:
            replay = _Replay(file, self._loader)
            try:
                replay.load()
                return False
            except Exception as error:
                self.error, self.lacking = error, replay.lacking
        with _opened(record) as file:
            sketcher = _Sketcher(file, replay.count, replay.shared_classes)
            whole = sketcher.load()
        steps, found = _route(whole, sketcher.marked)
        if self.steps == ["arguments"] and steps:
            self.steps = ["args" if steps.pop(0) == "[0]" else "kwargs"]
        elif self.steps == ["function"] and isinstance(whole, _Sketch):
            self.steps = [whole.own_name() or "function"]
        self.steps += steps
        self.kind = found.kind(replay.functions) if isinstance(found, _Sketch) else ""
        if isinstance(sketcher.marked, _Sketch) and sketcher.marked.reference:
            submission, offset, place = sketcher.marked.reference
            if place != pickling.WHOLE:
                self.steps.append(" -> the object that it is part of")
            self.fails_in(read_at(self._sweep.submission(submission).shared, offset))
        return True


def _opened(record: Record) -> Any:
    return record.payload(check=False) if record.kept is None else io.BytesIO(record.kept)


def _route(whole: object, wanted: object) -> tuple[list[str], object]:
    """The shortest path, and what lies at its end. A class that is missing is told by its instance."""
    came_from: dict[int, tuple[str, object] | None] = {id(whole): None}
    queue = deque([whole])
    while queue and id(wanted) not in came_from:
        owner = queue.popleft()
        for step, part in owner.parts() if isinstance(owner, _Sketch) else parts.parts(owner):
            if (
                isinstance(part, _Sketch | dict | list | tuple | set | frozenset)
                and id(part) not in came_from
            ):
                came_from[id(part)] = step, owner
                queue.append(part)
    steps: list[str] = []
    found = wanted
    while link := came_from.get(id(wanted)):
        step, wanted = link
        if step:
            steps.append(step)
        elif not steps and isinstance(found, _Sketch) and not found.reference:
            found = wanted
    return steps[::-1], found


class _Counting(_PythonUnpickler):  # type: ignore[misc]
    """Counts the instructions, and calls ``after`` at the end of each."""

    instead: ClassVar[dict[bytes, Callable[[Any], None]]] = {}

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.count = 0
        actions = _PythonUnpickler.dispatch | {code[0]: action for code, action in self.instead.items()}
        self.dispatch = {code: functools.partial(_Counting._do, action=act) for code, act in actions.items()}

    def _do(self, action: Callable[[Any], None]) -> None:
        self.count += 1
        action(self)
        self.after()

    def after(self) -> None:
        pass


class _Replay(_Counting):
    def __init__(self, file: BinaryIO, loader: pickling.Loader) -> None:
        super().__init__(file)
        self.functions: set[str] = set()
        self.lacking: str | None = None
        # The classes that the payload shares with the function.
        self.shared_classes: dict[pickling.Reference, str] = {}
        self._loader = loader
        # An unpickler finds dotted names only once it has seen a recent protocol.
        self._usual = pickling._Unpickler(io.BytesIO(pickle.dumps(None, 5)), loader)
        self._usual.load()

    def persistent_load(self, reference: pickling.Reference) -> Any:
        found = self._loader.resolve(reference)
        if isinstance(found, type):
            self.shared_classes[reference] = found.__name__
        return found

    def find_class(self, module: str, name: str) -> Any:
        try:
            found = self._usual.find_class(module, name)
        except AttributeError:
            self.lacking = module if module in sys.modules else None
            raise
        if not isinstance(found, type):
            self.functions.add(f"{module}.{name}")
        return found


class _Sketch:
    """Stands for a name to import, for a reference to a shared object, or for the result of a call."""

    def __init__(self, name: str = "", maker: Any = None, arguments: Sequence[Any] = ()) -> None:
        self.name, self.maker, self.arguments = name, maker, arguments
        self.reference: pickling.Reference | None = None
        self.state: Any = None
        self._items: list[Any] = []
        self._pairs: list[tuple[Any, Any]] = []
        self.append = self.add = self._items.append
        self.extend = self._items.extend

    def __setitem__(self, key: object, value: object) -> None:
        self._pairs.append((key, value))

    def __repr__(self) -> str:
        return "..."

    @property
    def _helper(self) -> str:
        """The name of cloudpickle's function that makes it, if one does."""
        module, _, name = getattr(self.maker, "name", "").rpartition(".")
        return str(name) if internals.is_own_module(module) else ""

    def own_name(self) -> str:
        """The name of a function or class, or else nothing."""
        if self._helper == internals.FUNCTION_MAKER:
            return str(self.state[1]["__name__"]).strip("<>") if self.state else ""
        return str(self.arguments[1]) if self._helper in internals.MAKERS else self.name

    def kind(self, functions: set[str]) -> str:
        """``functions`` has the imported names that are known not to be classes."""
        if name := self.own_name():
            return f", which is {name}"
        makers = [each for each in (self.maker, *self.arguments[:1]) if isinstance(each, _Sketch)]
        for maker in makers:
            is_function = maker.name in functions or maker._helper == internals.FUNCTION_MAKER
            if maker.own_name() and not is_function:
                return f", which is a {maker.own_name()}"
        return f", which is made by {makers[0].own_name()}" if makers and makers[0].own_name() else ""

    def parts(self) -> Iterator[Part]:
        if self._helper == internals.FUNCTION_MAKER and self.state:
            slots, code = self.state[1], self.arguments[0]
            yield from ((f" -> global {name}", part) for name, part in slots["__globals__"].items())
            for name, cell in zip(code.arguments[-2], slots["__closure__"] or (), strict=False):
                yield from ((f" -> closure variable {name}", part) for part in cell.arguments)
        yield from parts.attributes(self.state)
        yield from parts.contents(self._items)
        yield from parts.entries(self._pairs)
        for index, part in ((-1, self.maker), *enumerate(self.arguments)):
            if isinstance(part, _Sketch) and index <= 0 and (name := part.own_name()):
                is_class = not part.name and part._helper != internals.FUNCTION_MAKER
                yield f" -> class {name}" if is_class else "", part
            else:
                yield f".__reduce__()[1][{index}]" if index >= 0 else "", part


class _Sketcher(_Counting):
    """``marked`` is what instruction number ``wanted`` makes or fills."""

    def __init__(self, file: BinaryIO, wanted: int, shared_classes: dict[pickling.Reference, str]) -> None:
        super().__init__(file)
        self.marked: object = None
        self._wanted, self._shared_classes = wanted, shared_classes

    def after(self) -> None:
        if self.count == self._wanted:
            self.marked = self.stack[-1]

    def find_class(self, module: str, name: str) -> _Sketch:
        return _Sketch(f"{module}.{name}")

    def persistent_load(self, reference: pickling.Reference) -> _Sketch:
        sketch = _Sketch(self._shared_classes.get(reference, ""))
        sketch.reference = reference
        return sketch

    def _call(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = _Sketch("", self.stack[-1], arguments if type(arguments) is tuple else [arguments])

    def _call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._call()
        self.stack[-1].state = keywords

    def _build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def _pop(self) -> None:
        """A state setter is called with the object and its state, and its result is dropped."""
        call = self.stack[-1] if self.stack else None
        if isinstance(call, _Sketch) and len(call.arguments) == 2 and isinstance(call.arguments[0], _Sketch):
            owner, state = call.arguments
            if owner.maker is not None and owner.state is None:
                owner.state = state
                self.marked = owner if self.marked is call else self.marked
        _PythonUnpickler.load_pop(self)

    instead: ClassVar[dict[bytes, Callable[[Any], None]]] = {
        pickle.REDUCE: _call,
        pickle.NEWOBJ: _call,
        pickle.NEWOBJ_EX: _call_with_keywords,
        pickle.BUILD: _build,
        pickle.POP: _pop,
    }
