"""Checks of single values. Each returns the value in its one normal form, which JSON can hold."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import re
import shlex
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from ..picklerunner.format.protocol import ATTEMPT_VARIABLE, ELEMENT_VARIABLE
from . import units

Check = Callable[[Any], Any]

# The signals that Slurm can name, that can be caught, and that it does not use itself to stop a job.
WARNING_SIGNALS = ("URG", "USR1", "USR2", "ALRM", "XCPU", "HUP", "INT", "QUIT")
# Resources by which several jobs share one GPU.
PARTS_OF_A_GPU = ("shard", "mps")
# The node is searched for these in this order.
CONTAINER_RUNTIMES = ("apptainer", "singularity", "podman")

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_READ_ONLY_IN_BASH = {"BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID"}
_SHELL_OPERATORS = {"&&", "||", ";", "|", "&", ">", ">>", "<", "2>&1"}
_SPANS_LINES = re.compile(r"<<|\$\?|\(\s*\)|(&&|\|)\s*(#.*)?$|\b(if|for|while|until|case|select|function)\b")
_MAIL_EVENTS = (
    "NONE BEGIN END FAIL REQUEUE ALL INVALID_DEPEND STAGE_OUT ARRAY_TASKS "
    "TIME_LIMIT TIME_LIMIT_90 TIME_LIMIT_80 TIME_LIMIT_50"
)
_CONDITION = r"(?:singleton|after(?:any|burstbuffer|corr|notok|ok)?(?::\d+(?:_(?:\d+|\*))?(?:\+\d+)?)+)"
_DEPENDENCY = re.compile(rf"{_CONDITION}(?:(?:,{_CONDITION})*|(?:\?{_CONDITION})*)")
_GPUS = re.compile(r"(?:gpu:)?(?:([\w.+-]+):)?(\d{1,18})", re.ASCII)
_LONGEST_LIMIT = 36500 * units.DAY
_MOST_DIGITS = 100
_MOST_ENTRIES, _MOST_CHARACTERS = 100_000, 10_000_000


class Expected(Exception):
    """The value is not what the option takes. The argument says what it does take."""


class TooLong(Expected):
    """A list is past the limits."""


def as_integer(value: object) -> int | None:
    if isinstance(value, str):
        return int(value) if re.fullmatch(r" *-?[0-9]{1,18} *", value) else None
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        return None
    return int(value) if abs(int(value)) < 10**_MOST_DIGITS else None


def integer(least: int, most: int | None = None) -> Check:
    def check(value: object) -> int:
        number = as_integer(value)
        if number is None or number < least or (most is not None and number > most):
            raise Expected(f"a whole number from {least} " + ("up" if most is None else f"to {most}"))
        return number

    return check


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise Expected("True or False")
    return value


def one_of(*choices: str | bool) -> Check:
    def check(value: object) -> str | bool:
        for choice in choices:
            if isinstance(value, type(choice)) and value == choice:
                return choice
        raise Expected(" or ".join(map(repr, choices)))

    return check


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise Expected("a string")
    if "\ufffd" in value:
        raise Expected("text without U+FFFD, which replaces bytes that are not UTF-8; save the file as UTF-8")
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(value):
            return str.__str__(value)
    raise Expected("text without NUL or unencodable characters")


def line(value: object) -> str:
    """Text that fits in a ``#SBATCH`` directive."""
    text = _text(value)
    if not text.strip():
        raise Expected("text that is not empty, or None to leave the option out")
    if "\n" in text or "\r" in text:
        raise Expected("text without a line break, which Slurm cannot carry")
    return text


def label(value: object) -> str:
    """Like ``line``, but a number is accepted too, since accounts and the like are often named by one."""
    return line(value if isinstance(value, str) or as_integer(value) is None else str(value))


def _each(value: object, check: Callable[[object], str]) -> list[str]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [check(value)]
    return list(map(check, _entries(value)))


def _entries(value: Iterable[Any]) -> Iterator[Any]:
    """Every list in an option is read through this, since an iterable may never end."""
    characters = 0
    for count, entry in enumerate(value, 1):
        characters += len(entry) if isinstance(entry, str) else 0
        if count > _MOST_ENTRIES or characters > _MOST_CHARACTERS:
            raise TooLong(
                f"a list that ends, of at most {_MOST_ENTRIES:,} entries and {_MOST_CHARACTERS:,} characters"
            )
        yield entry


def commands(value: object) -> list[str]:
    """Splits text into lines if each is plainly a whole command, so that each one's status is checked."""
    split: list[str] = []
    for text in _each(value, _text):
        split += text.split("\n") if all(map(_stands_alone, text.split("\n"))) else [text]
    return [text for text in split if text.strip()]


def _stands_alone(shell_line: str) -> bool:
    try:
        shlex.split(shell_line, comments=True)
    except ValueError:
        return False
    balanced = all(shell_line.count(a) == shell_line.count(b) for a, b in ("()", "{}", "[]"))
    return balanced and shell_line.count("`") % 2 == 0 and not _SPANS_LINES.search(shell_line)


def lines(value: object) -> list[str]:
    return _each(value, line)


def comma_list(value: object) -> str | None:
    return ",".join(_each(value, label)) or None


def names(value: object) -> list[str]:
    return [name.strip() for name in (comma_list(value) or "").split(",") if name.strip()]


def words(value: object) -> list[str]:
    """A command's words. A string is split as a shell would split it, but nothing in it is expanded."""
    if not isinstance(value, str):
        return _each(value, lambda word: _text(word) if as_integer(word) is None else str(word))
    try:
        split = shlex.split(_text(value))
    except ValueError:
        raise Expected("a list of words, or a string whose quotes are closed") from None
    if _SHELL_OPERATORS.intersection(split):
        raise Expected("the words of one command; shell text belongs in setup_commands")
    return split


def flags(value: object) -> list[str]:
    """Like ``words``, but an entry such as ``"--mpi pmix"`` is a flag and its value."""
    split: list[str] = []
    for word in words(value):
        split += word.split(maxsplit=1) if re.match(r"-[\w-]+ ", word) else [word]
    return split


def command_template(value: object) -> list[str]:
    template = words(value)
    if not any("{script}" in word for word in template):
        raise Expected("a command that has {script} in it, such as 'bash -l {script}'")
    return template


def snapshot(value: object) -> bool | list[str]:
    try:
        if isinstance(value, bool):
            return value
        return [os.path.abspath(os.path.expanduser(path)) for path in lines(value)]
    except TooLong:
        raise
    except Expected:
        raise Expected("True, False, or the files and folders to freeze") from None


def host(value: object) -> str:
    if not re.fullmatch(r"[^\s-]\S*", line(value)):
        raise Expected("a host as ssh takes it, such as 'mycluster' or 'me@login.example.org'")
    return line(value)


def container_runtime(value: object) -> str:
    if os.path.basename(line(value)) not in CONTAINER_RUNTIMES:
        raise Expected(f"{', '.join(map(repr, CONTAINER_RUNTIMES))}, or the path of one of these")
    return line(value)


def mounts(value: object) -> list[str]:
    given = lines(value)
    if not all(re.fullmatch(r"[^:,]+(:/[^:,]*)?(:r[ow])?", mount) for mount in given):
        raise Expected("mounts such as '/data', '/data:ro' or '/data:/inside:ro', with no comma")
    return given


def _seconds(value: object, bare_unit: int) -> int | None:
    if isinstance(value, timedelta):
        return math.ceil(value.total_seconds())
    if (number := as_integer(value)) is not None:
        return number * bare_unit
    return units.parse_duration(value) if isinstance(value, str) else None


def time_limit(value: object) -> int:
    """Returns seconds. Zero means no limit."""
    if as_integer(value) == 0 or (isinstance(value, str) and value.strip().upper() == "UNLIMITED"):
        return 0
    seconds = _seconds(value, units.MINUTE)
    if seconds is None or not 0 < seconds <= _LONGEST_LIMIT:
        raise Expected(
            "a positive timedelta, whole minutes, or text such as '90m', '1d12h', '2:30:00' or '1-12'; "
            "only 0 or 'UNLIMITED' means no limit"
        )
    return seconds


def signal_delay(value: object) -> int:
    seconds = _seconds(value, 1)
    if seconds is None or not 0 < seconds <= 65535:
        raise Expected(
            "1 to 65535 seconds, as a number, a timedelta or text such as '2m'; "
            "signal=None turns the warning off"
        )
    return seconds


def moment(value: object) -> str:
    """A ``datetime`` keeps its offset from UTC. If it has no zone, it is in this machine's."""
    if isinstance(value, datetime):
        try:
            return (value if value.tzinfo else value.astimezone()).isoformat(timespec="seconds")
        except (OverflowError, ValueError):
            raise Expected("a date that this machine's calendar has, or None to leave it out") from None
    if isinstance(value, timedelta):
        return f"now+{max(0, math.ceil(value.total_seconds()))}"
    return line(value)


def size(value: object) -> int:
    """Returns the size in MiB."""
    mebibytes = as_integer(value)
    if mebibytes is None and isinstance(value, str):
        mebibytes = units.parse_size(value)
    if mebibytes is None or mebibytes < 0:
        raise Expected("whole MiB, or text such as '512M', '4G', '4 GiB' or '1.5G'")
    return mebibytes


def sizes_by_name(value: object) -> dict[str, int | None]:
    if not isinstance(value, Mapping):
        raise Expected("a mapping such as {'a100': '80G'}")
    return {label(name): None if amount is None else size(amount) for name, amount in value.items()}


def switch_or_size(value: object) -> bool | int:
    return value if isinstance(value, bool) else size(value)


def pattern_with_a_group(value: object) -> str:
    with contextlib.suppress(re.error):
        if re.compile(line(value)).groups == 1:
            return line(value)
    raise Expected(r"a regular expression whose one group is the gigabytes, such as 'gpu(\d+)g'")


def gpus(value: object) -> tuple[str | None, int]:
    """The type, if one is named, and the count."""
    is_readable = isinstance(value, str) or as_integer(value) is not None
    match = _GPUS.fullmatch(str(value).strip()) if is_readable else None
    if not match:
        raise Expected("a count such as 2, or a type and a count such as 'a100:2'")
    return match[1], int(match[2])


def gres(value: object) -> list[str]:
    entries = [entry.strip() for entry in (comma_list(value) or "").split(",") if entry]
    entries = [re.sub("^gres[:/]", "", entry) for entry in entries if entry.lower() != "none"]
    entries = [f"gpu:{entry}" if entry.isdecimal() else entry for entry in entries]
    if not all(re.fullmatch(r"[A-Za-z][\w./+-]*(:[\w.+-]{1,100}){0,2}", entry) for entry in entries):
        raise Expected("resources as name[:type][:count], such as 'gpu:a100:2' or ['gpu:1', 'nvme:100G']")
    return entries


def is_on_a_gpu(gres_entry: str) -> bool:
    return gres_entry.partition(":")[0] in ("gpu", *PARTS_OF_A_GPU)


def gpu_flag(value: object) -> str:
    if value not in ("--gres", "--gpus", "gres", "gpus"):
        raise Expected("'--gres' or '--gpus'")
    return f"--{str(value).lstrip('-')}"


def without_batch_prefix(signal_text: str) -> str:
    """sbatch's ``B:`` may be joined with its ``R:``, in either order."""
    return re.sub(r"(?i)^(?:B:|(R)B(:)|B(R:))", r"\1\2\3", signal_text.strip())


def warning_signal(value: object) -> str:
    if isinstance(value, str) and value.upper().startswith("R:"):
        raise Expected("no R: here; sbatch_flags takes it, as in ['--signal=R:USR1@60']")
    for name in WARNING_SIGNALS:
        by_name = isinstance(value, str) and value.strip().upper().removeprefix("SIG") == name
        if by_name or as_integer(value) == signal.Signals[f"SIG{name}"]:
            return name
    raise Expected(f"a signal, its name or its number, out of {', '.join(WARNING_SIGNALS)}")


def constraint(value: object) -> str | None:
    terms = lines(value)
    if len(terms) < 2:
        return "".join(terms) or None
    # Slurm reads left to right, with no precedence and no nested parentheses.
    if any("|" in term and "(" in term and not re.fullmatch(r"\([^()]*\)", term) for term in terms):
        raise Expected("one string, since Slurm cannot nest the parentheses that this list would need")
    return "&".join(f"({term})" if "|" in term and term[0] not in "([" else term for term in terms)


def dependency(value: object) -> list[str] | None:
    """Slurm's conditions, and the folders of sweeps, which alone begin with a slash."""
    is_one = _is_sweep(value) or isinstance(value, str) or not isinstance(value, Iterable)
    parts: list[Any] = [value] if is_one else list(_entries(value))  # type: ignore[arg-type]
    folders = [str(part.folder) for part in parts if _is_sweep(part)]
    others = [part for part in parts if not _is_sweep(part)]
    text = comma_list(others) if all(isinstance(part, str) for part in others) else "not text"
    # Slurm takes a bare id as "afterany", which is seldom what a number means.
    if text and not _DEPENDENCY.fullmatch(text):
        raise Expected(
            "a whole Sweep, or conditions such as 'afterok:123' or 'singleton', "
            "in a list or joined by ',' (all) or '?' (any)"
        )
    if folders and "?" in (text or ""):
        raise Expected("no '?' beside a Sweep, as Slurm cannot mix any-of with all-of")
    return [*filter(None, [text]), *folders] or None


def _is_sweep(value: object) -> bool:
    return hasattr(type(value), "job_ids") and hasattr(type(value), "folder")


def priority(value: object) -> int | str:
    number = as_integer(value)
    if number is not None and number >= 0:
        return number
    if isinstance(value, str) and value.upper() == "TOP":
        return "TOP"
    raise Expected("a whole number from 0 up, or 'TOP'")


def mail_type(value: object) -> str | None:
    events = (comma_list(value) or "").upper().replace(" ", "")
    if events and not set(events.split(",")) <= set(_MAIL_EVENTS.split()):
        raise Expected(f"one or more of {_MAIL_EVENTS.replace(' ', ', ')}")
    return events or None


def variable_name(value: object) -> str:
    if not isinstance(value, str) or not _VARIABLE.fullmatch(value):
        raise Expected(f"a variable name of letters, digits and underscores, which {value!r} is not")
    if value in _READ_ONLY_IN_BASH or value in (ELEMENT_VARIABLE, ATTEMPT_VARIABLE):
        raise Expected(f"another variable than {value}, which is reserved")
    return value


def environment(value: object) -> dict[str, str | None]:
    if not isinstance(value, Mapping):
        raise Expected("a mapping from variable names to values")
    variables: dict[str, str | None] = {}
    for name, content in value.items():
        try:
            text = str(content) if isinstance(content, numbers.Real) else content
            variables[name] = None if text is None else _text(text)
        except Expected as expected:
            raise Expected(f"for {name}: a number, a path or {expected}") from None
        variable_name(name)
    return variables


def plain(value: object) -> str | bool | None:
    """The value of an sbatch option that only Slurm needs to understand."""
    return value or None if isinstance(value, bool) else comma_list(value)
