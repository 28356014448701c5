"""Sweeps that are queued bit by bit, with no client alive."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    ON_A_NODE,
    PATIENCE,
    cli,
    gated,
    has_started,
    only_file,
    open_gate,
    queued,
    unattended,
    until,
)

import picklesubmit as ps
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.session.backends.slurm.room import Room
from picklesubmit.session.scheduler.replies import Row


def look_around(n):
    with open(f"call-{n}", "a") as file:
        print(n, file=file)
    return n, os.getenv("SLURM_MEM_PER_NODE"), os.getenv("FROM_SUBMITTER")


def test_a_sweep_over_the_sites_limit_finishes_by_itself(slurm, monkeypatch):
    with monkeypatch.context() as submitter:
        submitter.setenv("FROM_SUBMITTER", "yes")
        submitter.setenv("SBATCH_TIMELIMIT", "3")
        sweep = ps.submit_array(look_around, range(60), qos="capped", mem="100M")
    assert (sweep[59].state, sweep[59].job_id) == ("pending", None)
    assert "waits for room" in sweep[59].reason
    assert unattended(slurm, sweep)[0] == [(n, "100", "yes") for n in range(60)]
    assert [Path(f"call-{n}").read_text() for n in range(60)] == [f"{n}\n" for n in range(60)]
    assert slurm.job(ps.load(sweep.folder)[59].job_id)["TimeLimit"] == "00:03:00"


def test_max_queued_holds_and_a_slow_element_holds_up_no_other(slurm):
    sweep = ps.submit_array(lambda n: n or gated(n), range(7), max_queued=2)
    later = ps.submit_array(lambda: sweep.results(0), [()], dependency=sweep)
    assert "waits for the sweep" in later[0].reason
    counts = []
    until(lambda: counts.append(len(queued(slurm)[0])) or list(sweep.folder.glob("*/0/attempts/6.0.0.rec")))
    open_gate()
    assert (max(counts), unattended(slurm, later)[0]) == (2, [list(range(7))])


@pytest.mark.parametrize("is_damaged", [False, True], ids=["a failure", "half deleted"])
def test_what_depends_on_a_fed_sweep_is_cancelled_after(slurm, is_damaged):
    sweep = ps.submit_array(lambda n: 1 / gated(n), [1, 0], max_queued=1)
    later = ps.submit_array(abs, [1], dependency=sweep)
    if is_damaged:
        sweep.cancel([1])
        (sweep.folder / "manifest.json").unlink()
    open_gate()
    (error,), _ = unattended(slurm, later)
    assert (type(error), "dependency" in str(error)) == (ps.TaskCancelled, True)
    assert not list(later.folder.glob("*/*/notes/once-stranded.rec"))


def test_it_survives_the_death_of_an_element_and_of_the_keeper(slurm):
    sweep = ps.submit_array(gated, list("abcd"), max_queued=1)
    has_started("a")
    slurm.run("scancel", *queued(slurm)[0])
    has_started("b")
    slurm.run("scancel", *until(lambda: queued(slurm)[1]))
    open_gate()
    (first, *rest), _ = unattended(slurm, sweep)
    assert (type(first), rest) == (ps.TaskCancelled, list("bcd"))


def test_cancelling_stops_the_feeding(slurm):
    sweep = ps.submit_array(gated, list("abcd"), max_queued=1)
    has_started("a")
    sweep[1].cancel()
    open_gate("a")
    has_started("c")
    sweep.cancel()
    unattended(slurm, sweep)
    assert [task.state for task in ps.load(sweep.folder)] == ["done", *["cancelled"] * 3]
    assert sorted(path.name for path in Path().glob("started-*")) == ["started-a", "started-c"]
    assert cli("retry", sweep.folder) == "Submitted 3 task(s) again.\n"
    open_gate()
    assert unattended(slurm, sweep) == (list("abcd"), 1)


def test_what_the_first_part_waited_for_does_not_hold_back_the_rest(slurm):
    sweep = ps.submit_array(abs, range(3), max_queued=1, hold=True)
    slurm.run("scontrol", "release", sweep.job_ids[0])
    assert unattended(slurm, sweep)[0] == [0, 1, 2]


def test_where_nodes_cannot_submit_a_client_feeds_and_says_so(slurm, wrap):
    refusal = "sbatch: error: Batch job submission failed: Access/permission denied"
    wrap("sbatch", f'{ON_A_NODE} && echo "{refusal}" >&2 && exit 1\nexec "$REAL" "$@"')
    sweep = ps.submit_array(abs, range(3), max_queued=1)
    until(lambda: not slurm.live_jobs())
    assert "the nodes cannot queue jobs" in ps.load(sweep.folder)._repr_html_()
    with pytest.warns(ps.PickleSubmitWarning, match="nodes cannot queue jobs.*only while a client"):
        assert ps.load(sweep.folder).results(PATIENCE) == [0, 1, 2]
    assert "Access/permission denied" in only_file(sweep, "logs/job-keeper.log").read_text()


def test_an_element_that_two_feeders_have_queued_runs_once(slurm):
    sweep = ps.submit_array(gated, ["a"], max_queued=1)
    has_started("a")
    slurm.run("sbatch", "--wait", only_file(sweep, "launch.sh"), "0", "0")
    open_gate()
    assert (sweep.results(PATIENCE), sweep[0].attempts) == (["a"], 1)


def test_workers_that_were_never_needed_keep_no_keeper_alive(slurm):
    sweep = ps.submit_array(lambda n: 1 // n, range(4), workers=3, max_queued=1, time=2, max_time=4)
    (error, *values), _ = unattended(slurm, sweep)
    assert (type(error), values, len(sweep.job_ids)) == (ZeroDivisionError, [1, 0, 0], 1)


def test_two_free_places_are_enough_and_one_is_warned_of(slurm):
    slurm.run("sbatch", "--hold", "--qos=capped", "--array=1-18", "--wrap=true")
    slurm.run("sbatch", "--hold", "--array=1-5", "--wrap=true")
    sweep = ps.submit_array(abs, range(2), qos="capped", max_queued=1)
    until(lambda: list(sweep.folder.glob("*/0/attempts/1.0.0.rec")))
    until(lambda: len(slurm.live_jobs()) == 23)
    slurm.run("sbatch", "--hold", "--qos=capped", "--wrap=true")
    with pytest.warns(ps.PickleSubmitWarning, match="only while a client waits"):
        sweep = ps.submit_array(abs, range(2), qos="capped")
    assert sweep.results(PATIENCE) == [0, 1]


def test_once_all_is_queued_a_client_queues_no_keeper(slurm, wrap):
    sweep = ps.submit_array(gated, ["a"], max_queued=1)
    wrap("sbatch", 'touch called; exec "$REAL" "$@"')
    with pytest.raises(TimeoutError):
        ps.load(sweep.folder).wait(1.5)
    assert (Path("called").exists(), queued(slurm)[1]) == (False, [])


def test_other_jobs_that_may_not_count_do_not_stop_the_feeding():
    others = Row("7", "0-32", "PENDING", "0:0", None, "")
    assert list(Room([others], SweepFolder(Path("sweep"))).sizes_to_try(50, 20)) == [20, 10, 5, 2, 1]


def test_one_element_is_tried_even_if_the_keeper_seems_to_take_the_last_place():
    room = Room([], SweepFolder(Path("sweep")))
    room.keeper_count = 1
    assert list(room.sizes_to_try(5, 1)) == [1]


def test_a_copy_of_the_folder_is_not_fed(slurm):
    sweep = ps.submit_array(abs, range(3), max_queued=1, hold=True)
    ps.settings.grace = 0
    with pytest.raises(ps.SubmitError, match="not submitted"):
        ps.load(shutil.copytree(sweep.folder, "copy"))[2].result(PATIENCE)
    assert len(queued(slurm)[0]) == 1


def test_it_is_fed_on_the_far_side(slurm, ssh):
    ssh.make_default()
    sweep = ps.submit_array(abs, range(4), host="cluster", max_queued=2)
    sweep.extend(abs, [-4])
    until(lambda: not slurm.live_jobs())
    assert len(list(ssh.home.rglob("attempts/*.marker"))) == 5  # No client has looked yet.
    assert ps.load(sweep.folder).results(PATIENCE) == list(range(5))
    assert all(task.job_id for task in ps.load(sweep.folder))


def test_what_cannot_be_fed_is_refused(slurm):
    with pytest.raises(ps.OptionError, match="max_queued=None, or use submit_array"):
        ps.to_array_batch_script("dest", abs, [1], max_queued=1)
    with pytest.raises(ps.OptionError, match="cannot be used in a group"):
        ps.submit_group({"a": ps.role(abs, 1)}, max_queued=1)
    with pytest.raises(ps.OptionError, match="aftercorr"):
        ps.submit_array(abs, [1], max_queued=1, dependency="aftercorr:1")
