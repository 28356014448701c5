"""The text of an exception as ``traceback`` gives it, but quickly where many come from the same place."""

from __future__ import annotations

import builtins
import sys
import traceback
from types import TracebackType

_MOST_PLACES = 256
_LONGEST_CHAIN = 10
_HEADING = "Traceback (most recent call last):\n"
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"
# The text of these has more than their type and message. From Python 3.12 on, that may be a suggestion.
_ELABORATE: tuple[type, ...] = (
    SyntaxError,
    getattr(builtins, "BaseExceptionGroup", SyntaxError),
    *((NameError, AttributeError, ImportError) if sys.version_info >= (3, 12) else ()),
)

# An exception, its frames, and the words that come between it and the next one that is shown.
_Link = tuple[BaseException, TracebackType | None, str]
# For each place, the text above each exception's last line; or None if the whole cannot be made from that.
_stacks: dict[object, list[str] | None] = {}


def describe(error: BaseException, frames: TracebackType | None) -> tuple[str, str]:
    """Returns what ``format_exception`` and ``format_exception_only`` would."""
    try:
        chain = _chain(error, frames)
        lines = [_last_line(each) for each, _, _ in chain]
        place = getattr(sys, "tracebacklimit", None), *(_place(each) for _, each, _ in chain)
        stacks = _stacks.get(place)
    except Exception:  # An exception's own methods may raise, and traceback knows what to show then.
        chain, lines, place, stacks = [], [], None, None
    if stacks:
        return _joined(chain, stacks, lines), lines[-1]
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = "".join(traceback.format_exception_only(error))
    if chain and place not in _stacks:
        if len(_stacks) >= _MOST_PLACES:
            _stacks.clear()
        stacks = ["".join(traceback.format_tb(each)) for _, each, _ in chain]
        stacks = [stack and _HEADING + stack for stack in stacks]
        # A library or a later Python may format in another way.
        _stacks[place] = stacks if (_joined(chain, stacks, lines), lines[-1]) == (text, summary) else None
    return text, summary


def _chain(error: BaseException, frames: TracebackType | None) -> list[_Link]:
    """The exceptions in the order in which they are shown. It is empty if one needs more than a line."""
    chain: list[_Link] = [(error, frames, "")]
    while len(chain) <= _LONGEST_CHAIN and not isinstance(error, _ELABORATE):
        if getattr(error, "__notes__", None) is not None:
            break
        if error.__cause__ is not None:
            error, words = error.__cause__, _CAUSE
        elif error.__context__ is not None and not error.__suppress_context__:
            error, words = error.__context__, _CONTEXT
        else:
            return chain[::-1]
        chain.append((error, error.__traceback__, words))
    return []


def _place(frames: TracebackType | None) -> tuple[object, ...]:
    """Each task has new code objects, which are equal to the last task's."""
    steps: list[object] = []
    while frames:
        code = frames.tb_frame.f_code
        steps += code, code.co_filename, frames.tb_lasti, frames.tb_lineno
        frames = frames.tb_next
    return tuple(steps)


def _last_line(error: BaseException) -> str:
    kind, message = type(error), str(error)
    name = kind.__qualname__
    if kind.__module__ not in ("__main__", "builtins"):
        name = kind.__module__ + "." + name
    return f"{name}: {message}\n" if message else f"{name}\n"


def _joined(chain: list[_Link], stacks: list[str], lines: list[str]) -> str:
    return "".join([stack + line + link[2] for link, stack, line in zip(chain, stacks, lines, strict=True)])
