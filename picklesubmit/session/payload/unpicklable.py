"""The error for a function or an item that cannot be pickled."""

from __future__ import annotations

from ...errors import SerializationError
from ...picklerunner.pickling import find_unpicklable
from ..text import printable


def explain(error: Exception, names: dict[str, object]) -> SerializationError:
    """``names`` has the parts of what was being pickled, under the names that the user knows them by."""
    if culprit := find_unpicklable.find_unpicklable(names):
        what, error = str(culprit), culprit.error
    else:  # No single part failed when tried again, so name every part that is not empty.
        what = " or ".join(name for name, part in names.items() if type(part) not in (tuple, dict) or part)
    advice = "Create that object inside the function, or pass what is needed to make it."
    if find_unpicklable.is_too_deep(error):
        advice = "Pass it in a flat form, such as a list, or create it inside the function."
    reason = str(error).rstrip(".") or type(error).__name__
    return SerializationError(printable(f"Cannot pickle {what}: {reason}. Nothing was queued. {advice}"))
