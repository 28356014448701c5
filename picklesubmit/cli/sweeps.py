"""The commands that look after stored sweeps."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

import picklesubmit as ps

from ..options.units import parse_duration
from ..session.display.overview import COLOURS
from .common import EXIT_NEGATIVE, EXIT_UNFINISHED, AsJson, Folder, Others, console, keywords, plain
from .formats import FORMATS

Name = Annotated[str, typer.Argument(help="A sweep's name, which gives its newest sweep, or its folder.")]
Trust = Annotated[bool, typer.Option("--trust", help="Open a sweep that another user could have written.")]


def list_sweeps(folder: Folder = None, as_json: AsJson = False) -> None:
    """List the sweeps, oldest first."""
    sweeps = ps.sweeps(folder)
    if as_json:
        print(json.dumps([_describe(sweep) for sweep in sweeps], indent=2))
    elif not sweeps:
        print(f"No sweeps in {folder or '.picklesubmit'}.")
    else:
        table = Table("name", "submitted", "tasks", "folder", box=None, pad_edge=False)
        table.columns[-1].overflow = "fold"
        for sweep in sweeps:
            name = plain(sweep.name + " (dry run)" * sweep.dry_run)
            table.add_row(
                name, f"{sweep.created:%Y-%m-%d %H:%M}", _counts(sweep), Text(sweep.folder.name, "dim")
            )
        console().print(table)


def status(
    name: Name,
    watch: Annotated[bool, typer.Option("--watch", help="Show progress until every task has ended.")] = False,
    folder: Folder = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Count the tasks by state, and say why they wait or failed."""
    sweep = ps.load(name, folder=folder, trust=trust)
    if watch:
        sweep.wait()
    counts, failures = sweep.status(), sweep.failures()
    reasons = sorted({task.reason for task in sweep if task.reason}) if counts["pending"] else []
    if as_json:
        details = {"pending_reasons": reasons, "failures": [vars(group) for group in failures]}
        print(json.dumps(_describe(sweep) | details, indent=2))
    else:
        console().print(plain(sweep.name, "bold"), _counts(sweep), sep=": ")
        console().print(
            Text(f"jobs {', '.join(sweep.job_ids) or 'none'} in {sweep.folder}", "dim"), soft_wrap=True
        )
        for line in [*(f"pending: {reason}" for reason in reasons), *(group.heading for group in failures)]:
            console().print(plain(line), soft_wrap=True)
    raise typer.Exit(EXIT_UNFINISHED if sweep.is_live() else EXIT_NEGATIVE if failures else 0)


def logs(
    name: Name,
    index: Annotated[
        str | None, typer.Argument(help="One task or role. Without it, each line names its task.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the tasks end.")
    ] = False,
    grep: Annotated[str | None, typer.Option(metavar="RE", help="Only lines that match.")] = None,
    stderr: Annotated[bool, typer.Option("--stderr", help="The error stream, not the output.")] = False,
    folder: Folder = None,
    trust: Trust = False,
) -> None:
    """Print what the tasks have printed."""
    sweep = ps.load(name, folder=folder, trust=trust)
    try:
        pattern = re.compile(grep or "")
    except re.error as error:
        raise typer.BadParameter(f"not a regular expression: {error}", param_hint="--grep") from None
    matched = False
    for task, line in _lines(list(sweep) if index is None else [_task(sweep, index)], stderr, follow):
        if pattern.search(line):
            matched = True
            print(f"[{task.index}] {line}" if index is None else line, flush=follow)
    raise typer.Exit(EXIT_NEGATIVE if grep and not matched else 0)


def cancel(
    name: Name,
    indices: Annotated[list[str] | None, typer.Argument(help="Tasks. Without them, the whole sweep.")] = None,
    folder: Folder = None,
    trust: Trust = False,
) -> None:
    """Stop tasks that have not ended. Stored results stay."""
    sweep = ps.load(name, folder=folder, trust=trust)
    before, was_live = sweep.status()["cancelled"], sweep.is_live()
    sweep.cancel([_task(sweep, index).index for index in indices] if indices else None)
    count = sweep.status()["cancelled"] - before
    print(
        "Cancelled the hidden tasks."
        if was_live and not (count or indices)
        else f"Cancelled {count} task(s)."
    )


def retry(
    name: Name,
    only: Annotated[
        list[str] | None, typer.Option(help="An index or an error's type. May be repeated.")
    ] = None,
    time_limit: Annotated[str | None, typer.Option("--time", help="A new time limit.")] = None,
    mem: Annotated[str | None, typer.Option(help="A new memory limit.")] = None,
    others: Others = None,
    folder: Folder = None,
    trust: Trust = False,
) -> None:
    """Run the failed and cancelled tasks again, with their stored code."""
    sweep = ps.load(name, folder=folder, trust=trust)
    options = keywords(others, time=time_limit, mem=mem)
    failures = sweep.failures()
    chosen = set() if only else {index for group in failures for index in group.indices}
    for selector in only or ():
        matching = [index for group in failures if group.type == selector for index in group.indices]
        if not matching and not selector.isdecimal():
            types = ", ".join(dict.fromkeys(group.type for group in failures)) or "none"
            print(f"No task failed with {selector}, so nothing was retried. The errors are: {types}.")
            raise typer.Exit(EXIT_NEGATIVE)
        chosen.update(matching or [int(selector)])
    if not chosen:
        print("Nothing to retry.")
        raise typer.Exit
    sweep.retry(only=sorted(chosen), **options)
    print(f"Submitted {len(chosen)} task(s) again.")


def export(
    name: Name,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file, not the standard output.")
    ] = None,
    form: Annotated[str | None, typer.Option("--format", help="csv (the default) or json.")] = None,
    folder: Folder = None,
    trust: Trust = False,
) -> None:
    """Write a row for each task: its arguments, results and state."""
    form = form or ("json" if output and output.suffix == ".json" else "csv")
    if form not in FORMATS:
        raise typer.BadParameter("expected csv or json", param_hint="--format")
    text = FORMATS[form](ps.load(name, folder=folder, trust=trust).to_dict())
    if output:
        # Spreadsheets need the byte order mark to read a CSV file as UTF-8.
        output.write_bytes(text.encode("utf-8-sig" if form == "csv" else "utf-8", errors="replace"))
    else:
        sys.stdout.write(text)


def clean(
    names: Annotated[list[str] | None, typer.Argument(help="Only sweeps of these names.")] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="7d", help="Only sweeps submitted that long ago.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    folder: Folder = None,
) -> None:
    """Delete sweeps that have ended, with their results and logs."""
    age = 0 if older_than is None else parse_duration(older_than)
    if age is None:
        raise typer.BadParameter("expected a duration such as 12h or 7d", param_hint="--older-than")
    wanted = {*(names or ()), *map(os.path.abspath, names or ())}
    sweeps = [s for s in ps.sweeps(folder) if not names or {s.name, s.folder.name, str(s.folder)} & wanted]
    sweeps = [sweep for sweep in sweeps if datetime.now() - sweep.created >= timedelta(seconds=age)]
    doomed = [sweep for sweep in sweeps if not sweep.is_live()]
    for sweep in sweeps:
        console().print(
            "delete" if sweep in doomed else "keep (live)", Text(sweep.folder.name), _counts(sweep)
        )
    if not doomed:
        print("Nothing to delete.")
        raise typer.Exit(EXIT_NEGATIVE if names else 0)
    if not yes:
        typer.confirm(f"Delete {len(doomed)} sweep(s), with their results?", abort=True)
    for sweep in doomed:
        if not sweep.is_live():  # It may have been retried while the question stood.
            sweep.delete()


def _counts(sweep: ps.Sweep[Any]) -> Text:
    counts = sweep.status()
    parts = [Text(f"{count:,} {state}", COLOURS[ps.State(state)]) for state, count in counts.items()]
    if sweep.is_live() and not counts["pending"] + counts["running"]:
        parts.append(Text("hidden tasks are still live"))
    return Text(", ").join(parts or [Text("no tasks")])


def _describe(sweep: ps.Sweep[Any]) -> dict[str, Any]:
    counts = sweep.status()
    return {
        "name": sweep.name,
        "folder": str(sweep.folder),
        "created": sweep.created.astimezone().isoformat(timespec="seconds"),
        "dry_run": sweep.dry_run,
        "job_ids": sweep.job_ids,
        "tasks": len(sweep),
        "status": {state.value: counts[state] for state in ps.State},
    }


def _task(sweep: ps.Sweep[Any], index: str) -> ps.Task[Any]:
    try:
        return sweep[int(index) if re.fullmatch(r"-?[0-9]+", index) else index]
    except LookupError as error:
        raise ps.OptionError(error.args[0]) from None


def _lines(tasks: list[ps.Task[Any]], stderr: bool, follow: bool) -> Iterator[tuple[ps.Task[Any], str]]:
    printed = dict.fromkeys(tasks, 0)
    while printed:
        for task in list(printed):
            if follow and task.state == "pending":
                continue
            is_last = not follow or task.done()
            text = (task.stderr() if stderr else task.stdout())[printed[task] :]
            text = text if is_last else text[: text.rfind("\n") + 1]
            yield from ((task, line) for line in text.removesuffix("\n").split("\n") if text)
            printed[task] += len(text)
            if is_last:
                del printed[task]
        time.sleep(0.5 if printed else 0)
