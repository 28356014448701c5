"""The commands that look after stored sweeps."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.text import Text

import picklesubmit as ps

from .._support import (
    COLOURS,
    brief_metrics,
    host_with_more,
    is_unused_since,
    latest_metrics,
    needed_by_live,
    only_looking,
    parse_duration,
    printable,
)
from .common import (
    ABOUT_NAME,
    EXIT_NEGATIVE,
    EXIT_UNFINISHED,
    complete_name,
    console,
    folder_option,
    json_option,
    keywords,
    name_argument,
    plain,
    print_brief,
    print_table,
    set_option,
    task_named,
    trust_option,
    warn,
)
from .formats import FORMATS
from .json_values import for_json
from .logs import logs
from .reports import show, usage
from .tasks import debug, plot, tasks


@click.command("list")
@folder_option
@json_option
def list_sweeps(folder: Path | None, as_json: bool) -> None:
    """List the sweeps, oldest first."""
    rows: list[Any] = []
    for sweep in map(only_looking, ps.sweeps(folder)):
        with _skipping_on_error(sweep):
            rows.append(_describe(sweep) if as_json else _row(sweep))
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print_table(("name", "submitted", "tasks", "folder"), rows)
    else:
        print(printable(f"No sweeps in {folder or '.picklesubmit'}."))


@click.command(epilog=ABOUT_NAME)
@name_argument
@click.option("--watch", is_flag=True, help="Show progress until every task has ended.")
@folder_option
@trust_option
@json_option
def status(name: str, watch: bool, folder: Path | None, trust: bool, as_json: bool) -> None:
    """Count the tasks by state, show the best with their arguments, and say why they wait or failed."""
    sweep = ps.load(name, folder=folder, trust=trust)
    if watch:
        sweep.wait()
    counts, failures = sweep.status(), sweep.failures()
    reasons = sorted({task.reason for task in sweep if task.reason}) if counts["pending"] else []
    finishing = sweep.finishing()
    if as_json:
        details = {
            "pending_reasons": reasons,
            "finishing": finishing,
            "failures": [vars(group) for group in failures],
        }
        latest = list(map(for_json, latest_metrics(sweep)))
        print(json.dumps(_describe(sweep) | details | {"latest": latest}, indent=2))
    else:
        console().print(plain(sweep.name, "bold"), _counts(sweep), sep=": ")
        console().print(
            plain(f"jobs {', '.join(sweep.job_ids) or 'none'} in {sweep.folder}", "dim"), soft_wrap=True
        )
        lines = [f"pending: {reason}" for reason in reasons]
        lines += [f"finishing: task {index} waits for {awaited}" for index, awaited in finishing.items()]
        for line in [*lines, *(group.heading for group in failures)]:
            console().print(plain(line), soft_wrap=True)
        if brief := brief_metrics(sweep):
            print_brief(brief)
    sys.exit(EXIT_UNFINISHED if sweep.is_live() else EXIT_NEGATIVE if failures else 0)


@click.command(epilog=f"{ABOUT_NAME} INDICES are tasks. Without them, the whole sweep is cancelled.")
@name_argument
@click.argument("indices", nargs=-1)
@folder_option
@trust_option
def cancel(name: str, indices: tuple[str, ...], folder: Path | None, trust: bool) -> None:
    """Stop tasks that have not ended. Stored results stay."""
    sweep = only_looking(ps.load(name, folder=folder, trust=trust))
    before, was_live = sweep.status()["cancelled"], sweep.is_live()
    sweep.cancel([task_named(sweep, index).index for index in indices] if indices else None)
    count = sweep.status()["cancelled"] - before
    print(
        "Cancelled the hidden tasks."
        if was_live and not (count or indices)
        else f"Cancelled {count} task(s)."
    )


@click.command(epilog=ABOUT_NAME)
@name_argument
@click.option("--only", multiple=True, help="An index or an error's type. May be repeated.")
@click.option("--time", "time_limit", help="A new time limit.")
@click.option("--mem", help="A new memory limit.")
@set_option
@folder_option
@trust_option
def retry(
    name: str,
    only: tuple[str, ...],
    time_limit: str | None,
    mem: str | None,
    others: tuple[str, ...],
    folder: Path | None,
    trust: bool,
) -> None:
    """Run the failed and cancelled tasks again, with their stored code."""
    sweep = ps.load(name, folder=folder, trust=trust)
    options = keywords(others, time=time_limit, mem=mem)
    # A task that waits for room in the queue has no job, before the retry or after it.
    earlier = {task: (task.job_id, task.done()) for task in sweep}
    sweep.retry(only=_selected(sweep, only) if only else None, **options)
    count = sum(
        task.job_id != job or (had_ended and not task.done()) for task, (job, had_ended) in earlier.items()
    )
    print(f"Submitted {count} task(s) again." if count else "Nothing to retry.")


@click.command(epilog=ABOUT_NAME)
@name_argument
@click.option("--output", "-o", type=click.Path(path_type=Path), help="A file, not the standard output.")
@click.option(
    "--format", "form", type=click.Choice(list(FORMATS)), help="The default is csv, or json for a .json file."
)
@folder_option
@trust_option
def export(name: str, output: Path | None, form: str | None, folder: Path | None, trust: bool) -> None:
    """Write a row for each task: its arguments, results, latest metrics and state."""
    form = form or ("json" if output and output.suffix == ".json" else "csv")
    text = FORMATS[form](ps.load(name, folder=folder, trust=trust).to_dict())
    if output:
        # Spreadsheets need the byte order mark to read a CSV file as UTF-8.
        output.write_bytes(text.encode("utf-8-sig" if form == "csv" else "utf-8", errors="backslashreplace"))
    else:
        text = text.encode(sys.stdout.encoding, errors="backslashreplace").decode(sys.stdout.encoding)
        sys.stdout.write(printable(text) if sys.stdout.isatty() else text)


@click.command(epilog="With NAMES, only the sweeps of those names or folders are deleted.")
@click.argument("names", nargs=-1, shell_complete=complete_name)
@click.option("--older-than", metavar="7d", help="Only sweeps that have not been used for that long.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@folder_option
def clean(names: tuple[str, ...], older_than: str | None, yes: bool, folder: Path | None) -> None:
    """Delete sweeps that have ended and that no live sweep needs, with their results and logs."""
    age = 0 if older_than is None else parse_duration(older_than)
    if age is None:
        raise click.BadParameter("expected a duration such as 12h or 7d", param_hint="--older-than")
    wanted, cutoff = {*names, *map(os.path.abspath, names)}, time.time() - age

    def is_chosen(sweep: ps.Sweep[Any]) -> bool:
        is_wanted = not names or bool({sweep.name, sweep.folder.name, str(sweep.folder)} & wanted)
        return is_wanted and (not age or is_unused_since(sweep, cutoff))

    def deletable(sweeps: list[ps.Sweep[Any]], *, announce: bool) -> list[ps.Sweep[Any]]:
        needed, found = functools.cache(lambda: needed_by_live(folder)), []
        for sweep in sweeps:
            with _skipping_on_error(sweep):
                if is_chosen(sweep):
                    why = _reason_to_keep(sweep, needed)
                    if why or announce:
                        verdict = f"keep ({why})" if why else "delete"
                        console().print(plain(f"{verdict} {sweep.folder.name}"), _counts(sweep))
                    found += [] if why else [sweep]
        return found

    if not (doomed := deletable(list(map(only_looking, ps.sweeps(folder))), announce=True)):
        print("Nothing to delete.")
        sys.exit(EXIT_NEGATIVE if names else 0)
    if not yes:
        click.confirm(f"Delete {len(doomed)} sweep(s), with their results?", abort=True)
        doomed = deletable(doomed, announce=False)  # Somebody may have used them while we waited.
    for sweep in doomed:
        with _skipping_on_error(sweep):
            if not sweep.is_live():  # Deleting the others has taken time too.
                sweep.delete()


COMMANDS = [list_sweeps, status, tasks, logs, debug, cancel, retry, export, plot, usage, show, clean]


@contextlib.contextmanager
def _skipping_on_error(sweep: ps.Sweep[Any]) -> Iterator[None]:
    """A sweep that is damaged, untrusted or deleted meanwhile must not stop a command for all the others."""
    try:
        yield
    except (ps.PickleSubmitError, OSError) as error:
        warn(f"Skipping the sweep in {sweep.folder}. {error}")


def _reason_to_keep(sweep: ps.Sweep[Any], needed: Callable[[], dict[str, str]]) -> str | None:
    if sweep.is_live():
        return "live"
    if sweep.finishing():
        return "finishing"
    if follower := needed().get(sweep.folder.name):
        return f"needed by {follower}"
    return (host := host_with_more(sweep)) and f"added to on {host}, so clean it there"


def _selected(sweep: ps.Sweep[Any], selectors: tuple[str, ...]) -> list[int]:
    """The indices that ``--only`` names. The command ends here if no task has one of the error types."""
    failures, chosen = sweep.failures(), set()
    for selector in selectors:
        matching = [index for group in failures if group.type == selector for index in group.indices]
        if not matching and not selector.isdecimal():
            types = printable(", ".join(dict.fromkeys(group.type for group in failures))) or "none"
            print(f"No task failed with {selector}, so nothing was retried. The errors are: {types}.")
            sys.exit(EXIT_NEGATIVE)
        chosen.update(matching or [int(selector)])
    return sorted(chosen)


def _row(sweep: ps.Sweep[Any]) -> list[Text]:
    name = f"{sweep.name} (dry run)" if sweep.dry_run else sweep.name
    return [
        plain(name),
        plain(f"{sweep.created:%Y-%m-%d %H:%M}"),
        _counts(sweep),
        plain(sweep.folder.name, "dim"),
    ]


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
