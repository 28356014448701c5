"""``max_mem`` and ``max_time``: what a task is allowed, and how that doubles when it runs out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..errors import OptionError
from . import units
from .keywords import MEMORY_OPTIONS

Options = Mapping[str, Any]
Resource = Literal["mem", "time"]

_SPELLINGS = {"max_mem": units.slurm_size, "max_time": units.human_duration}


class Allowance(NamedTuple):
    """An element's memory in MiB and its time in seconds, from its attempt ``first_attempt`` on."""

    mem: int | None
    time: int | None
    first_attempt: int = 0

    @classmethod
    def at_first(cls, options: Options) -> Allowance:
        return cls(options.get(_starting_options(options)["max_mem"]), options.get("time"))

    def doubled(self, resource: Resource, options: Options) -> Allowance | None:
        """``None`` if the options allow no more."""
        now, ceiling = getattr(self, resource), options.get(f"max_{resource}")
        return self._replace(**{resource: min(2 * now, ceiling)}) if now and now < (ceiling or 0) else None

    def as_changes(self, options: Options) -> dict[str, int]:
        """The options in which it differs from the first allowance."""
        values = zip(_starting_options(options).values(), (self.mem, self.time), strict=True)
        return {name: value for name, value in values if value and value != options.get(name)}


def may_grow(options: Options) -> bool:
    return any(ceiling in options for ceiling in _SPELLINGS)


def largest(options: Options) -> Allowance:
    first = Allowance.at_first(options)
    return Allowance(options.get("max_mem", first.mem), options.get("max_time", first.time))


def spelt_out(options: Options) -> str:
    return " and ".join(
        f"{name}={spell(options[name])!r}" for name, spell in _SPELLINGS.items() if name in options
    )


def outgrown(options: Options) -> Iterator[str]:
    """The ceilings that lie below their starting values."""
    for ceiling, start in _starting_options(options).items():
        if ceiling in options and options.get(start, 0) > options[ceiling]:
            yield ceiling


def check(options: Options) -> None:
    starts = _starting_options(options)
    for ceiling in filter(options.__contains__, starts):
        start, spell = starts[ceiling], _SPELLINGS[ceiling]
        if not options[ceiling]:
            raise OptionError(f"{ceiling} cannot be 0 or unlimited. Expected the most that a task may get.")
        given = f"{ceiling}={spell(options[ceiling])!r}"
        if not options.get(start):
            raise OptionError(f"{given} needs a value to start from. Add {start}=, and not 0.")
        if options[start] > options[ceiling]:
            raise OptionError(
                f"{given} is below {start}={spell(options[start])!r}. Raise it, or leave it out."
            )
    if "max_mem" in options and options.get("mem_as_cpus"):
        raise OptionError("max_mem cannot be combined with mem_as_cpus. Give only one of them.")
    rivals = {"max_mem": MEMORY_OPTIONS, "max_time": ("time",)}
    for ceiling in rivals.keys() & options.keys():
        if any(name in entry for entry in options.get("alternatives", ()) for name in rivals[ceiling]):
            raise OptionError(f"{ceiling} needs one starting value, so no alternative can have its own.")


def memory_keyword(options: Options) -> str:
    """The keyword with which the options ask for memory, or "mem" if they ask for none."""
    return next((name for name in MEMORY_OPTIONS if name in options), "mem")


def _starting_options(options: Options) -> dict[str, str]:
    return {"max_mem": memory_keyword(options), "max_time": "time"}
