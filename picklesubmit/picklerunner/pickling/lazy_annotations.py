"""Pickling the annotations that Python 3.14 and later evaluate only on demand.

They are evaluated as they are pickled, since the node lacks the script's globals. A name that does not exist,
such as one imported only for type checkers, travels as a forward reference.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from typing import Any

ARE_LAZY = sys.version_info >= (3, 14)
_library: Any = importlib.import_module("annotationlib") if ARE_LAZY else None

_COPIED = ("__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__")


def unevaluated() -> dict[str, Any]:
    """Keywords for ``inspect.signature``."""
    return {"annotation_format": _library.Format.STRING} if ARE_LAZY else {}


def is_forward_reference(value: object) -> bool:
    return ARE_LAZY and type(value) is _library.ForwardRef


def reduce_forward_reference(reference: Any) -> tuple[Any, ...]:
    """Keeps only the reference's text, because pickle would also take every global of the script."""
    where = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    return functools.partial(_library.ForwardRef, **where), (
        reference.evaluate(format=_library.Format.STRING),
    )


def with_evaluated_annotations(function: types.FunctionType) -> types.FunctionType:
    """The same function, with annotations that can be read without an error."""
    parts = function.__code__, function.__globals__, function.__name__, function.__defaults__
    copy = types.FunctionType(*parts, function.__closure__)
    for name in _COPIED:
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = _evaluate(function)
    return copy


def keep_in(attributes: dict[str, Any], cls: type) -> None:
    """Put the class's annotations among the attributes that cloudpickle will set, as it leaves them out."""
    if vars(cls).get("__annotate_func__") and "__annotations__" not in vars(cls):
        attributes.pop("__annotations_cache__", None)
        # A TypedDict asks this function of its bases, so the values alone would not do.
        attributes["__annotate__"] = functools.partial(_annotate, _evaluate(cls))


def of_class(cls: type) -> dict[str, Any]:
    """The class's own annotations."""
    if type(own := vars(cls).get("__annotations__")) is dict:
        return own
    return _evaluate(cls) if ARE_LAZY else {}


def _evaluate(owner: object) -> dict[str, Any]:
    """Never raises, because an annotation that fails must not keep a task from being submitted."""
    for form in (_library.Format.FORWARDREF, _library.Format.STRING):
        with contextlib.suppress(Exception):
            return dict(_library.get_annotations(owner, format=form))
    return {}


def _annotate(values: dict[str, Any], form: int) -> dict[str, Any]:
    """Stored pickles name this function: it must stay importable from here."""
    return dict(_library.annotations_to_string(values) if form == _library.Format.STRING else values)
