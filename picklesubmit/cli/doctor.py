"""``picklesubmit doctor``: a held job and a probe task, and what they show of the set-up."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.text import Text

import picklesubmit as ps

from ..errors import collecting_warnings
from ..session.scheduler import queue, replies
from ..session.scheduler.controller import Controller
from .common import EXIT_NEGATIVE, Folder, Host, Others, Profile, console, keywords, plain

# Whether it holds, or None if that could not be told; then what was checked, and what was seen.
Finding = tuple[bool | None, str, str]

_FOLDER, _PYTHON, _SIGNAL = "the node sees the folder", "the same Python", "the warning signal arrives"
_QUEUE, _CANCEL = "the queue shows the job", "the job can be cancelled"
# The probe asks Slurm for the signal at once. Where it cannot, as in a container, the timed one comes.
_PROBE = {"name": "doctor", "time": "2m", "signal_delay": 75, "workers": None, "retries": 0}
_SECONDS_FOR_SIGNAL = 90
_SECONDS_FOR_QUEUE = 10
_NOT_LISTED = "squeue does not list it"
_NOT_RECOGNISED = "its row in squeue names neither its script nor its log"
_MARKS = {True: ("ok     ", "green"), False: ("FAILED ", "bold red"), None: ("unknown", "yellow")}


def doctor(
    profile: Profile = None,
    host: Host = None,
    others: Others = None,
    folder: Folder = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the probe.")] = 600,
) -> None:
    """Check that a job can be seen and cancelled, and that a node has the folder, Python and the warning."""
    options = _PROBE | keywords(others, profile=profile, host=host)
    merged = ps.plan(abs, [], backend="slurm", **options).options
    signal, options = merged.get("signal"), options | {"folder": folder, "backend": "slurm"}
    with collecting_warnings():  # The findings say the same.
        held = ps.submit_array(abs, [0], **options | {"hold": True})
        findings = list(_findings_of_queue(held, Controller.of(merged)))
    sweep = ps.submit_array(_make_probe(), [(signal, _SECONDS_FOR_SIGNAL)], **options)
    console().print(f"Sent the probe as job {sweep.job_ids[0]}.")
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
    if any(holds is False or what != _SIGNAL for holds, what, _ in findings if not holds):
        raise typer.Exit(EXIT_NEGATIVE)
    sweep.delete()


def _findings_of_queue(held: ps.Sweep[Any], controller: Controller) -> Iterator[Finding]:
    """The queue is asked directly, since a sweep takes its own cancellation on trust."""
    job, problem = held.job_ids[0], None
    try:
        before = _await_state(controller, job, held.folder.name, unlike=_NOT_LISTED)
    finally:
        try:
            held.cancel()
        except ps.PickleSubmitError as error:
            problem = str(error)
    is_seen = before == "PENDING"
    yield is_seen, _QUEUE, f"job {job} is pending" if is_seen else f"job {job} was queued, but {before}"
    after = before
    if is_seen and not problem:
        after = _await_state(controller, job, held.folder.name, unlike="PENDING")
    if problem or after == "PENDING":
        yield False, _CANCEL, f"{problem or 'it is still pending.'} Remove it with: scancel {job}"
        return
    if is_seen and after in ("CANCELLED", "COMPLETING", _NOT_LISTED):
        yield True, _CANCEL, f"job {job} has left the queue"
    else:
        yield None, _CANCEL, "scancel was sent, but the queue does not show what came of it"
    held.delete()


def _await_state(controller: Controller, job: str, name: str, unlike: str) -> str:
    """The job's state, or else a sentence that says why there is none. ``name`` is its folder's."""
    deadline = time.monotonic() + _SECONDS_FOR_QUEUE
    while True:
        rows, reply = queue.list_jobs(controller.host.facts().uid, controller)
        if rows is None:
            return queue.why_no_list(reply)
        lines = (line for line in replies.unread_lines(reply.stdout) if replies.begins_with_id(line, [job]))
        unread = [replies.complaint("squeue", line) for line in lines]
        states = [row.state if name in row.origin else _NOT_RECOGNISED for row in rows if row.array == job]
        state = next(iter([*states, *unread]), _NOT_LISTED)
        if state != unlike or time.monotonic() > deadline:
            return state
        time.sleep(1)


def _make_probe() -> Callable[[str | None, float], dict[str, Any]]:
    """An inner function travels by value, so the node need not import the command line's libraries."""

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
        yield from _findings_of_failure(str(error))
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


def _findings_of_failure(message: str) -> Iterator[Finding]:
    not_reached = "the probe did not get that far"
    if "shared with the nodes" in message:
        yield False, _FOLDER, message
        yield None, _PYTHON, not_reached
    else:
        has_started = "\nLog: " in message
        yield has_started or None, _FOLDER, "it wrote its log there" if has_started else not_reached
        is_python = re.search(r"is Python \d|program is missing", message)
        yield False, _PYTHON if is_python else "the probe runs", message
    yield None, _SIGNAL, not_reached
