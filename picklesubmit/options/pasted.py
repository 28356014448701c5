"""What a flag in ``sbatch_flags`` means, in terms of the keywords.

A flag sets its keyword, and from then on is merged, checked and sent as that. It also stays in its list, so
that it is known what goes when a later layer replaces the list. Where the keyword cannot say what the flag
says, the flag sets it to ``None``, and is handed on as it was written.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from . import checks, sbatch_names, values
from .keywords import ALIASES, GPU_OPTIONS, MEMORY_OPTIONS, SlurmJobKwargs
from .sbatch_flags import Flag

# The scripts and the sweep's folder are built on these, so they leave the list and outlast it.
BECOME_KEYWORDS = (
    *("job-name", "comment", "chdir", "output", "error", "dependency"),
    *("nodes", "ntasks", "ntasks-per-node", "cpus-per-task"),
)
# The shape, the logs and placement go by these, so a value that we cannot read is refused.
_MUST_BE_READ = (
    *(*BECOME_KEYWORDS, "ntasks-per-gpu", "open-mode", "exclusive"),
    *(name.replace("_", "-") for name in MEMORY_OPTIONS),
)
# Our keywords of these names mean something else.
_NAMESAKES = ("container", "profile")
_SBATCH_SIGNAL_DELAY = 60
# Spellings that only sbatch accepts, each with the keyword's value that means the same.
_REWORDINGS: dict[str, dict[str, str | bool]] = {
    "time": {r"-1|infinite|[0:-]+": "UNLIMITED"},
    "open-mode": {"a.*": "append", "t.*": "truncate"},
    "exclusive": {"exclusive|allocation": True, **{name: name for name in ("user", "mcs", "topo")}},
    "kill-on-invalid-dep": {"yes": True, "no": False},
}


def keyword_of(name: str) -> str | None:
    """Our keyword for the sbatch option of that full name, if we have one."""
    keyword = "requeue" if name == "no-requeue" else name.replace("-", "_")
    is_ours = name in sbatch_names.NAMES and keyword in SlurmJobKwargs.__annotations__
    return ALIASES.get(keyword, keyword) if is_ours and name not in _NAMESAKES else None


def flags_of(layer: Mapping[str, Any]) -> list[Flag]:
    return [Flag(*flag) for flag in layer.get("sbatch_flags") or ()]


def last_of_each(flags: Iterable[Flag], signal_delay: int | None) -> list[Flag]:
    """The last flag for each keyword, as it is to be kept."""
    last = {keyword_of(flag.name) or place: flag for place, flag in enumerate(flags)}
    return [_for_the_task(flag, signal_delay) if flag.name == "signal" else flag for flag in last.values()]


def checked_meaning(flag: Flag) -> dict[str, Any]:
    """Raises ``values.Expected`` for a flag that we can neither read nor hand on."""
    is_for_the_script = flag.name == "signal" and re.match("R?BR?:", flag.value or "", re.IGNORECASE)
    return _read(flag) if flag.name in _MUST_BE_READ or is_for_the_script else meaning(flag)


def meaning(flag: Flag) -> dict[str, Any]:
    """The options that the flag sets."""
    try:
        return _read(flag)
    except values.Expected:
        return dict.fromkeys(filter(None, [keyword_of(flag.name)]))


def is_read(flag: Flag) -> bool:
    return any(value is not None for value in meaning(flag).values())


def handed_on(options: Mapping[str, Any]) -> list[Flag]:
    """The flags that say something which no keyword says."""
    return [flag for flag in flags_of(options) if not is_read(flag) or _overlaps_reservations(flag)]


def _read(flag: Flag) -> dict[str, Any]:
    keyword, text = keyword_of(flag.name), flag.value
    if keyword is None:
        return {}
    # sbatch lays these over the nodes more freely than the keywords do, and some sites take no other form.
    if keyword in GPU_OPTIONS:
        return {keyword: None}
    if flag == ("partition", "auto"):  # To sbatch it is a name like any other.
        return {keyword: None}
    if text is None:
        return checks.read(keyword, flag.name != "no-requeue")
    if flag == ("exclusive", "oversubscribe"):
        return {"oversubscribe": True}
    for pattern, reworded in _REWORDINGS.get(flag.name, {}).items():
        if re.fullmatch(pattern, text, re.IGNORECASE):
            return checks.read(keyword, reworded)
    if keyword == "nodes":
        text = re.sub(r"^(\d+)-\1$", r"\1", text)
    if keyword == "gres" and sum(map(values.is_on_a_gpu, values.gres(text))) > 1:
        raise values.Expected("one kind of GPU")
    return checks.read(keyword, text[2:] if _overlaps_reservations(flag) else text)


def _for_the_task(flag: Flag, delay: int | None) -> Flag:
    """Gives a --signal flag its delay and drops its B:. A signal that we do not catch is left as it is."""
    text = values.without_batch_prefix(flag.value or "")
    aimed = Flag(flag.name, text if "@" in text else f"{text}@{delay or _SBATCH_SIGNAL_DELAY}")
    return aimed if is_read(aimed) else flag


def _overlaps_reservations(flag: Flag) -> bool:
    return flag.name == "signal" and (flag.value or "").upper().startswith("R:")
