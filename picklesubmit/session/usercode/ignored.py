"""Asking git which files it ignores, so that keys and other secrets are not frozen or uploaded."""

from __future__ import annotations

import functools
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable

from ...errors import warn
from ..settings import settings
from . import git


def ignored_by_git(paths: Iterable[str]) -> set[str]:
    """The paths that git ignores. A link counts if git ignores either the link or its target."""
    repository_of, real = functools.cache(git.repository_of), functools.cache(os.path.realpath)
    # By repository and by the name that git knows, the paths that depend on the answer.
    questions: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        # git refuses a path that goes through a link, so it is asked about each link on the way.
        steps, step = [os.path.realpath(path)], os.path.abspath(path)
        while (folder := os.path.dirname(step)) != step:
            if os.path.islink(step):
                steps.append(os.path.join(real(folder), os.path.basename(step)))
            step = folder
        for step in steps:
            if repository := repository_of(os.path.dirname(step)):
                questions[repository][step].append(path)
    return {
        path
        for repository, by_name in questions.items()
        for name in _ask(repository, list(by_name))
        for path in by_name[name]
    }


def _ask(repository: str, names: list[str]) -> list[str]:
    """The names that git ignores. If git fails, all of them count, since any may be a secret."""
    try:
        given = b"\0".join(map(os.fsencode, names))
        reply = git.run(
            repository, "check-ignore", "--stdin", "-z", given=given, timeout=settings.command_timeout
        )
        if reply.returncode in (0, 1):
            return [os.fsdecode(name) for name in reply.stdout.split(b"\0") if name]
        problem = reply.stderr.decode(errors="replace").strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    warn(
        f"git cannot tell which files of {repository} it ignores, so no data file there is frozen or sent to "
        f"another host. Name those that should be in snapshot=[...]. The error was: {problem}"
    )
    return names
