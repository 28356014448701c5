import re
import runpy
import subprocess
import sys

import pytest
from helpers import PATIENCE, REPOSITORY, until

import picklesubmit as ps

EXAMPLES = REPOSITORY / "examples"
pytestmark = pytest.mark.usefixtures("no_warnings")


@pytest.fixture(scope="module")
def plain_loop():
    example = runpy.run_path(str(EXAMPLES / "sweep.py"))
    return {(item["C"], item["gamma"]): example["accuracy"](**item) for item in example["SETTINGS"]}


@pytest.mark.one_python
@pytest.mark.parametrize("dry_run", [False, True], ids=["slurm", "dry run"])
@pytest.mark.long
def test_the_sweep_matches_a_plain_loop_and_loads_in_another_process(request, plain_loop, dry_run):
    if not dry_run:
        request.getfixturevalue("slurm")
    table = subprocess.check_output(
        [sys.executable, EXAMPLES / "sweep.py", *["--dry-run"] * dry_run], text=True
    )
    rows = [line.split() for line in table.splitlines()[1:10]]
    ranked = sorted(plain_loop.items(), key=lambda pair: -pair[1])
    assert [((float(c), float(gamma)), score) for _, c, gamma, score in rows] == [
        (setting, f"{score:.6f}") for setting, score in ranked
    ]
    sweep = ps.load("digits")
    assert sweep.results(0) == list(plain_loop.values())
    assert sweep.job_ids[0].isdecimal() != dry_run


@pytest.mark.long
def test_the_fit_survives_a_preemption_and_a_time_limit_warning(slurm):
    command = [sys.executable, EXAMPLES / "checkpoint.py", "--time=2m", "--seconds-per-step=0.15"]
    example = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    (task,) = until(ps.sweeps)[0]
    until(lambda: "attempt 0" in task.stdout())
    slurm.preempt(slurm.job(task.job_id)["NodeList"])
    until(lambda: "attempt 1" in task.stdout())
    # Brings the limit near enough that the controller's next check, within 30 s, sends the warning.
    slurm.run("scontrol", "update", f"JobId={task.job_id}", "EndTime=now+45")
    output = example.communicate(timeout=2 * PATIENCE)[0]
    resumed, unbroken = re.findall(r"slope .*: (.*)", output)
    assert resumed == unbroken
    assert re.search(r"warned at step (\d+)\nattempt 2 starts at step \1\n", output)


def test_optuna_asks_and_tells_in_one_sweep(slurm):
    printed = subprocess.check_output([sys.executable, EXAMPLES / "optuna_search.py"], text=True)
    sweep = ps.load("optuna")
    losses = [(task.kwargs["x"] - 2) ** 2 + (task.kwargs["y"] + 1) ** 2 for task in sweep]
    assert (sweep.results(0), len(sweep.job_ids)) == (losses, 3)
    assert printed.startswith(f"best of 12 trials: {min(losses)!r} at")


def test_optunas_pruner_works_inside_tasks_through_a_journal_on_a_lagging_folder(custom_slurm):
    custom_slurm(lag=30)
    printed = subprocess.check_output([sys.executable, EXAMPLES / "optuna_journal.py"], text=True)
    pruned, total = map(int, re.match(r"(\d+) of (\d+) trials", printed).groups())
    assert (0 < pruned < total, total, ps.load("journal").status()) == (True, 16, {"done": 2})
