"""Tasks may import this module too, so it stays light."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
PATIENCE = 120
# For the `wrap` fixture: the command keeps its header, but its rows get another separator.
GARBLE_ROWS = '"$REAL" "$@" | sed "/^[0-9]/s/|/;/g"'
# For the `wrap` fixture: whether a batch job has called the command. A keeper hides its job's variables.
ON_A_NODE = 'grep -qz ^SLURM_JOB_ID= "/proc/$PPID/environ"'


def until(condition, timeout=PATIENCE):
    """A long wait looks less often, as many conditions start a process."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, "the condition never came true"
        time.sleep(min(0.05 + waited / 10, 0.3))
    return value


def is_there(name):
    """A listing is current, where a lagging folder may go on denying a name that was asked for too early."""
    folder = os.open(".", os.O_RDONLY)  # A folder that a task lists by its path would count as an input.
    try:
        return name in os.listdir(folder)
    finally:
        os.close(folder)


def gated(name):
    """A task that shows when it has started, and returns its argument once the gate has been opened."""
    with open(f"started-{name}", "a") as file:
        print(os.getpid(), file=file)
    print(f"{name} is waiting")
    until(lambda: is_there("gate") or is_there(f"gate-{name}"), timeout=280)
    return name


def starts(name):
    """The process id of each attempt at ``gated(name)``."""
    path = Path(f"started-{name}")
    return [int(line) for line in path.read_text().split()] if is_there(path.name) else []


def has_started(name, times=1):
    return until(lambda: starts(name)[times - 1 :])[0]


def open_gate(name=None):
    Path("gate" if name is None else f"gate-{name}").touch()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def start_script(source, *args, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, name, *map(str, args)], env=environment, text=True, **streams)


def run_script(source, *args, name="script.py"):
    """Runs ``source`` as a user's script in a new process, and returns what it printed."""
    process = start_script(source, *args, name=name)
    stdout, stderr = process.communicate(timeout=240)
    assert process.returncode == 0, stderr
    return stdout


def run_python(*arguments, status=0):
    """Returns all that it printed."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def only_file(sweep, pattern):
    (path,) = sweep.folder.glob(f"submissions/*/{pattern}")
    return path


def queued(slurm):
    """The ids of the elements in the queue, and of the keepers."""
    ids = slurm.live_jobs()
    return [job for job in ids if "_" in job], [job for job in ids if "_" not in job]


def unattended(slurm, sweep):
    """Waits without a look at the sweep. Returns its results, and the most elements that were queued."""
    import picklesubmit as ps

    counts = []

    def is_empty():
        elements, keepers = queued(slurm)
        counts.append(len(elements))
        return not (elements or keepers)

    until(is_empty, timeout=240)
    return ps.load(sweep.folder).results(0, return_exceptions=True), max(counts)


def most_at_once(intervals):
    return max(sum(start <= moment < end for start, end in intervals) for moment, _ in intervals)


def interval(_):
    start = time.time()
    time.sleep(0.4)
    return start, time.time()


def speak(x):
    print("out", x)
    print("err", x, file=sys.stderr)


def cli(*arguments, status=0, **options):
    command = [Path(sys.executable).with_name("picklesubmit"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **options)
    assert (done.returncode, "Traceback (most" in done.stderr) == (status, False), done.stdout + done.stderr
    return done.stdout if status != 2 else done.stderr


def shellcheck(*scripts):
    import pytest

    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    return subprocess.run(
        ["shellcheck", *scripts], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
