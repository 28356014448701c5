"""``picklesubmit doctor``: a held job and a probe task, and what they show of the set-up."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.text import Text

import picklesubmit as ps

from .._support import look_for_job, reason_of
from .common import (
    EXIT_NEGATIVE,
    console,
    folder_option,
    host_option,
    keywords,
    plain,
    profile_option,
    set_option,
)

# Whether a check passed (None if that could not be told), what was checked, and what was seen.
Finding = tuple[bool | None, str, str]

_FOLDER, _PYTHON, _SIGNAL = "the node sees the folder", "the same Python", "the warning signal arrives"
_QUEUE, _CANCEL = "the queue shows the job", "the job can be cancelled"
# The probe sends itself the warning signal with scancel. Where it cannot, as in a container, it waits for
# the signal that Slurm sends before the time limit.
_PROBE = {
    "name": "doctor",
    "time": "2m",
    "signal_delay": 75,
    "workers": None,
    "task_time": None,
    "retries": 0,
}
_SECONDS_FOR_SIGNAL = 90
_SECONDS_FOR_QUEUE = 10
_MARKS = {True: ("ok     ", "green"), False: ("FAILED ", "bold red"), None: ("unknown", "yellow")}


@click.command(short_help="Try the cluster out, with a held job and a probe task.")
@profile_option
@host_option
@set_option
@folder_option
@click.option("--timeout", type=float, default=600, show_default=True, help="Seconds to wait for the probe.")
def doctor(
    profile: str | None, host: str | None, others: tuple[str, ...], folder: Path | None, timeout: float
) -> None:
    """Check that a job can be seen and cancelled, and that a node has the folder, Python and the warning."""
    options = _PROBE | keywords(others, profile=profile, host=host)
    merged = ps.plan(abs, [], backend="slurm", **options).options
    signal, options = merged.get("signal"), options | {"folder": folder, "backend": "slurm"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.PickleSubmitWarning)  # They would only repeat the findings.
        held = ps.submit_array(abs, [0], **options | {"hold": True})
        findings = list(_findings_of_queue(held, merged))
    sweep = ps.submit_array(_make_probe(), [(signal, _SECONDS_FOR_SIGNAL)], **options)
    console().print(plain(f"Sent the probe as job {sweep.job_ids[0]}."))
    try:
        findings += _findings(sweep.wait(timeout)[0], signal)
    except TimeoutError:
        why = f"it is still {sweep[0].state} after {timeout:g} s ({sweep[0].reason or 'no reason given'})"
        findings.append((None, "the probe ends", f"{why}. Try --timeout, or another partition with --set."))
    finally:
        sweep.cancel()
    for holds, what, seen in findings:
        first, *rest = seen.split("\n")
        console().print(Text(*_MARKS[holds]), plain(f"{what}: {first}"), soft_wrap=True)
        for line in rest:
            console().print(plain(f"        {line}"), soft_wrap=True)
    # Every check must pass, except that the signal may be turned off.
    if any(holds is False or what != _SIGNAL for holds, what, _ in findings if not holds):
        sys.exit(EXIT_NEGATIVE)
    sweep.delete()


def _findings_of_queue(held: ps.Sweep[Any], options: dict[str, Any]) -> Iterator[Finding]:
    """This asks squeue directly, because a sweep reports a task as cancelled once it has sent scancel."""
    job, refusal = held.job_ids[0], None
    try:
        state, problem = _await_change(held, options, None)
    finally:
        try:
            held.cancel()
        except ps.PickleSubmitError as error:
            refusal = str(error)
    if was_pending := state == "PENDING":
        yield True, _QUEUE, f"job {job} is pending"
    else:
        seen = f"it is {state}" if state else problem or "squeue does not list it"
        yield False, _QUEUE, f"job {job} was queued, but {seen}"
    if was_pending and not refusal:
        state, problem = _await_change(held, options, "PENDING")
    if refusal or state == "PENDING":
        yield False, _CANCEL, f"{refusal or 'it is still pending.'} Remove it with: scancel {job}"
        return
    if was_pending and not problem and state in ("CANCELLED", "COMPLETING", None):
        yield True, _CANCEL, f"job {job} has left the queue"
    else:
        yield None, _CANCEL, "scancel was sent, but the queue does not show what came of it"
    held.delete()


def _await_change(
    held: ps.Sweep[Any], options: dict[str, Any], old_state: str | None
) -> tuple[str | None, str | None]:
    """The job's state (``None`` if it is not listed), and any problem with squeue's reply."""
    job, deadline = held.job_ids[0], time.monotonic() + _SECONDS_FOR_QUEUE
    while True:
        state, problem = look_for_job(job, held.folder, options)
        if problem or state != old_state or time.monotonic() > deadline:
            return state, problem
        time.sleep(1)


def _make_probe() -> Callable[[str | None, float], dict[str, Any]]:
    """An inner function is pickled by value, so the node need not import the command line's libraries."""

    def probe(signal: str | None, patience: float) -> dict[str, Any]:
        import contextlib
        import os
        import subprocess
        import time

        job = f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
        with contextlib.suppress(OSError):
            # Some clusters signal every process of the task, and so may kill this command.
            if signal and subprocess.run(["scancel", f"--signal={signal}", job]).returncode <= 0:
                patience = 10
        deadline = time.monotonic() + patience
        while signal and not ps.context().stop_requested and time.monotonic() < deadline:
            time.sleep(0.1)
        return {
            "node": ps.context().hostnames[0],
            "python": f"{sys.executable} is Python {sys.version.split()[0]}",
            "warned": ps.context().stop_requested,
        }

    return probe


def _findings(task: ps.Task[dict[str, Any]], signal: str | None) -> Iterator[Finding]:
    if (error := task.exception()) is not None:
        yield from _findings_of_failure(error)
        return
    seen = task.result()
    yield True, _FOLDER, f"{seen['node']} read the task and stored its result"
    yield True, _PYTHON, f"{seen['python']}; here it is {sys.version.split()[0]}"
    if not signal:
        yield None, _SIGNAL, "it is turned off in these options"
    elif seen["warned"]:
        yield True, _SIGNAL, f"SIG{signal} set stop_requested"
    else:
        advice = "A command_prefix, command_template or python_command_prefix must exec what follows it."
        yield False, _SIGNAL, f"no SIG{signal} came. {advice}"


def _findings_of_failure(error: BaseException) -> Iterator[Finding]:
    reason, not_reached = reason_of(error), "the probe did not get that far"
    if reason == "folder-not-shared":
        yield False, _FOLDER, str(error)
        yield None, _PYTHON, not_reached
    else:
        if isinstance(error, ps.SubmitError) or (isinstance(error, ps.TaskError) and error.log is None):
            yield None, _FOLDER, not_reached
        else:
            yield True, _FOLDER, "it wrote its log there"
        yield False, _PYTHON if reason == "no-fitting-python" else "the probe runs", str(error)
    yield None, _SIGNAL, not_reached
