"""A shared folder lags, and has errors that pass."""

import errno
import os
import threading
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_there, only_file, open_gate, starts, until

import picklesubmit as ps

# Longer than any test here, so that none can pass by waiting it out.
LAG = 600


def test_nothing_is_missed_for_having_been_looked_for_too_early(custom_slurm):
    slurm = custom_slurm(lag=LAG)

    # Output comes with the result, also while the process that wrote it goes on.
    packed = ps.submit_array(lambda x: print(x) if x else gated(x), [1, 0], workers=1, hold=True)
    named = ps.submit_array(print, [2], output="logs/%a.out", hold=True)
    assert [packed[0].stdout(), named[0].stdout(), os.path.exists("logs/0.out")] == ["", "", False]
    slurm.run("scontrol", "release", *packed.job_ids, *named.job_ids)
    assert [(task.result(PATIENCE), task.stdout()) for task in (packed[0], named[0])] == [
        (None, "1\n"),
        (None, "2\n"),
    ]
    open_gate(0)

    # The batch script runs on the first role's node, and must see what another node has stored.
    group = ps.submit_group({"slow": ps.role(gated, "slow"), "quick": ps.role(int, partition="gpu")})
    until(lambda: "exit" in "".join(path.read_text() for path in group.folder.glob("*/1/attempts/*.marker")))
    open_gate("slow")
    assert group.results(PATIENCE) == ["slow", 0]

    def resume_on_every_rank():
        context = ps.context()
        found = context.load_checkpoint()
        Path(f"looked-{context.rank}").touch()
        if found is None and context.rank == 0:
            until(lambda: is_there("looked-1"))
            context.save_checkpoint("saved")
            raise ValueError("once")
        return found

    (task,) = ps.submit_array(resume_on_every_rank, [()], nodes=2, retries=1)
    assert task.rank_results(PATIENCE) == ["saved", "saved"]


def test_errors_on_every_host_end_no_wait_no_packer_and_no_future(custom_slurm, tmp_path):
    slurm = custom_slurm(lag=LAG)
    # A task's own print would fail too, and that is not ours to mend.
    options = {"folder": slurm.work / "sweeps", "setup_commands": "exec >/dev/null"}
    os.chdir(tmp_path)

    def task(name):
        return gated(name if name == "first" else "other") and name

    for number in (errno.ESTALE, errno.EIO):
        names = ["first", *(f"{number}-{each}" for each in range(5))]
        packed = ps.submit_array(task, names, workers=1, **options)
        with ps.Executor(**options) as executor:
            early = executor.submit(task, "first")
            until(lambda: len(starts("first")) == 2)
            slurm.fail_folder(number, seconds=3)
            open_gate()
            late = executor.submit(abs, -1)
            assert packed.results(PATIENCE) == names
            assert (early.result(PATIENCE), late.result(PATIENCE)) == ("first", 1)
        assert (len(starts("first")), len(starts("other"))) == (2, 5)
        for name in ("gate", "started-first", "started-other"):
            os.remove(name)


def test_errors_while_a_sweep_is_submitted_started_or_looked_up(custom_slurm, tmp_path, wrap):
    slurm = custom_slurm(lag=LAG)
    os.chdir(tmp_path)
    fault, once = slurm.folder / "export.fault", tmp_path / "once"
    outage = f"echo {errno.ESTALE} >{fault}; (sleep 3; rm {fault}) &"
    wrap("srun", f'if mkdir {once}; then {outage} fi; "$REAL" "$@"')
    slurm.fail_folder(errno.EIO, seconds=1)
    sweep = ps.submit_array(abs, [-1], folder=slurm.work / "sweeps")
    assert (sweep.results(PATIENCE), once.exists()) == ([1], True)
    looks = {
        1: lambda: len(ps.sweeps(slurm.work / "sweeps")),
        "abs": lambda: ps.load(sweep.folder).name,
        "<Sweep 'abs': 1 done>": lambda: repr(sweep),
    }
    for expected, look in looks.items():
        slurm.fail_folder(errno.ESTALE, seconds=0.5)
        assert look() == expected


@pytest.mark.parametrize("part", ["", "submissions/0", "submissions/0/attempts", "submissions/0/notes"])
def test_a_folder_that_is_away_for_a_moment(submit, part):
    sweep = submit(gated, ["a", "b", "c"], workers=1)
    has_started("a")
    (sweep.folder / part).rename("away")
    threading.Timer(2, Path("away").rename, [sweep.folder / part]).start()
    open_gate()
    assert sweep.results(PATIENCE) == ["a", "b", "c"]
    assert [len(starts(name)) for name in "abc"] == [1, 1, 1]


@pytest.mark.parametrize(
    ("size", "partly"),
    [
        (500_000, lambda whole: whole[:300_000]),
        (500_000, lambda whole: whole[:200_000] + bytes(8192) + whole[208_192:]),
        (9_000, lambda whole: whole[:4096] + bytes(4096) + whole[8192:]),
        (9_000, lambda whole: bytes(4096) + whole[4096:]),
    ],
    ids=["short", "gap", "gap in a small value", "gap at the start"],
)
def test_a_value_that_is_still_arriving_is_not_damaged(local, size, partly):
    folder = local(lambda: b"x" * size, [()]).wait(PATIENCE).folder
    sweep = ps.load(folder)
    until(lambda: "done" in only_file(sweep, "attempts/0.0.marker").read_text())
    path = only_file(sweep, "attempts/0.0.0.rec")
    whole = path.read_bytes()
    path.write_bytes(partly(whole))
    assert sweep.to_dict()["error"] == [None]

    def arrive():
        with path.open("r+b") as file:
            file.write(whole)

    threading.Timer(1, arrive).start()
    assert sweep.results(PATIENCE) == [b"x" * size]


def test_a_result_later_than_the_grace_period_says_how_to_wait_longer(slurm):
    folder = ps.submit_array(abs, [1]).wait(PATIENCE).folder
    until(lambda: not slurm.live_jobs())
    only_file(ps.load(folder), "attempts/0.0.0.rec").unlink()
    ps.settings.grace = 0
    with pytest.raises(ps.TaskLost, match=r"may lag.*ps\.settings\.grace"):
        ps.load(folder).results(PATIENCE)


def test_a_long_outage_is_named_and_nothing_is_given_up(custom_slurm, tmp_path):
    slurm = custom_slurm(lag=LAG)
    os.chdir(tmp_path)
    ps.settings.grace = 0
    sweep, doomed = (ps.submit_array(abs, [-1], hold=True, folder=slurm.work) for _ in range(2))
    doomed_job = doomed[0].job_id
    with ps.Executor(folder=slurm.work, setup_commands="exec >/dev/null") as executor:
        future = executor.submit(gated, "a")
        has_started("a")
        slurm.fail_folder(errno.EIO, seconds=18)
        open_gate()
        cancelling = threading.Thread(target=doomed.cancel)
        cancelling.start()
        with (
            pytest.warns(ps.PickleSubmitWarning, match="not been readable for 10 s"),
            pytest.raises(TimeoutError),
        ):
            sweep.wait(12)
        with pytest.raises(ps.PickleSubmitError, match="Input/output error"):
            sweep.status()
        assert doomed_job not in slurm.live_jobs()
        assert future.result(PATIENCE) == "a"
    cancelling.join()
    assert (sweep.status(), doomed.status()) == ({"pending": 1}, {"cancelled": 1})
