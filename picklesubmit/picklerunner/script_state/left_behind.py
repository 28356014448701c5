"""Recognising that a task has failed because it needs something that exists only in its script."""

from __future__ import annotations

import re
import traceback

from .restore import Facts

_LONGEST_CHAIN = 10


def what_is_missing(error: BaseException | None, facts: Facts) -> dict[str, str]:
    """The missing name, and any library that the script registered it with. Other errors give no facts."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        homes = [str(frame.f_globals.get("__name__")) for frame in frames]
        message = " ".join(part for part in error.args if isinstance(part, str))
        words = re.findall(r"\w+", message)
        is_lookup = isinstance(error, ModuleNotFoundError) or "__main__" in words
        # In one of the user's modules, such an error is that module's own bug.
        if frames and homes[-1] not in facts.needed:
            is_lookup |= isinstance(error, NameError) and not isinstance(error, UnboundLocalError)
            is_lookup |= isinstance(error, KeyError) and "globals" in frames[-1].f_code.co_names
        quoted = [message, *re.findall(r"['\"`](\w+)['\"`]", message)]
        if is_lookup and (name := next((word for word in quoted if word in facts.script_names), None)):
            return {"left_behind": name}
        for library in facts.registered.keys() & {home.partition(".")[0] for home in homes}:
            if name := next((word for word in words if word in facts.registered[library]), None):
                return {"left_behind": name, "registered_with": library}
        error = error.__cause__ or error.__context__
    return {}
