"""Processes that submit, extend, resume, retry, cancel and read one sweep, while sbatch refuses at random.

The longer form: CHAOS_STEPS=60 CHAOS_SEED=2 make test ARGS="tests/test_client_chaos.py --timeout=0"
"""

import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from helpers import PATIENCE, until

import picklesubmit as ps

STEPS = int(os.environ.get("CHAOS_STEPS", 10))
SEED = int(os.environ.get("CHAOS_SEED", 1))
HOSTS = ("cpu1", "cpu2", "gpu1")

CLIENT = """
    import os, random, sys, picklesubmit as ps

    def square(n):
        submission = os.path.basename(os.environ["PICKLESUBMIT_SUBMISSION"])
        context, is_unlucky = ps.context(), n % 4 == 0 and not ps.context().attempt
        open(f"runs/{n} {context.workdir.name} {submission} {not is_unlucky} {os.getpid()}", "x").close()
        return 1 / 0 if is_unlucky else n * n

    def resume():
        items = dice.sample(range(8), 4)
        ps.submit_array(square, items, name="shared", resume=True, workers=2)

    def extend():
        items = [next(own), next(own)]
        added = sweep.extend(square, items, workers=1, hold=dice.random() < 0.3)
        assert [task.args for task in added] == [(n,) for n in items]
        print("added", *items)

    def submit():
        ps.submit_array(abs, [1], hold=True)

    def cancel():
        task = dice.choice(sweep)
        print("cancelled", *task.args)
        task.cancel()

    def read():
        table = sweep.to_dict()
        assert "n" in table, table
        assert all(value in (None, n * n) for n, value in zip(table["n"], table["result"])), table
        for task in sweep:
            try:
                assert task.result(0) == task.args[0] ** 2
            except (TimeoutError, ZeroDivisionError, ps.TaskCancelled):
                pass

    def attempt(action):
        os.environ["REFUSAL"] = dice.choice(["", "", "now", "after one"])
        os.environ["CALL"] = f"{client}-{dice.random()}"
        try:
            action()
            return True
        except ps.SubmitError as refusal:
            assert "policy" in str(refusal), refusal
            print("refused")

    client, steps, seed = map(int, sys.argv[1:])
    dice, own = random.Random(f"{seed}-{client}"), iter(range(1000 * (client + 1), 10**6))
    while not attempt(resume):
        pass
    sweep = ps.load("shared")
    for _ in range(steps):
        attempt(dice.choice([submit, resume, extend, extend, sweep.retry, sweep.retry, cancel, read]))
        read()
"""


@pytest.mark.parametrize("lag", [0, 600], ids=["plain", "lagging"])
@pytest.mark.long
def test_no_value_is_wrong_no_task_runs_twice_and_no_job_is_orphaned(custom_slurm, wrap, tmp_path, lag):
    slurm = custom_slurm(lag=lag)
    wrap(
        "sbatch",
        f'[[ ! $REFUSAL ]] || {{ [[ $REFUSAL != now ]] && mkdir "{tmp_path}/$CALL" 2>/dev/null; }} &&\n'
        'exec "$REAL" "$@"; echo "sbatch: error: Batch job submission failed: policy" >&2; exit 1',
    )
    Path("runs").mkdir()
    (script := tmp_path / "client.py").write_text(textwrap.dedent(CLIENT))

    def start(number, host):
        """Each client has a host's view of the lagging folder."""
        view = f'mount --bind {slurm.work}-{host} {slurm.work} && cd {slurm.work} && exec "$@"' if lag else ""
        before = ["unshare", "--mount", "sh", "-c", view, "sh"] if lag else []
        command = [*before, sys.executable, script, *map(str, (number, STEPS, SEED))]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    clients = [start(*each) for each in enumerate(HOSTS)]
    said = [line.split() for client in clients for line in client.communicate()[0].splitlines()]
    assert [client.returncode for client in clients] == [0] * len(HOSTS)
    added, cancelled = (
        {int(n) for word, *ns in said if word == w for n in ns} for w in ("added", "cancelled")
    )
    assert added
    assert ["refused"] in said

    [sweep] = [each for each in ps.sweeps() if each.name == "shared"]
    known = {job for each in ps.sweeps() for job in each.job_ids}
    live = slurm.run("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%F").split()
    assert set(live) <= known
    for job in known:
        slurm.run("scontrol", "release", job, check=False)
    until(lambda: not slurm.live_jobs())
    # A resume with every item shows the tasks that earlier ones have hidden.
    everything = sorted({*range(8), *added})
    finish = f"""
        import __main__, picklesubmit as ps
        exec(open({str(script)!r}).read().partition("def resume")[0], vars(__main__))
        sweep = ps.submit_array(square, {everything}, name="shared", resume="anyway", workers=2)
        sweep.wait().retry().wait()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(finish)], check=True, timeout=PATIENCE)
    assert sweep.results(PATIENCE) == [n * n for n in everything]

    runs = [name.split() for name in os.listdir("runs")]
    assert len({task for _, task, *_ in runs}) == len({(n, task) for n, task, *_ in runs})
    # A job of a refused submission may have begun before it was cancelled. Such a submission has no script.
    successes = Counter(
        int(n)
        for n, _, submission, has_succeeded, _ in runs
        if has_succeeded == "True" and "launch.sh" in os.listdir(sweep.folder / "submissions" / submission)
    )
    assert {n for n in everything if successes[n] != 1} <= cancelled
