"""Random kills, requeues, holds and cancels, with a restart of the controller and the client's death.

The sweeps are fed under a limit, differ in their tasks' resources, and have tasks that need more memory.
The longer form: CHAOS_TASKS=1000 CHAOS_SEED=2 make test ARGS="tests/test_chaos.py --timeout=0"
"""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from helpers import start_script, until

import picklesubmit as ps

TASKS = int(os.environ.get("CHAOS_TASKS", 50))
SEED = int(os.environ.get("CHAOS_SEED", 1))
RETRIES = 1

CLIENT = """
    import picklesubmit as ps
    for task in ps.load("chaos").as_completed():
        if task.state == "done":
            print(task.index, task.result(), flush=True)
"""


def work(index, seconds):
    job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    with open("calls", "a") as calls:
        print(index, job, os.getpid(), file=calls)
    time.sleep(seconds)
    if index % 20 == 7 and int(os.environ["SLURM_MEM_PER_NODE"]) < 400:
        _ballast = b"x" * (400 << 20)
        time.sleep(60)
    return index * index if index % 20 != 11 else 1 / 0


def read_calls():
    """The index, job and process id of each start of ``work``, oldest first."""
    lines = map(str.split, Path("calls").read_text().splitlines())
    return [(int(index), job, int(pid)) for index, job, pid in lines]


def is_working_for(sweep, pid, program=""):
    try:
        command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
    except OSError:
        return False
    return str(sweep.folder) in command and program in command


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:Slurm is not answering")
@pytest.mark.parametrize(
    "options", [{"max_queued": 10}, {"workers": 3, "max_queued": 5}], ids=["one an element", "packed"]
)
@pytest.mark.long
def test_every_task_ends_and_no_value_is_wrong_or_lost(slurm, options):
    dice = random.Random(SEED)
    Path("calls").touch()
    items = [(index, dice.uniform(0.2, 1.5)) for index in range(TASKS)]
    sweep = ps.submit_array(
        work,
        items,
        name="chaos",
        retries=RETRIES,
        resources=lambda index, _: {"mem": "200M" if index % 2 else "300M"},
        max_mem="400M",
        **options,
    )
    # The tasks that fail are all odd, and so share their elements. One must be left to retry them.
    spared = sweep[1].job_id
    client, cancelled, requeued, killed_pids = start_script(CLIENT), set(), Counter(), set()

    for step in range(TASKS // 2):
        time.sleep(0.4)
        if step == TASKS // 10:
            slurm.stop_controller()
            time.sleep(2)
            slurm.start_controller()
        if step == TASKS // 4:
            client.kill()
        event = dice.choice(["kill", "kill", "requeue", "hold", "cancel"])
        job = dice.choice([job for job in slurm.live_jobs() if "_" in job] or ["0"])
        running = sorted({pid for _, _, pid in read_calls() if is_working_for(sweep, pid)})
        if event == "kill" and running:
            killed_pids.add(pid := dice.choice(running))
            kill(pid)
        elif event in ("requeue", "hold") and job not in cancelled:
            slurm.run("scontrol", "requeue" if event == "requeue" else "requeuehold", job, check=False)
            requeued[job] += 1
        elif event == "cancel" and job != spared:
            slurm.run("scancel", job, check=False)
            cancelled.add(job)

    def is_queue_empty():
        time.sleep(0.5)
        held = slurm.run("squeue", "--noheader", "--array", "--format=%i %Q").splitlines()
        for line in (line for line in held if line.endswith(" 0")):
            slurm.run("scontrol", "release", line.split()[0], check=False)
        return not held

    until(is_queue_empty, timeout=100 + 2 * TASKS)
    outcomes = ps.load("chaos").results(0, return_exceptions=True)
    calls = read_calls()
    # A packed process moves from task to task, so only its last call tells which one a kill hit.
    last_task = {pid: index for index, _, pid in calls}
    killed = {last_task[pid] for pid in killed_pids}
    for index, (task, outcome) in enumerate(zip(sweep, outcomes, strict=True)):
        jobs = [job for called, job, _ in calls if called == index]
        if isinstance(outcome, ps.TaskCancelled):
            assert task.job_id in cancelled
        elif isinstance(outcome, ps.TaskCrashed | ZeroDivisionError):
            assert (index in killed or index % 20 == 11, task.attempts > RETRIES) == (True, True)
        else:
            assert outcome == index * index
        causes = RETRIES * (index in killed or index % 20 == 11) + (index % 20 == 7)
        assert len(jobs) <= 1 + causes + sum(requeued[job] for job in set(jobs)), (index, jobs)
    for line in client.communicate()[0].splitlines():
        index, value = map(int, line.split())
        assert outcomes[index] == value
    assert any(task.attempts > 1 for task in sweep)
    assert sweep.retry(lambda index, _: index * index).results(240) == [n * n for n in range(TASKS)]


REFUSALS = (
    "Batch job submission failed: Job violates accounting/QOS policy",
    "Batch job submission failed: Unable to contact slurm controller (connect failure)",
    "QOSMaxSubmitJobPerUserLimit",
)


def keeper_processes(sweep):
    pids = (int(path.name) for path in Path("/proc").iterdir() if path.name.isdecimal())
    return [pid for pid in pids if is_working_for(sweep, pid, "session.keeper")]


@pytest.mark.parametrize("options", [{}, {"workers": 3}], ids=["one an element", "packed"])
@pytest.mark.long
def test_a_sweep_that_is_left_alone_ends_with_every_value_right(slurm, wrap, small_disk, options):
    """Tasks and keepers are killed, sbatch refuses and the disk fills, while no client is alive."""
    dice, refusal, filler = random.Random(SEED), Path("refusal").absolute(), small_disk / "filler"
    slurm.run("mount", "-o", f"remount,size={8 + TASKS // 10}m", small_disk)
    wrap(
        "sbatch",
        f'words=$(cat {refusal} 2>&-) && echo "sbatch: error: $words" >&2 && exit 1\nexec "$REAL" "$@"',
    )
    Path("calls").touch()
    indices = [index for index in range(TASKS if options else TASKS // 3) if index % 20 != 11]
    items = [(index, dice.uniform(0.2, 1.0)) for index in indices]
    limits = {"mem": "200M", "max_mem": "400M", "max_queued": 2 if options else 4, "retries": 10}
    sweep = ps.submit_array(work, items, folder=small_disk, **limits, **options)

    for event in dice.sample(["task", "keeper", "refusal", "disk"] * (TASKS // 20), 4 * (TASKS // 20)):
        if event == "refusal":
            refusal.write_text(dice.choice(REFUSALS))
        elif event == "disk":
            with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))
        elif event == "task" and (running := [pid for *_, pid in read_calls() if is_working_for(sweep, pid)]):
            kill(running[-1])
        ends_at = time.monotonic() + dice.uniform(2, 4)
        while time.monotonic() < ends_at:
            for pid in keeper_processes(sweep) if event == "keeper" else ():
                kill(pid)
            time.sleep(0.2)
        refusal.unlink(missing_ok=True)
        filler.unlink(missing_ok=True)

    until(lambda: not slurm.live_jobs(), timeout=300 + 2 * TASKS)
    sweep = ps.load(sweep.folder)
    assert sweep.results(0) == [index * index for index in indices]
    assert sweep[7].attempts > 1  # It needed more memory.
