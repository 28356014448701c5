"""One table of cases for the restart rules, which exist in Python and in the bash of launch.sh."""

import dataclasses
import shlex
import subprocess
from typing import NamedTuple

import pytest
from helpers import until

import picklesubmit as ps
from picklesubmit.picklerunner.format import protocol, restart
from picklesubmit.picklerunner.format.layout import SubmissionFolder
from picklesubmit.picklerunner.format.protocol import Ending, Marker

START = b"a task has started\n"
FINISHED, CONCLUDED = START + protocol.FINISHED, START + protocol.CONCLUDED
REQUEUE, CONTINUE = START + protocol.WANTS_REQUEUE, START + protocol.WANTS_TO_CONTINUE


class Case(NamedTuple):
    ending: str
    status: int
    # What each rank or task process writes.
    files: list
    earlier: str = ""
    packed: bool = False
    may_requeue: bool = True
    stopped: bool = False

    @property
    def rules(self):
        ranks = 1 if self.packed else len(self.files)
        return restart.Rules(self.packed, ranks, 1, 1, self.may_requeue, 42)


CASES = {
    "finished": Case("done", 0, [FINISHED, FINISHED]),
    "finished, then killed": Case("done", 137, [FINISHED]),
    "finished as it was stopped": Case("done", 143, [FINISHED], stopped=True),
    "one rank did not finish": Case("retry", 1, [FINISHED, START]),
    "exit 0 with no value": Case("retry", 0, [START], "requeue preempted"),
    "no retry left": Case("failed", 1, [START], "retry"),
    "never started": Case("failed", 78, [b""]),
    "one rank asks for a requeue": Case("requeue", 143, [START, REQUEUE], "retry preempted"),
    "the requeue code": Case("requeue", 42, [START]),
    "no requeue left": Case("out-of-requeues", 42, [REQUEUE], "requeue", may_requeue=False),
    "requeues are forbidden": Case("requeue-refused", 42, [REQUEUE], may_requeue=False),
    "stopped": Case("stopped", 42, [REQUEUE], stopped=True),
    "only a packer may continue": Case("failed", 75, [CONTINUE], "retry"),
    "packed: finished": Case("done", 0, [FINISHED, START], packed=True),
    "packed: some tasks failed": Case("failed", 1, [CONCLUDED, START], packed=True),
    "packed: more to do": Case("continue", 75, [CONTINUE], "requeue continue", packed=True),
    "packed: may not continue": Case("requeue-refused", 75, [CONTINUE], packed=True, may_requeue=False),
    "packed: no progress": Case("requeue", 75, [REQUEUE], "continue", packed=True),
    "packed: no requeue left": Case("out-of-requeues", 75, [REQUEUE], "requeue", packed=True),
    "packed: killed again": Case("retry", 137, [b"", START], "retry", packed=True),
    "packed: cannot write": Case("failed", 73, [START], packed=True),
    "packed: the requeue code": Case("failed", 42, [b""], packed=True),
    "packed: stopped": Case("stopped", 143, [START], packed=True, stopped=True),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_in_python(case):
    last_lines = [line for file in case.files for line in restart.LAST_LINES if file.endswith(line)]
    attempt = restart.AttemptReport(case.status, len(b"".join(case.files)), last_lines, case.stopped)
    earlier = list(map(Ending, case.earlier.split()))
    assert restart.ending_of(attempt, earlier, case.rules).value == case.ending


def queue(case):
    """Queues the real launch.sh with a helper that acts out the case. Returns the attempt's marker."""
    rules = case.rules
    shape = {"workers": 1, "tasks_at_once": len(case.files)} if case.packed else {"ntasks": rules.ranks}
    limits = {"retries": rules.retries, "max_requeues": rules.max_requeues, "requeue": rules.may_requeue}
    items = range(len(case.files) if case.packed else 1)
    command, script = dataclasses.astuple(ps.to_array_batch_script("dest", abs, items, **shape, **limits))
    folder, attempt = SubmissionFolder(script.parent), len(case.earlier.split())
    for number, ending in enumerate(case.earlier.split()):
        Marker("1_0", 1, Ending(ending), 1).write(folder.marker(0, number))
    lines = [f"[[ $PICKLESUBMIT_ATTEMPT == {attempt} && $SLURM_PROCID == 0 ]] || exit 0"]
    for writer, content in enumerate(case.files):
        if content:
            path = str(folder.outcomes(0, attempt, writer))
            lines.append(f"printf %s {shlex.quote(content.decode())} >{shlex.quote(path)}")
    if case.stopped:
        lines += ["trap '' TERM", 'scancel "$SLURM_ARRAY_JOB_ID"']
    folder.helper_script.write_text("\n".join(["#!/bin/bash", *lines, f"exit {case.status}\n"]))
    subprocess.run(command, check=True, capture_output=True)
    return folder.marker(0, attempt)


def test_in_bash(slurm):
    def ending(path):
        return until(lambda: (marker := Marker.read(path)) and marker.ending).value

    seen = {}
    # Slurm soon kills a stopped script, so those cases do not compete with the others for the processor.
    for stopped in (False, True):
        markers = {name: queue(case) for name, case in CASES.items() if case.stopped == stopped}
        seen |= {name: ending(path) for name, path in markers.items()}
    assert seen == {name: case.ending for name, case in CASES.items()}
