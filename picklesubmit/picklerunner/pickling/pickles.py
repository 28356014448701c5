"""Pickling and unpickling: cloudpickle, plus exceptions that load again and classes defined only once."""

from __future__ import annotations

import builtins
import contextvars
import enum
import functools
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, BinaryIO

import cloudpickle

from ..format.layout import SweepFolder
from ..format.records import SMALL_PAYLOAD, Chunks, DamagedRecord, Record, read_at
from ..system.shared_disk import retry_io
from ..system.user_modules import home_of, stored_under
from ..usercode import random_streams
from . import cloudpickle_internals as internals
from . import displaced, lazy_annotations, load_errors, module_objects, reducers
from .moved import MOVED_MODULES
from .reducers import slot_names

# An object in a shared.rec: the submission, the record's offset, and the object's place in the pickle's memo.
Reference = tuple[int, int, int]
# A record in a shared.rec: the first two parts of a reference.
Key = tuple[int, int]
# A function that gives the object at a place in one copy of a shared object.
Parts = Callable[[int], Any]
# A callback for each function and class that is loaded by value, with the script's names that a class needs.
OnDefinition = Callable[[Any, dict[str, Any]], None]
# The place that stands for the shared object itself.
WHOLE = -1


# Among a pickled class's attributes, this has what its annotations name in the script.
_NAMED_BY_ANNOTATIONS = "__named_by_annotations__"
# Among a pickled enum's attributes, this has what its constructor has set on each member.
_STATES_OF_MEMBERS = "__states_of_members__"
_MOST_RECORDS_KEPT = 64
_NUMBERS = {int, float, bool, type(None)}
_CachedFunction: Any = type(functools.cache(id))
# Classes that travel by value and are complete in this process.
_live_classes: weakref.WeakSet[type] = weakref.WeakSet()


def dump(value: object) -> Chunks:
    return [pickle.dumps(value, 5)] if are_scalars([value]) else Pickler().dump_chunks(value)


def dump_exception(error: BaseException) -> Chunks:
    """Most exceptions are built-in ones with a message, for which plain pickle is enough."""
    if type(error).__module__ == "builtins" and getattr(builtins, type(error).__name__, None) is type(error):
        reduction: Any = error.__reduce__()
        _, args, *state = reduction
        if not any(state) and all(type(arg) in _NUMBERS or type(arg) is str for arg in args):
            return [pickle.dumps(error, 5)]
    return dump(error)


def are_scalars(values: Iterable[object]) -> bool:
    """Most arguments and many results are scalars, which plain pickle handles ten times as fast."""
    for value in values:  # noqa: SIM110 (This runs for every task, and all() would double its cost.)
        if not (type(value) in _NUMBERS or (type(value) is str and len(value) < 100)):
            return False
    return True


def _forget_classes() -> None:
    """Let the next load make classes anew, so that a task sees nothing of the task before it."""
    if _live_classes:
        _live_classes.clear()
        internals.forget_class_ids()


# The sweep whose pickle is being loaded. A ``Task`` in that pickle looks beside it for its own sweep.
loading_from: contextvars.ContextVar[SweepFolder | None] = contextvars.ContextVar("sweep", default=None)


class Loader:
    """Unpickles payloads. All payloads that one loader reads get the same copy of each shared object."""

    def __init__(self, sweep: SweepFolder, on_definition: OnDefinition | None = None) -> None:
        self._on_definition = on_definition
        self._sweep = sweep
        # The random generators that have been loaded, and that several tasks refer to.
        self.generators: list[random_streams.Shared] = []
        # The record whose payload has failed to load, if one has.
        self.failed: Record | None = None
        self._checked: dict[Key, Record] = {}
        self._loaded: dict[Key, Parts] = {}

    def forget(self) -> None:
        """Give the next payloads new copies of shared objects and of classes."""
        self._loaded.clear()
        self.generators.clear()
        self.failed = None
        _forget_classes()

    def load(self, record: Record) -> Any:
        def load_once() -> Any:
            # Large buffers go straight from the file to their places.
            with record.payload() if record.kept is None else io.BytesIO(record.kept) as file:
                return _Unpickler(file, self).load()

        token = loading_from.set(self._sweep)
        try:
            return retry_io(load_once, self._sweep.submissions)
        except BaseException:
            self.failed = record
            raise
        finally:
            loading_from.reset(token)

    def adapt(self, name: str, helper: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of one of cloudpickle's helpers. Their names are fixed by stored pickles."""
        if name in internals.STATE_SETTERS:
            return functools.partial(_define, helper, self._on_definition)
        if name == internals.CLASS_MAKER:
            from . import classes  # Many tasks have no class of their own, and start faster without this.

            return functools.partial(classes.make, helper, _live_classes)
        return helper

    def note_generator(self, generator: object, submitted: int) -> object:
        self.generators.append(random_streams.Shared(generator, submitted))
        return generator

    def resolve(self, reference: Reference) -> Any:
        key = reference[:2]
        if key not in self._loaded:
            self._loaded[key] = self._load_shared(key, self._checked.get(key) or self._check(*key))
        return self._loaded[key](reference[2])

    def _load_shared(self, key: Key, record: Record) -> Parts:
        with io.BytesIO(record.kept) if record.kept else record.payload(check=False) as file:
            return self._unpickle(file)

    def _unpickle(self, file: BinaryIO, buffers: Iterable[memoryview] | None = None) -> Parts:
        unpickler = _Unpickler(file, self, buffers)
        whole, memo = unpickler.load(), dict[int, Any]()

        def part(place: int) -> Any:
            if place != WHOLE and not memo:
                memo.update(unpickler.memo.copy())
            return whole if place == WHOLE else memo[place]

        return part

    def _check(self, submission: int, offset: int) -> Record:
        """Checks a shared record and remembers it, since a packed element loads it for every task."""
        path = self._sweep.submission(submission).shared
        record = read_at(path, offset)
        if not record.is_intact():
            raise DamagedRecord(f"{path} is cut short or altered")
        if record.payload_size <= SMALL_PAYLOAD and len(self._checked) < _MOST_RECORDS_KEPT:
            record = record._replace(kept=record.read())
        self._checked[submission, offset] = record
        return record


class _Sink:
    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []

    def write(self, data: Any) -> None:
        self.chunks.append(data if type(data) is bytes else pickle.PickleBuffer(data).raw())


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self._sink = _Sink()
        # Where the functions that were pickled by value come from.
        self.source_files: set[str] = set()
        self.by_value: set[int] = set()
        # The modules that loading will import, and every name in the code that travels by value.
        self.names: set[str] = set()
        self.has_script_definitions = False
        # The ids of functions that must travel by value, though they seem to be a module's own.
        self.impostors: Container[int] = ()
        # Called for each instance's recipe, since a submission treats some objects in its own way.
        self.special_recipe: Callable[[object], internals.Recipe | None] | None = None
        self._follows_annotations = True
        self._reduce_memmap = reducers.for_maps.get()
        super().__init__(self._sink, protocol=5)

    def dump_chunks(self, value: object) -> Chunks:
        """Large buffers are referred to by the chunks, not copied into them."""
        self.dump(value)
        return self._sink.chunks

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, BaseException) and self._would_call_custom_constructor(type(obj)):
            reduction: Any = obj.__reduce__()
            _, args, *state = reduction
            slots = {name: getattr(obj, name) for name in slot_names(type(obj)) if hasattr(obj, name)}
            return _rebuild_exception, (type(obj), args), {**(state[0] if state else {}), **slots}
        if type(obj) is types.CodeType:
            self.source_files.add(obj.co_filename)
            self.names.update(obj.co_names)
            return internals.reduce_code(obj)
        if isinstance(obj, enum.Enum) and _is_plain_member(obj):
            # A member is stored by name, because its value may mean another member once the enum is edited.
            return getattr, (type(obj), obj.name)
        if callable(obj) and (original := displaced.reduce(obj)):
            return original
        if isinstance(obj, _CachedFunction) and (obj.__module__ == "__main__" or id(obj) in self.impostors):
            parameters = obj.cache_parameters()
            return _rebuild_cached, (obj.__wrapped__, parameters["maxsize"], parameters["typed"])
        if lazy_annotations.is_forward_reference(obj):
            return lazy_annotations.reduce_forward_reference(obj)
        if not issubclass(type(obj), type | types.FunctionType):
            return (
                (self._reduce_memmap and self._reduce_memmap(obj))
                or self._reduce_instance(obj)
                or NotImplemented
            )
        reduced = self._reduce_definition(obj)
        if reduced is NotImplemented:
            self.names.update([str(obj.__module__), *obj.__qualname__.split(".")])
            return reducers.of_orphan(obj) or NotImplemented
        if reducers.is_dispatcher(obj):
            return reducers.of_dispatcher(obj)
        self.by_value.add(id(obj))
        self.has_script_definitions |= home_of(obj) == "__main__"
        if isinstance(obj, type):
            _live_classes.add(obj)
        if not internals.has_maker(reduced):
            return reduced
        if not isinstance(obj, type):
            slots, objects = internals.function_slots(reduced), module_objects.current.get()
            slots["__globals__"] = {name: objects.for_global(v) for name, v in slots["__globals__"].items()}
        elif issubclass(obj, enum.Enum) and (states := _states_of_members(obj)):
            internals.class_attributes(reduced)[_STATES_OF_MEMBERS] = states
        if self._follows_annotations:
            _add_what_annotations_name(obj, reduced)
        return internals.with_names(reduced, name_in_script(obj), obj.__qualname__)

    def _reduce_instance(self, obj: Any) -> Any:
        if type(obj) is types.ModuleType:
            self.names.add(obj.__name__)
        elif recipe := self._reduce_owned(obj) or (self.special_recipe and self.special_recipe(obj)):
            return recipe
        return reducers.of_instance(obj)

    def _reduce_owned(self, obj: Any) -> internals.Recipe | None:
        if recipe := module_objects.current.get().reduce(obj, dump):
            self.names.update(part for part in recipe[1][:2] if isinstance(part, str))
        return recipe

    def _reduce_definition(self, obj: Any) -> Any:
        """cloudpickle's recipe for a function or class that travels by value, with its annotations."""
        try:
            reduced = super().reducer_override(obj)
        except Exception:
            if not (lazy_annotations.ARE_LAZY and isinstance(obj, types.FunctionType)):
                raise
            # cloudpickle evaluates the annotations, which need not be possible.
            return super().reducer_override(lazy_annotations.with_evaluated_annotations(obj))
        if reduced is NotImplemented and not isinstance(obj, type):
            is_disguised = home_of(obj) == "__main__" or id(obj) in self.impostors
            return internals.reduce_function(self, obj) if is_disguised else reduced
        if isinstance(obj, type) and reduced is not NotImplemented and internals.has_maker(reduced):
            lazy_annotations.keep_in(internals.class_attributes(reduced), obj)
        return reduced

    def _would_call_custom_constructor(self, cls: type) -> bool:
        """Pickle calls ``cls(*exception.args)``, which few hand-written constructors expect."""

        def in_python(*names: str) -> bool:
            return any(isinstance(getattr(cls, name), types.FunctionType) for name in names)

        reduces_itself = in_python("__reduce__", "__reduce_ex__") or cls in self.dispatch_table
        return in_python("__init__", "__new__") and not reduces_itself


class ReferringPickler(Pickler):
    """Writes a reference in place of each object for which ``refer`` gives one."""

    def __init__(self, refer: Callable[[object], Reference | None]) -> None:
        self._refer = refer
        super().__init__()

    def persistent_id(self, obj: object) -> Reference | None:
        return self._refer(obj)

    def _reduce_instance(self, obj: Any) -> Any:
        return super()._reduce_instance(obj) or reducers.of_view(obj)


def _add_what_annotations_name(definition: Any, recipe: internals.Recipe) -> None:
    """``get_type_hints`` looks in a function's globals, and for a class in the module that it names."""
    if not isinstance(definition, type):
        slots = internals.function_slots(recipe)
        named = reducers.named_in(slots["__annotations__"], definition.__globals__, _can_pickle)
        slots["__globals__"] = named | slots["__globals__"]
    elif definition.__module__ == "__main__" and (own := lazy_annotations.of_class(definition)):
        named = reducers.named_in(own, vars(sys.modules["__main__"]), _can_pickle)
        internals.class_attributes(recipe).update({_NAMED_BY_ANNOTATIONS: named} if named else {})


def _states_of_members(cls: type[enum.Enum]) -> dict[str, dict[str, Any]]:
    states = {
        member.name: {k: v for k, v in vars(member).items() if not (k.startswith("_") and k.endswith("_"))}
        for member in cls
    }
    return {name: state for name, state in states.items() if state}


def _can_pickle(value: object) -> bool:
    pickler = Pickler()
    pickler._follows_annotations = False  # Two classes may name each other.
    try:
        pickler.dump_chunks(value)
    except Exception:
        return False
    return True


def find_in_script(qualified_name: str) -> Any:
    return stored_under("__main__", qualified_name)


def name_in_script(definition: Any) -> str | None:
    """The definition's qualified name, if the script has it under that name. A method gives None."""
    name: str = definition.__qualname__
    is_method = "." in name and not isinstance(definition, type)
    return name if not is_method and find_in_script(name) is definition else None


def invoke(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The function of tasks that each have their own. Stored pickles name it: it must stay importable."""
    return fn(*args, **kwargs)


def _rebuild_cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Callable[..., Any]:
    """Stored pickles name this function: it must stay importable from here."""
    return functools.lru_cache(maxsize, typed)(function)


def _is_plain_member(member: enum.Enum) -> bool:
    cls = type(member)
    return cls.__members__.get(member.name) is member and cls.__reduce_ex__ is enum.Enum.__reduce_ex__


def _rebuild_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Stored pickles name this function: it must stay importable from here."""
    builtin: Any = next(
        base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException)
    )
    exception: BaseException = builtin.__new__(cls, *args)
    builtin.__init__(exception, *args)
    return exception


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, loader: Loader, buffers: Iterable[memoryview] | None = None) -> None:
        super().__init__(file, buffers=buffers)
        self._loader = loader

    def persistent_load(self, reference: Reference) -> Any:
        return self._loader.resolve(reference)

    def find_class(self, module: str, name: str) -> Any:
        module = MOVED_MODULES.get(module, module)
        if reducers.is_orphan(module):
            return reducers._import(module, name)
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            load_errors.note_missing(error, module, name)
            raise
        if found is random_streams.shared:
            return functools.wraps(found)(functools.partial(self._loader.note_generator))
        return self._loader.adapt(name, found) if internals.is_own_module(module) else found


def _define(
    set_state: Callable[[Any, Any], object], on_definition: OnDefinition | None, obj: Any, state: Any
) -> None:
    named = {}
    if isinstance(obj, type):
        # Left to itself, cloudpickle would replace a live class's methods with the pickled copies.
        if obj in _live_classes:
            return
        _live_classes.add(obj)
        named = internals.attributes_in(state).pop(_NAMED_BY_ANNOTATIONS, {})
        for name, attributes in internals.attributes_in(state).pop(_STATES_OF_MEMBERS, {}).items():
            vars(getattr(obj, name)).update(attributes)
    set_state(obj, state)
    if on_definition:
        on_definition(obj, named)
