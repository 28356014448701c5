"""The commands that tell what a sweep has cost and where it came from: ``usage`` and ``show``."""

from __future__ import annotations

import dataclasses
import json
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import picklesubmit as ps

from .._support import printable
from .common import ABOUT_NAME, folder_option, json_option, name_argument, trust_option

_WIDTH = 110


@click.command(epilog=ABOUT_NAME)
@name_argument
@folder_option
@trust_option
@json_option
def usage(name: str, folder: Path | None, trust: bool, as_json: bool) -> None:
    """Show the hours allocated, what the tasks used, and options for the next run."""
    found = ps.load(name, folder=folder, trust=trust).usage()
    print(json.dumps(dataclasses.asdict(found), indent=2) if as_json else found)


@click.command(epilog=ABOUT_NAME)
@name_argument
@folder_option
@trust_option
@json_option
def show(name: str, folder: Path | None, trust: bool, as_json: bool) -> None:
    """Show who submitted a sweep, from which commit, and with which options and packages."""
    submissions = ps.load(name, folder=folder, trust=trust).provenance
    if as_json:
        print(json.dumps(submissions, indent=2))
        return
    for earlier, own in zip([{}, *submissions], submissions, strict=False):
        print(f"submission {own['submission']}")
        for label, text in _lines(own, earlier):
            line = f"  {label:10}{printable(text)}".replace("\n", "\\n")
            indented = textwrap.fill(line, _WIDTH, subsequent_indent=" " * 12, break_on_hyphens=False)
            print(indented if label == "packages" else line)


def _lines(own: dict[str, Any], earlier: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "when", own["time"]
    if own["user"]:
        yield "who", f"{own['user']} on {own['host']}, in {own['directory']}"
        yield "command", shlex.join(own["command"]) if own["command"] else "a notebook or a prompt"
        yield "code", _code(own)
    yield "tasks", f"{own['tasks']:,} on {'Slurm' if own['backend'] == 'slurm' else 'the same machine'}"
    yield "options", ", ".join(f"{name}={value!r}" for name, value in own["options"].items())
    if own["python"]:
        yield "python", f"{own['python']} on {own['node']}, with picklesubmit {own['picklesubmit']}"
        listed = " ".join(f"{name}=={version}" for name, version in own["packages"].items())
        yield "packages", "as above" if own["packages"] == earlier.get("packages") else listed or "none"


def _code(own: dict[str, Any]) -> str:
    if own["code_from"] != own["submission"]:
        return f"that of submission {own['code_from']}"
    if not (git := own["git"]):
        return "not in a git repository"
    changes = {True: " with uncommitted changes", False: "", None: ", perhaps with changes"}[git["dirty"]]
    return f"commit {git['commit'] or 'unknown'}{changes}, of {git['remote'] or git['repository']}"
