"""Random kills, requeues and cancels, with a restart of the controller and of the client.

The longer form: CHAOS_TASKS=1000 CHAOS_SEED=2 make test ARGS="tests/test_chaos.py --timeout=0"
"""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest
from helpers import start_script, until

import picklesubmit as ps

TASKS = int(os.environ.get("CHAOS_TASKS", 100))
SEED = int(os.environ.get("CHAOS_SEED", 1))

CLIENT = """
    import picklesubmit as ps
    for task in ps.load("chaos").as_completed():
        if task.state == "done":
            print(task.index, task.result(), flush=True)
"""


@pytest.mark.filterwarnings("ignore:Slurm is not answering")
@pytest.mark.parametrize(
    "options", [{}, {"workers": 6, "tasks_at_once": 2}], ids=["one an element", "packed"]
)
def test_every_task_ends_and_no_value_is_wrong_or_lost(slurm, options):
    def work(index, seconds):
        Path(f"running/{index}-{os.getpid()}").touch()
        time.sleep(seconds)
        os.remove(f"running/{index}-{os.getpid()}")
        return index * index

    dice = random.Random(SEED)
    Path("running").mkdir()
    items = [(index, dice.uniform(0.2, 2)) for index in range(TASKS)]
    sweep = ps.submit_array(work, items, name="chaos", retries=1, **options)
    job_ids = [task.job_id for task in sweep]
    client, reported, cancelled = start_script(CLIENT), "", set()

    for step in range(TASKS // 3):
        time.sleep(0.3)
        if step == TASKS // 10:
            slurm.stop_controller()
            time.sleep(2)
            slurm.start_controller()
        if step == TASKS // 5:
            client.kill()
            reported += client.communicate()[0]
            client = start_script(CLIENT)
        running = [tuple(map(int, path.name.split("-"))) for path in sorted(Path("running").iterdir())]
        index, pid = dice.choice(running) if running else (dice.randrange(TASKS), None)
        event = dice.choice(["kill", "kill", "requeue", "cancel", "cancel any"])
        if event == "kill" and pid:
            with contextlib.suppress(OSError):
                if str(sweep.folder) in Path(f"/proc/{pid}/cmdline").read_text():
                    os.kill(pid, signal.SIGKILL)
        elif event == "requeue":
            slurm.run("scontrol", "requeue", job_ids[index], check=False)
        elif event.startswith("cancel"):
            job_id = job_ids[index if event == "cancel" else dice.randrange(TASKS)]
            slurm.run("scancel", job_id, check=False)
            cancelled.add(job_id)

    until(lambda: not slurm.live_jobs(), timeout=2 * TASKS)
    reported += client.communicate(timeout=120)[0]
    outcomes = ps.load("chaos").results(120, return_exceptions=True)
    assert client.returncode == 0
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, ps.TaskCancelled):
            assert job_ids[index] in cancelled
        elif isinstance(outcome, ps.TaskCrashed):
            assert sweep[index].attempts >= 2
        else:
            assert outcome == index * index
    for line in reported.splitlines():
        index, value = map(int, line.split())
        assert outcomes[index] == value
    assert any(task.attempts > 1 for task in sweep)
    assert sweep.retry().results(240) == [index * index for index in range(TASKS)]
