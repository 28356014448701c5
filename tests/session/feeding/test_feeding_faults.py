"""Feeding through faults that pass, and stopping in those that do not. No client looks meanwhile."""

import json
import os
import shutil
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
from helpers import ON_A_NODE, PATIENCE, gated, has_started, only_file, open_gate, queued, unattended, until

import picklesubmit as ps
from picklesubmit.session.feeding import backoff

THROTTLED = 'echo "sbatch: error: Reached jobs per hour limit" >&2'
THROTTLED += '; echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" >&2'
AWAY = 'echo "error: Unable to contact slurm controller (connect failure)" >&2'


def fail_while_flagged(wrap, command, words, only_if="true"):
    """While the file ``fault`` exists, the command fails, and adds a line to ``failures``."""
    here = os.getcwd()
    fails = f"[[ -e {here}/fault ]] && {only_if}"
    wrap(
        command, f'if {fails}; then echo {command} >>{here}/failures; {words}; exit 1; fi\nexec "$REAL" "$@"'
    )


def failures():
    return Path("failures").read_text().split() if Path("failures").exists() else []


def waiting_keeper(slurm):
    """The fields of the keeper, once it waits for a time rather than for an element."""

    def look():
        _, keepers = queued(slurm)
        fields = slurm.job(keepers[0]) if len(keepers) == 1 else {}
        return fields if fields.get("Reason") == "BeginTime" and fields["StartTime"] != "Unknown" else None

    return until(look)


def seconds_until_start(fields):
    return datetime.fromisoformat(fields["StartTime"]).timestamp() - time.time()


def pretend_it_has_lasted(sweep, seconds):
    path = only_file(sweep, "backoff.json")
    until(lambda: json.loads(path.read_text())["since"])
    path.write_text(json.dumps(json.loads(path.read_text()) | {"since": time.time() - seconds}))


def test_the_gaps_double_and_go_on_for_over_an_hour(monkeypatch):
    now, state, gaps = [1000.0], backoff.Backoff(), []
    monkeypatch.setattr(time, "time", lambda: now[0])
    while state.seconds_without_progress <= backoff.SECONDS_FOR_REFUSAL:
        state = state.after("the same", has_failed=True)
        gaps.append(state.gap)
        now[0] += state.gap
    assert (gaps[:5], max(gaps), len(gaps), sum(gaps) > 3600) == ([5, 5, 10, 20, 40], 900, 14, True)
    assert state.after("progress", has_failed=False).gap == 0


def test_a_refused_part_is_tried_again_and_status_has_slurms_words(slurm, wrap):
    fail_while_flagged(wrap, "sbatch", THROTTLED, "[[ $* == *--wrap* ]]")
    Path("fault").touch()
    sweep = ps.submit_array(abs, range(3), max_queued=1)
    until(lambda: len(failures()) >= 2)
    assert "Reached jobs per hour limit" in ps.load(sweep.folder)._repr_html_()
    os.unlink("fault")
    assert unattended(slurm, sweep)[0] == [0, 1, 2]


def test_a_refusal_that_lasts_is_tried_less_often_and_then_fails_with_slurms_words(slurm, wrap):
    wrap("sbatch", '[[ $* == *--wrap* ]] && exec "$REAL" "$@" --account=closed\nexec "$REAL" "$@"')
    sweep = ps.submit_array(abs, [-1, -2], max_queued=1)

    def has_long_gap():
        pretend_it_has_lasted(sweep, 3700)
        return seconds_until_start(waiting_keeper(slurm)) > 600

    until(has_long_gap)
    pretend_it_has_lasted(sweep, backoff.SECONDS_FOR_REFUSAL + 1)
    slurm.run("scontrol", "update", f"JobId={waiting_keeper(slurm)['JobId']}", "StartTime=now")
    (first, second), _ = unattended(slurm, sweep)
    assert (first, type(second)) == (1, ps.TaskError)
    assert "could not be queued when its turn came:\n    sbatch: error" in str(second)


def test_it_outlasts_a_controller_that_is_away(slurm, wrap):
    for command in ("sbatch", "squeue", "scontrol"):
        fail_while_flagged(wrap, command, AWAY)
    sweep = ps.submit_array(gated, ["a", "b"], max_queued=1)
    has_started("a")
    Path("fault").touch()
    open_gate()
    until(lambda: only_file(sweep, "logs").joinpath("job-keeper.log").exists())
    until(lambda: only_file(sweep, "logs/job-keeper.log").read_text().count("put off") >= 2)
    os.unlink("fault")
    assert unattended(slurm, sweep)[0] == ["a", "b"]


@pytest.mark.long
def test_a_keeper_without_its_folder_goes_back_to_the_queue_for_longer_each_time(slurm):
    sweep = ps.submit_array(lambda n: n or gated(n), range(2), max_queued=1, folder="mount/sweeps")
    has_started(0)
    os.rename("mount", "away")
    slurm.run("scancel", *queued(slurm)[0])
    for restarts, gap in ((1, 60), (2, 120)):
        until(lambda n=restarts: waiting_keeper(slurm)["Restarts"] == str(n))
        until(lambda gap=gap: gap / 2 < seconds_until_start(waiting_keeper(slurm)) <= gap)
        if restarts == 2:
            os.rename("away", "mount")
        slurm.run("scontrol", "update", f"JobId={waiting_keeper(slurm)['JobId']}", "StartTime=now+6")
    assert unattended(slurm, sweep)[0][1] == 1


@pytest.mark.parametrize(("restarts", "is_deleted"), [(50, False), (1, True)])
def test_a_keeper_does_not_go_on_for_ever_nor_outlive_its_folder(slurm, wrap, restarts, is_deleted):
    sweep = ps.submit_array(abs, range(2), max_queued=1, hold=True)
    slurm.drain_queue()
    script = shutil.copy(only_file(sweep, "keeper.sh"), "keeper.sh")
    for command in ("squeue", "scontrol"):
        fail_while_flagged(wrap, command, AWAY)
    Path("fault").touch()
    if is_deleted:
        shutil.rmtree(sweep.folder)
    in_a_job = os.environ | {"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": str(restarts)}
    subprocess.run(["bash", script], env=in_a_job, timeout=120)
    assert "scontrol" not in failures()
    assert is_deleted or "50 tries have failed" in only_file(sweep, "logs/job-keeper.log").read_text()


def test_a_keeper_that_finds_no_place_for_a_successor_waits_in_the_queue_itself(slurm, wrap):
    at_limit = 'echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2'
    fail_while_flagged(wrap, "sbatch", at_limit, ON_A_NODE)
    sweep = ps.submit_array(gated, list("abc"), max_queued=2)
    Path("fault").touch()
    (keeper,) = queued(slurm)[1]
    open_gate("a")
    until(lambda: (slurm.job(keeper)["Restarts"], slurm.job(keeper)["Reason"]) == ("1", "Dependency"))
    os.unlink("fault")
    open_gate()
    assert unattended(slurm, sweep)[0] == list("abc")


def test_a_keeper_that_wakes_for_nothing_waits_longer_each_time(slurm, wrap):
    """This site drops dependencies, so every keeper would start at once."""
    wrap("scontrol", f'echo "$*" >>{os.getcwd()}/calls\nexec "$REAL" "${{@/#Dependency=*/Dependency=}}"')
    ps.submit_array(abs, range(2), max_queued=1, hold=True)

    def gaps():
        return [
            int(line.rpartition("+")[2]) for line in Path("calls").read_text().splitlines() if "+" in line
        ]

    first, second, third = until(lambda: gaps()[2:] and gaps()[:3])
    assert (first, second, third >= 5) == (0, 5, True)


def run_keeper_by_hand(sweep, restarts, **variables):
    in_a_job = os.environ | {"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": str(restarts)} | variables
    return subprocess.Popen(["/bin/bash", only_file(sweep, "keeper.sh")], env=in_a_job)


def is_stranded(sweep):
    return bool(list(sweep.folder.glob("*/*/notes/once-stranded.rec")))


@pytest.fixture
def abandoned(slurm):
    """A fed sweep that has no job left."""
    sweep = ps.submit_array(abs, range(4), max_queued=1, hold=True)
    slurm.drain_queue()
    return sweep


def test_a_keeper_outlasts_a_controller_in_standby_also_after_many_good_passes(slurm, wrap, abandoned):
    for command in ("squeue", "scontrol"):
        fail_while_flagged(wrap, command, 'echo "Slurm backup controller in standby mode" >&2')
    assert run_keeper_by_hand(abandoned, 70).wait(PATIENCE) == 0
    slurm.drain_queue()
    Path("fault").touch()
    keeper = run_keeper_by_hand(abandoned, 72)
    until(lambda: "scontrol" in failures())
    os.unlink("fault")
    assert (keeper.wait(PATIENCE), is_stranded(abandoned)) == (0, False)


def test_a_keeper_whose_python_is_away_says_so_and_tries_again(slurm, wrap):
    for name in ("python3", *(f"python3.{minor}" for minor in range(10, 15))):
        wrap(name, "exit 1")
    python = Path("python").absolute()
    sweep = ps.submit_array(abs, range(2), max_queued=1, hold=True)
    slurm.drain_queue()
    script = only_file(sweep, "keeper.sh")
    script.write_text(script.read_text().replace(sys.executable, str(python)))
    keeper = run_keeper_by_hand(sweep, 0)
    until(lambda: "finds no Python" in ps.load(sweep.folder)._repr_html_())
    python.symlink_to(sys.executable)
    assert (keeper.wait(PATIENCE), is_stranded(sweep)) == (0, False)
    assert len(queued(slurm)[0]) == 1


def test_a_node_without_sbatch_is_reported(abandoned):
    assert run_keeper_by_hand(abandoned, 0, PATH="/nowhere").wait(PATIENCE) == 0
    with pytest.warns(ps.PickleSubmitWarning, match="The nodes cannot queue jobs"):
        ps.load(abandoned.folder).status()


def test_the_users_other_jobs_are_no_progress_for_a_refused_part(slurm, wrap, abandoned):
    fail_while_flagged(wrap, "sbatch", THROTTLED, "[[ $* == *--wrap* ]]")
    Path("fault").touch()
    began = []
    for _ in range(2):
        slurm.drain_queue()
        slurm.run("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
        run_keeper_by_hand(abandoned, 0).wait(PATIENCE)
        began.append(backoff.Backoff(**json.loads(only_file(abandoned, "backoff.json").read_text())).since)
    assert began[0] == began[1] is not None


def test_a_sweep_waits_for_another_whose_folder_is_away(slurm):
    first = ps.submit_array(gated, ["a", "b"], max_queued=1, folder="mount/sweeps")
    later = ps.submit_array(abs, [-1], dependency=first)
    has_started("a")  # Slurm makes the folder of a job's log at its start, which would fill the gap.
    os.rename("mount", "away")
    run_keeper_by_hand(later, 0).wait(PATIENCE)
    os.rename("away", "mount")
    open_gate()
    assert later.results(PATIENCE) == [1]


def test_a_submission_warns_if_it_could_leave_no_keeper(slurm, wrap):
    first = ps.submit_array(gated, ["a", "b"], max_queued=1)
    fail_while_flagged(wrap, "squeue", AWAY)
    Path("fault").touch()
    with pytest.warns(ps.PickleSubmitWarning, match="No job could be left"):
        later = ps.submit_array(abs, [-1], dependency=first)
    os.unlink("fault")
    open_gate()
    assert later.results(PATIENCE) == [1]


@pytest.mark.long
def test_a_client_with_other_variables_names_a_keeper_that_is_held(slurm, monkeypatch):
    sweep = ps.submit_array(lambda n: n or gated(n), range(2), max_queued=1)
    slurm.run("scontrol", "hold", *queued(slurm)[1])
    open_gate()
    monkeypatch.setenv("DATA", "other")
    command = [sys.executable, "-c", f"import picklesubmit as ps; ps.load({str(sweep.folder)!r}).wait()"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        assert any("which is pending: JobHeld" in line for line in client.stderr)
        slurm.run("scontrol", "release", *queued(slurm)[1])
        assert client.wait(PATIENCE) == 0
