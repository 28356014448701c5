"""What waiting costs a shared file system's metadata server. A listing counts as an open."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from measuring import Figures, on_disk, scaled, side

import picklesubmit as ps
from picklesubmit.picklerunner.format import events, records
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.picklerunner.format.protocol import Marker

SECONDS_TO_SETTLE, SECONDS_COUNTED = 10, 20
# It gives each element of a held array a row and a job id of its own, as Slurm does once they run.
SQUEUE_THAT_SHOWS_RUNNING = """#!/bin/sh
{real} --array "$@" | awk -F '|' -v OFS='|' '$5 ~ /^PENDING/ {{ $5 = "RUNNING"; $7 = "None" }} {{ print }}'
"""


def uses_while_waiting(sweep: ps.Sweep) -> Counter[tuple[str, str]]:
    """How often a second this process opens, or asks about, each path in the sweep's folder.

    The count starts once the wait has settled. Unlike strace, an audit hook hardly slows the client.
    """
    uses: Counter[tuple[str, str]] = Counter()
    folder, start, stat = str(sweep.folder), time.monotonic() + SECONDS_TO_SETTLE, os.stat

    def note(kind: str, path: object) -> None:
        if time.monotonic() >= start and str(path).startswith(folder):
            uses[kind, str(path)] += 1 / SECONDS_COUNTED

    opening = {"open", "os.listdir", "os.scandir"}
    sys.addaudithook(lambda event, args: event in opening and note("opens", args[0]))
    os.stat = lambda path, **options: note("stats", path) or stat(path, **options)  # It has no audit event.
    with contextlib.suppress(TimeoutError):
        sweep.wait(SECONDS_TO_SETTLE + SECONDS_COUNTED, progress=False)
    return uses.copy()


def rates(uses: Counter[tuple[str, str]], label: str = "", within: tuple[str, ...] = ("",)) -> Figures:
    figures = {f"{kind} a second{label}": 0.0 for kind in ("opens", "stats")}
    for (kind, path), rate in uses.items():
        figures[f"{kind} a second{label}"] += rate if f"{path}/".startswith(within) else 0
    return figures


@side
def watching_ours() -> Figures:
    """A client that waits for 1,000 running elements, none of which ends meanwhile.

    The test cluster cannot run that many, so this is a stand-in. The array is real but held. Each element has
    the marker, ``start`` record and logs of one that runs, and a wrapper makes squeue call it running.
    """
    wrapper = Path("bin/squeue").absolute()
    wrapper.parent.mkdir()
    wrapper.write_text(SQUEUE_THAT_SHOWS_RUNNING.format(real=shutil.which("squeue")))
    wrapper.chmod(0o755)
    os.environ["PATH"] = f"{wrapper.parent}:{os.environ['PATH']}"
    count = scaled(1000)
    sweep = ps.submit_array(time.sleep, [3600] * count, hold=True)
    folder, array = SweepFolder(sweep.folder).submission(0), sweep[0].job_id.partition("_")[0]
    for element in range(count):
        Marker(f"{array}_{element}").write(folder.marker(element, 0))
        start = records.encode(events.START, element, time=time.time(), host="localhost")
        records.append(folder.outcomes(element, 0, 0), start)
        for log in (
            folder.stdout(element, 0),
            folder.stderr(element, 0),
            folder.job_log(f"{array}_{element}"),
        ):
            log.touch()
    sweep = ps.load(sweep.folder)
    figures = rates(uses_while_waiting(sweep))
    assert sweep.status()["running"] == count
    return figures


@side
def packer_ours() -> Figures:
    """The process that hands out an element's tasks, while one long task runs. strace counts its calls."""

    def task() -> None:
        Path("draft").write_text(str(os.getppid()))
        os.rename("draft", "packer")
        time.sleep(3600)

    sweep = ps.submit_array(task, [()], workers=1, time="2h")
    while not os.path.exists("packer"):
        assert sweep.is_live()
        time.sleep(0.2)
    time.sleep(SECONDS_TO_SETTLE)
    trace = ["strace", "-f", "-o", "trace", "-e", "trace=%file", "-p", Path("packer").read_text()]
    ended = subprocess.run(["timeout", str(SECONDS_COUNTED), *trace], capture_output=True, text=True)
    assert "attached" in ended.stderr, ended.stderr
    calls = re.findall(rf'(\w+)\([^"\n]*"{re.escape(str(sweep.folder))}', Path("trace").read_text())
    opens = sum(call.startswith("open") for call in calls)
    return {
        "opens a second": opens / SECONDS_COUNTED,
        "stats a second": (len(calls) - opens) / SECONDS_COUNTED,
    }


@side
def extend_ours() -> Figures:
    """30 ``extend`` calls beside 2 MB of code. Then the client waits for one more task, which is long."""
    Path("code").mkdir()
    Path("code/large.py").write_text("# Some text.\n" * 154_000)
    sys.path.insert(0, os.path.abspath("code"))
    sweep = ps.submit_array(time.sleep, [0])
    start = time.perf_counter()
    for _ in range(scaled(30)):
        sweep.extend(time.sleep, [0])
    figures = {"seconds": time.perf_counter() - start}
    sweep.wait(progress=False)
    finished = tuple(f"{path}/" for path in sweep.folder.glob("submissions/*"))
    figures |= on_disk() | {"copies of the code": len(list(sweep.folder.glob("submissions/*/code.rec")))}
    sweep.extend(time.sleep, [3600])
    return figures | rates(uses_while_waiting(sweep), " in finished submissions", finished)
