"""Reading ``sbatch_flags`` far enough to keep them from undoing our own."""

from __future__ import annotations

import re
from typing import NamedTuple

from . import values
from .keywords import SlurmJobKwargs

REFUSED = {
    "array": "the array comes from the list of arguments; array_parallelism limits it",
    "wrap": "picklesubmit writes the batch script itself",
    "wait": "call .wait() on the sweep instead",
    "quiet": "it hides the job's id",
    "parsable": "picklesubmit reads sbatch's reply itself",
    "test-only": "it queues nothing; use dry_run=True or to_array_batch_script",
}
# We must know these values, so they count as the keyword of the same name.
ADOPTED = ("comment", "output", "error", "nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "dependency")

_SHORT_WITH_VALUE = {
    "a": "array",
    "A": "account",
    "b": "begin",
    "B": "extra-node-info",
    "c": "cpus-per-task",
    "C": "constraint",
    "d": "dependency",
    "D": "chdir",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "i": "input",
    "J": "job-name",
    "L": "licenses",
    "m": "distribution",
    "M": "clusters",
    "n": "ntasks",
    "N": "nodes",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "S": "core-spec",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_SHORT_SWITCHES = {
    "H": "hold",
    "k": "no-kill",
    "O": "overcommit",
    "Q": "quiet",
    "s": "oversubscribe",
    "v": "verbose",
    "W": "wait",
}
_KNOWN = {name.replace("_", "-") for name in SlurmJobKwargs.__annotations__}


class Flag(NamedTuple):
    """One of sbatch's long options."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


def parse(value: object) -> list[Flag]:
    parsed: list[Flag] = []
    for word in map(values.line, values.flags(value)):
        if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word):
            parsed.append(Flag(_spelt_out(match[1]), match[2]))
        elif re.match(r"-[A-Za-z]", word):
            parsed += _short_flags(word[1:])
        elif parsed and parsed[-1].value is None:
            parsed[-1] = Flag(parsed[-1].name, word)
        else:
            raise values.Expected(f"flags such as '--nice=5', which {word!r} is not")
    for flag in parsed:
        if flag.name in REFUSED:
            raise values.Expected(f"no --{flag.name}: {REFUSED[flag.name]}")
    return parsed


def _spelt_out(name: str) -> str:
    """sbatch takes any unambiguous beginning of an option's name."""
    if name in _KNOWN:
        return name
    return next((full for full in (*REFUSED, *ADOPTED) if full.startswith(name)), name)


def _short_flags(letters: str) -> list[Flag]:
    first, rest = letters[0], letters[1:]
    if first in _SHORT_WITH_VALUE:
        return [Flag(_SHORT_WITH_VALUE[first], rest or None)]
    if first in _SHORT_SWITCHES:
        return [Flag(_SHORT_SWITCHES[first]), *(_short_flags(rest) if rest else [])]
    raise values.Expected(f"the long form of -{first}")
