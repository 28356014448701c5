"""Checking that another host can run a sweep, and finding the paths and the Python to use there."""

from __future__ import annotations

import os

from ...errors import OptionError, SubmitError
from ...options import paths
from ...options.layers import Layer
from ...picklerunner.format.layout import DEFAULT_FOLDER
from .connection import Connection, connection_for

_DESCRIBE = "import sys; print('picklesubmit-python %d.%d %s' % (sys.version_info[:2] + (sys.executable,)))"
_found: dict[tuple[Connection, str], tuple[str, str]] = {}


def resolve_remote_options(options: Layer, version: str) -> Layer:
    """The options with absolute paths on their host, and with a Python there that is of ``version``."""
    connection = connection_for(options)
    facts = connection.facts()
    if not facts.has_slurm:
        raise OptionError(
            f"host={options['host']!r} has no sbatch on its PATH, even in a login shell. "
            "Name the cluster's login node, or add Slurm's folder to PATH in ~/.bash_profile there."
        )
    resolved = paths.anchor({"chdir": "~", "remote_folder": DEFAULT_FOLDER} | options, facts.home, facts.home)
    if "container" not in resolved:
        resolved["python"] = _python(connection, resolved, version)
    return resolved


def _python(connection: Connection, options: Layer, version: str) -> str:
    """Set-up commands may change the Python, but run only on the node. The task then checks it itself."""
    given = options.get("python")
    may_change = any(map(options.get, ("setup_commands", "command_prefix", "python_command_prefix")))
    may_change |= "command_template" in options or "PATH" in options.get("environment", {})
    if given and may_change and os.sep not in given:
        return str(given)
    others = []
    for candidate in [given] if given else [f"python{version}", "python3", "python"]:
        if found := _look_up(connection, candidate, version):
            if found[0] == version:
                return candidate if given or may_change else found[1]
            others.append(f"{found[1]} is Python {found[0]}")
    if may_change and not (given and others):
        return str(given or "python3")
    problem = (
        others[0] if others else f"{f'python={given!r} cannot be run' if given else 'no Python was found'}"
    )
    raise OptionError(
        f"On {options['host']}, {problem}, but the tasks are pickled by Python {version}, and pickled code "
        f"needs the same minor version. Set python= to a Python {version} there."
    )


def _look_up(connection: Connection, python: str, wanted: str) -> tuple[str, str] | None:
    """That Python's version and path. Only the wanted version is cached, as the user may fix a wrong one."""
    if (connection, python) in _found:
        return _found[connection, python]
    reply = connection.run([python, "-c", _DESCRIBE])
    if reply.status is None:
        raise SubmitError(f"{reply.words}\nNothing was queued.")
    _, _, line = reply.stdout.rpartition("picklesubmit-python ")
    version, _, path = line.strip().partition(" ")
    if version == wanted:
        _found[connection, python] = _found[connection, path] = version, path
    return (version, path) if path else None
