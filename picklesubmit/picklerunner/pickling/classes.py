"""Making a class from a pickle without running again the hooks that ran when it was defined.

cloudpickle makes a class empty and without its keywords, and fills it afterwards. An ``__init_subclass__`` or
a metaclass would then fail, or register the class wrongly. What they did is in the pickled attributes.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

from ..system import after_fork
from ..system.user_modules import user_modules
from . import cloudpickle_internals as internals

_HOOKS_OF_BASE = ("__init_subclass__",)
_HOOKS_OF_METACLASS = ("__prepare__", "__new__", "__init__")
# Hooks are taken off live classes for a moment, so only one thread at a time may make a class.
_making = after_fork.Renewed()


def make(maker: Callable[..., type], by_value: Container[type], *arguments: Any) -> type:
    """``by_value`` has the classes that came in pickles, along with whatever their hooks had registered."""
    with _making.lock:
        return _make(maker, by_value, arguments)


def _make(maker: Callable[..., type], by_value: Container[type], arguments: tuple[Any, ...]) -> type:
    if live := internals.live_class(arguments):
        return live
    metaclass, bases = internals.metaclass_and_bases(arguments)
    hooks = [
        (cls, name) for base in types.resolve_bases(bases) for cls in base.__mro__ for name in _HOOKS_OF_BASE
    ]
    hooks += [(cls, name) for cls in metaclass.__mro__ for name in _HOOKS_OF_METACLASS]
    hooks = [(cls, name) for cls, name in dict.fromkeys(hooks) if _is_in_python(vars(cls).get(name))]
    # An imported class's hook is skipped only if it fails, as it may have to register the class in its
    # module.
    choices: list[Callable[[type], bool]] = [
        lambda cls: cls in by_value,
        lambda cls: cls in by_value or cls.__module__ in user_modules(),
    ]
    for is_left_out in choices:
        with contextlib.suppress(Exception), _without([hook for hook in hooks if is_left_out(hook[0])]):
            return maker(*arguments)
    with _without([(cls, name) for cls, name in hooks if name in _HOOKS_OF_BASE or choices[-1](cls)]):
        return maker(*arguments)


def _is_in_python(member: object) -> bool:
    return isinstance(getattr(member, "__func__", member), types.FunctionType)


@contextlib.contextmanager
def _without(hooks: list[tuple[type, str]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for cls, name in hooks:
            stack.callback(type.__setattr__, cls, name, vars(cls)[name])
            type.__delattr__(cls, name)
        yield
