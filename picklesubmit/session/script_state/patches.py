"""Finding monkey patches: attributes of installed modules, or of their classes, that hold the user's code."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator

from ...picklerunner.pickling import pickles
from ...picklerunner.system.user_modules import home_of, library, namespace_of, user_modules
from ..usercode.places import Place

# Not patches: sys holds the last error and this terminal's hooks, and "_" the last value that was shown.
_NOT_PATCHED = ("sys", "__mp_main__", "picklesubmit", "cloudpickle")
# Every submission looks at some 100,000 values. Most are of these classes, which are skipped for speed.
_PLAIN = {str, int, float, bool, tuple, list, dict, type(None), types.BuiltinFunctionType, types.ModuleType}
_PLAIN |= {types.MethodDescriptorType, types.WrapperDescriptorType}
_PLAIN |= {types.GetSetDescriptorType, types.MemberDescriptorType}


def can_be_patched(module: str) -> bool:
    return module.partition(".")[0] not in _NOT_PATCHED and library(module) is not None


def note_originals() -> None:
    """Note the functions that patches have replaced, so that a stored patch loads here with the original."""
    for place in find():
        with contextlib.suppress(Exception):  # Pickling a patch fills ``displaced.originals``.
            pickles.dump(place.value())


def find() -> Iterator[Place]:
    homes = {"__main__", *user_modules()}
    for module in filter(can_be_patched, list(sys.modules)):
        namespace = namespace_of(sys.modules[module])
        if namespace.get("__name__") != module:  # This entry is only an alias of the module.
            continue
        for name, value in list(namespace.items()):
            if type(value) in _PLAIN or name == "_":
                continue
            if (home := home_of(value)) in homes:
                yield Place(module, (name,))
            elif home == module and issubclass(type(value), type):
                members = list(vars(value).items())
                yield from (
                    Place(module, (name, attribute))
                    for attribute, member in members
                    if type(member) not in _PLAIN and home_of(member) in homes
                )
