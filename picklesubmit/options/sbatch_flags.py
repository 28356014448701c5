"""Splitting ``sbatch_flags`` into sbatch's long options, each under its full name and given once."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from . import sbatch_names, values

REFUSED = {
    "array": "the array comes from the list of arguments; array_parallelism limits it",
    "wrap": "picklesubmit writes the batch script itself",
    "wait": "call .wait() on the sweep instead",
    "quiet": "it hides the job's id",
    "parsable": "picklesubmit reads sbatch's reply itself",
    "test-only": "it queues nothing; use dry_run=True or to_array_batch_script",
    **dict.fromkeys(("help", "usage", "version"), "sbatch would only print it, and queue nothing"),
}
_ADD_UP = ("mail-type", "gres-flags")


class Flag(NamedTuple):
    """One of sbatch's long options."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


def parse(value: object) -> list[Flag]:
    parsed: list[Flag] = []
    for word in map(values.line, values.flags(value)):
        if word.startswith("#SBATCH"):
            raise values.Expected("the flags alone, without #SBATCH")
        if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word):
            parsed.append(Flag(sbatch_names.spelt_out(match[1]), match[2]))
        elif re.match(r"-[A-Za-z]", word):
            parsed += _short_flags(word[1:])
        elif parsed and parsed[-1].value is None:
            parsed[-1] = Flag(parsed[-1].name, word)
        else:
            raise values.Expected(f"flags such as '--nice=5', which {word!r} is not")
    for flag in parsed:
        if flag.name in REFUSED:
            raise values.Expected(f"no --{flag.name}: {REFUSED[flag.name]}")
        if flag.value is None and flag.name in sbatch_names.NEEDS_A_VALUE:
            raise values.Expected(f"a value after --{flag.name}")
    return without_repeats(parsed)


def without_repeats(flags: Iterable[Flag]) -> list[Flag]:
    """The last one counts, as with sbatch. Only its plugin knows what it means to repeat a site's own."""
    kept: list[Flag] = []
    for name, value in flags:
        earlier = next((flag for flag in kept if flag.name == name and name in sbatch_names.NAMES), None)
        if earlier:
            kept.remove(earlier)
        kept.append(Flag(name, f"{earlier.value},{value}" if earlier and name in _ADD_UP else value))
    return kept


def _short_flags(letters: str) -> list[Flag]:
    name, rest = sbatch_names.LETTERS.get(letters[0]), letters[1:]
    if name is None:
        raise values.Expected(f"the long form of -{letters[0]}")
    if name in sbatch_names.NEEDS_A_VALUE:
        return [Flag(name, rest or None)]
    return [Flag(name), *(_short_flags(rest) if rest else [])]
