"""Which tasks ran with other options, variables or versions than today's call would give them."""

from __future__ import annotations

import functools
import json
import os
import platform
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...picklerunner.dependencies import entries, named
from ...picklerunner.dependencies.entries import Entry
from ...picklerunner.system.user_modules import user_modules
from ..hosts import inherited
from ..hosts.connection import host_for
from ..store.descriptions import PYTHON_VERSION, Submission
from ..tracking.snapshots import SweepSnapshot
from .change import Change, Changes, merged
from .used import Used

# Beside ``environment`` and the working directory, these options decide what a task computes.
_OF_THE_PROGRAM = (
    *("setup_commands", "container", "container_mounts"),
    *("python", "python_command_prefix", "command_prefix"),
)
# These -X options concern the start of this very process, or this machine.
_OWN_OPTIONS = ("importtime", "frozen_modules", "presite", "pycache_prefix", "showrefcount", "cpu_count")
_FLAG_THAT_COUNTS = re.compile(r"-O+|-Xutf8.*")


class Environment(NamedTuple):
    """What surrounds the tasks of a submission, as far as the client knows it."""

    asked: Mapping[str, Any]
    working_directory: str
    # The digest of each variable that the tasks inherit.
    variables: dict[str, str]
    # The stamp of the container's image, and of each file that the set-up commands name.
    setup_files: dict[str, Any]

    @classmethod
    def of(cls, options: Mapping[str, Any], working_directory: str, salt: str) -> Environment:
        host = host_for(options)
        facts = host.facts()
        variables = inherited.digests(facts.environment, salt)
        words, _ = named.words_of_command("\n".join(options.get("setup_commands", ())))
        expanded = (re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/)", lambda _: facts.home, word) for word in words)
        paths = sorted(
            {os.path.join(working_directory, w) for w in (*expanded, options.get("container")) if w}
        )
        stamps = zip(paths, host.look([("stamp_if_readable", path) for path in paths]), strict=True)
        return cls(options, working_directory, variables, {path: stamp for path, stamp in stamps if stamp})


def changed_options(submission: Submission, asked: Mapping[str, Any], working_directory: str) -> list[Change]:
    old = _of_program(submission.asked, submission.runner_settings().working_directory)
    new = _of_program(asked, working_directory)
    return [Change.to(name, new.get(name)) for name in {**old, **new} if old.get(name) != new.get(name)]


def changed_environment(
    sweep: SweepSnapshot, used: Used, tasks: Collection[int], today: Environment, texts: Collection[str]
) -> Changes:
    """``texts`` are the short strings in the stored code and arguments."""
    changes: Changes = {}
    variables: dict[int, dict[str, Change]] = {}

    @functools.cache
    def may_be_read(number: int) -> list[Change]:
        """For a task that has not ended or has copied the environment: those whose names are in the code."""
        words = _words_in_code(texts)
        prefixes = tuple(word for word in words if word.endswith("_") and word.isupper())
        return [
            change for name, change in variables[number].items() if name in words or name.startswith(prefixes)
        ]

    for number, owned in sweep.by_owner(tasks).items():
        submission = sweep.submissions[number].submission
        variables[number] = _changed_variables(submission, today)
        if found := [*_changed_setup(submission, today), *_changed_python(submission, today.asked)]:
            changes |= dict.fromkeys(owned, found)
        if unfinished := [task for task in owned if variables[number] and not sweep.verdict(task).final]:
            changes |= dict.fromkeys(unfinished, found + may_be_read(number))

    def examine(submission: Submission, entry: Entry) -> Iterator[Change]:
        if entry.kind == entries.VARIABLE and (changed := variables.get(submission.number)):
            if entry.name == entries.ALL_VARIABLES:
                yield from may_be_read(submission.number)
            elif entry.name in changed:
                yield changed[entry.name]

    return merged(changes, used.concerning(tasks, examine) if any(variables.values()) else {})


def runs_clients_python(options: Mapping[str, Any]) -> bool:
    return not options.keys() & {"python", "container", "host"}


def python_flags(options: Mapping[str, Any]) -> list[str]:
    """The flags that tasks inherit. -E, -I and -S are left out, since they would undo the set-up."""
    counts = {"O": sys.flags.optimize, "b": sys.flags.bytes_warning, "B": sys.flags.dont_write_bytecode}
    counts["s"] = sys.flags.no_user_site and runs_clients_python(options)
    extras = {name: value for name, value in sys._xoptions.items() if name not in _OWN_OPTIONS}
    return [
        *(f"-{letter * count}" for letter, count in counts.items() if count),
        *(f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sorted(extras.items())),
    ]


def _of_program(asked: Mapping[str, Any], working_directory: str) -> dict[str, Any]:
    parts = {name: asked.get(name) for name in _OF_THE_PROGRAM}
    # Which alternative is chosen is a matter of placement, but what each of them sets up is not.
    alternatives = (_of_program(entry, entry.get("chdir", "")) for entry in asked.get("alternatives") or ())
    parts["alternatives"] = sorted({json.dumps(entry, sort_keys=True) for entry in alternatives if entry})
    is_here = working_directory and "host" not in asked
    parts["the working directory"] = os.path.realpath(working_directory) if is_here else working_directory
    variables = {f"environment[{name!r}]": value for name, value in (asked.get("environment") or {}).items()}
    # They are compared with what was read from JSON, in which a tuple is a list.
    return variables | {name: json.loads(json.dumps(value)) for name, value in parts.items() if value}


def _changed_setup(submission: Submission, today: Environment) -> Iterator[Change]:
    yield from changed_options(submission, today.asked, today.working_directory)
    for path, stamp in submission.setup_files.items():
        if today.setup_files.get(path, stamp) != stamp:
            yield Change.to(f"file {path}", today.setup_files[path])


def _changed_python(submission: Submission, asked: Mapping[str, Any]) -> Iterator[Change]:
    old, new = submission.python_version, PYTHON_VERSION
    if submission.python_release and runs_clients_python(asked):
        old, new = submission.python_release, platform.python_version()
    if old != new:
        yield Change.to(f"Python ({old}, now {new})", new)
    if submission.python_flags is not None:
        old, new = (
            " ".join(flag.removesuffix("=1") for flag in flags if _FLAG_THAT_COUNTS.fullmatch(flag)) or "none"
            for flags in (submission.python_flags, python_flags(asked))
        )
        if old != new:
            yield Change.to(f"Python's flags ({old}, now {new})", new)


def _changed_variables(submission: Submission, today: Environment) -> dict[str, Change]:
    old, new = submission.variables, today.variables
    if old is None:
        return {}
    inherited = {**old, **new}.keys() - (submission.options.get("environment") or {}).keys()
    changed = (name for name in inherited if old.get(name) != new.get(name))
    return {name: Change.to(f"variable {name}", new.get(name)) for name in sorted(changed)}


def _words_in_code(texts: Collection[str]) -> set[str]:
    files = filter(os.path.isfile, user_modules().values())
    sources = (Path(file).read_text("utf-8", "replace") for file in files)
    return set(re.findall(r"\w+", "\n".join([*texts, *sources])))
