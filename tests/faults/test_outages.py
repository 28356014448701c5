"""A disk that is full for a moment, a folder that is away, and what errors may claim after such events."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_running, open_gate, until

import picklesubmit as ps

pytestmark = pytest.mark.one_release


def fill(disk):
    subprocess.run(["cp", "/dev/zero", disk / "filler"], capture_output=True)


@pytest.mark.parametrize("options", [{}, {"workers": 2}], ids=["lone", "packed"])
def test_tasks_wait_for_room_before_they_start(slurm, small_disk, options):
    sweep = ps.submit_array(abs, [-1, -2], hold=True, folder=small_disk, **options)
    fill(small_disk)
    slurm.run("scontrol", "release", sweep.job_ids[0])
    until(lambda: len(list(sweep.folder.glob("submissions/0/attempts/*.marker"))) == 2)
    (small_disk / "filler").unlink()
    assert sweep.results(PATIENCE) == [1, 2]


@pytest.mark.parametrize("options", [{"array_parallelism": 1}, {"workers": 1}], ids=["lone", "packed"])
def test_a_value_waits_for_room_and_so_does_the_next_task(local, small_disk, options):
    def task(name):
        value = gated(name) * 10_000
        Path(f"returns-{name}").touch()
        return value

    sweep = local(task, ["a", "b"], folder=small_disk, **options)
    has_started("a")
    fill(small_disk)
    open_gate()
    until(Path("returns-a").exists)
    time.sleep(1)  # This is the length of the outage.
    (small_disk / "filler").unlink()
    assert sweep.results(PATIENCE) == ["a" * 10_000, "b" * 10_000]


@pytest.mark.parametrize("options", [{"max_queued": 1}, {"workers": 1}], ids=["fed", "packed"])
def test_a_sweep_is_cancelled_and_deleted_on_a_full_disk(submit, small_disk, options):
    sweep = submit(gated, ["a", "b", "c"], folder=small_disk, **options)
    pid = has_started("a")
    fill(small_disk)
    sweep[0].cancel()
    until(lambda: not is_running(pid))
    sweep.cancel()
    assert ps.load(sweep.folder).wait(PATIENCE).status() == {"cancelled": 3}
    sweep.delete()
    assert os.listdir(small_disk) == ["filler"]


def test_a_live_sweep_is_deleted_where_no_file_can_be_made(slurm, small_disk):
    sweep = ps.submit_array(gated, ["a", "b", "c"], folder=small_disk, max_queued=1)
    has_started("a")
    used = os.statvfs(small_disk).f_files - os.statvfs(small_disk).f_ffree
    subprocess.run(["mount", "-o", f"remount,nr_inodes={used}", small_disk], check=True)
    sweep.delete()
    until(lambda: not slurm.live_jobs())
    assert not sweep.folder.exists()


def test_a_local_chain_outlasts_the_loss_of_what_it_waits_for(local):
    near, far = local(gated, ["near"]), local(abs, [-1], folder="mount/sweeps")
    # It has yet to end when the last is submitted, so that one must look at it.
    far.extend(gated, ["far"])
    last = local(abs, [-2], dependency=[near, far])
    open_gate("far")
    far.results(PATIENCE)
    until(lambda: not far.finishing())
    os.rename("mount", "away")
    open_gate("near")
    near.results(PATIENCE)
    time.sleep(12)  # A sweep that has been missing from its place for 10 s counts as deleted.
    os.rename("away", "mount")
    assert last.results(PATIENCE) == [2]


def test_a_task_whose_second_set_up_fails_has_started(local):
    def task():
        Path("broken").touch()
        raise ValueError

    sweep = local(task, [()], retries=1, setup_commands="test ! -e broken")
    with pytest.raises(ps.SetupFailed, match="could not start again"):
        sweep.results(PATIENCE)
