"""Clients that are interrupted or killed halfway."""

from pathlib import Path

import pytest
from helpers import PATIENCE, run_script, start_script, until

import picklesubmit as ps
from picklesubmit.picklerunner.format.records import RecordReader

# It stops a submission at each of its steps in turn. The jobs are held,
# so the queue shows exactly which tasks have one.
SCRIPT = """
    import itertools, os, signal, subprocess, sys, picklesubmit as ps

    action, how = sys.argv[1:]

    def submit(name):
        return ps.submit_array(abs, [1, 2], name=name, resume=True, hold=True, snapshot=False)

    def is_step(event, arguments):
        # How often Slurm is only asked depends on timing. Counting that would let a run miss a step.
        return event == "os.rename" or (
            event == "subprocess.Popen" and os.path.basename(arguments[0]) in ("sbatch", "scancel")
        )

    def is_stopped_at(step, act):
        steps = itertools.count()

        def hook(event, arguments):
            if is_armed and is_step(event, arguments) and next(steps) == step:
                os.kill(os.getpid(), getattr(signal, how))

        is_armed = True
        if how == "SIGKILL" and (child := os.fork()):
            return os.waitpid(child, 0)[1] != 0
        sys.addaudithook(hook)
        try:
            act()
        except KeyboardInterrupt:
            return True
        finally:
            is_armed = False
        if how == "SIGKILL":
            os._exit(0)
        return next(steps) > step

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep = submit("first")
    sweep.extend(abs, [3], hold=True)
    seen = set()
    for step in itertools.count():
        sweep.cancel()
        if action == "retry":
            was_stopped = is_stopped_at(step, lambda: sweep.retry(hold=True))
            seen.add(" ".join(f"{task.state}/{bool(task.job_id)}" for task in ps.load("first")[1:]))
            sweep = ps.load("first").retry(hold=True)
        else:
            was_stopped = is_stopped_at(step, lambda: submit(f"s{step}"))
            found = [each for each in ps.sweeps() if each.name == f"s{step}"]
            seen.add(" ".join(f"{each[0].state}/{bool(each[0].job_id)}" for each in found))
            sweep = submit(f"s{step}")
        queued = subprocess.check_output(["squeue", "-hr", "-tPD", "-o%i"], text=True).split()
        assert sorted(queued) == sorted(task.job_id for task in sweep), (step, queued, list(sweep))
        if not was_stopped:
            break
    print(*sorted(seen), sep="\\n")
"""
STATES_LEFT = {
    "first": ["", "pending/False", "pending/True"],
    "retry": [
        "cancelled/True cancelled/True",
        "pending/False pending/False",
        "pending/True pending/False",
        "pending/True pending/True",
    ],
}


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
@pytest.mark.parametrize("action", ["first", "retry"])
@pytest.mark.long
def test_the_sweep_is_as_it_was_or_whole_or_is_mended(slurm, action, how):
    assert run_script(SCRIPT, action, how).split("\n")[:-1] == STATES_LEFT[action]


def test_a_wait_that_is_interrupted_while_it_reads_loses_no_result(local, monkeypatch):
    folder = local(abs, [-1, -2], workers=1).wait(PATIENCE).folder
    sweep, read_new = ps.load(folder), RecordReader.read_new

    def interrupted(reader):
        if read_new(reader) and "attempts" in reader.path.parts:
            raise KeyboardInterrupt
        return []

    with monkeypatch.context() as patch:
        patch.setattr(RecordReader, "read_new", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sweep.results()
    assert sweep.results(0) == [1, 2]


@pytest.fixture
def left_by_a_killed_client(slurm, wrap):
    """Its sbatch delivers the held job once there is a file named go."""
    wrap("sbatch", 'kill -9 $PPID; until [[ -e go ]]; do sleep 0.1; done; "$REAL" "$@" >/dev/null')
    start_script("import picklesubmit as ps; ps.submit_array(abs, [1], hold=True)").wait()
    wrap("sbatch", 'exec "$REAL" "$@"')
    return ps.load("abs")


def test_a_job_that_arrives_after_a_retry_is_cancelled_with_the_sweep(slurm, left_by_a_killed_client):
    sweep = left_by_a_killed_client.retry(hold=True)
    Path("go").touch()
    until(lambda: len(slurm.live_jobs()) == 2)
    sweep.delete()
    assert slurm.live_jobs() == []


def test_a_job_that_arrives_after_a_cancel_runs_nothing(slurm, left_by_a_killed_client):
    left_by_a_killed_client.cancel()
    Path("go").touch()
    slurm.run("scontrol", "release", *until(slurm.live_jobs))
    until(lambda: not slurm.live_jobs())
    assert ps.load("abs").status() == {"cancelled": 1}
