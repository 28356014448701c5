"""A task maps the same file as the script, or gets a copy that loses nothing."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import PATIENCE

import picklesubmit as ps
from picklesubmit.session.payload import memmaps
from picklesubmit.session.submitting import mapped_files


def stored(name, values, mode):
    np.save(name, values)
    return np.load(f"{name}.npy", mmap_mode=mode)


def fill(part, value):
    part[...] = value


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_writes_to_any_view_arrive_and_nothing_is_truncated(local, options):
    scores = np.memmap("scores", "i4", "w+", offset=5000, shape=(3, 4), order="F")
    scores[2] = 9

    def task(part, value):
        fill(part, value)
        scores[1, value] = -value
        scores.flush()
        return type(part), scores.filename

    parts = [(scores[0, ::-2], 1), (np.asarray(scores).T[:1, 0], 2)]
    assert local(task, parts, **options).results(PATIENCE) == [
        (cls, scores.filename) for cls in (np.memmap, np.ndarray)
    ]
    assert scores.tolist() == [[2, 1, 0, 1], [0, -1, -2, 0], [9] * 4]


def test_a_map_is_not_copied_even_if_it_was_renamed_or_is_a_modules(local, monkeypatch):
    Path("holder.py").write_text("DATA = None")
    monkeypatch.syspath_prepend(Path.cwd())
    import holder

    holder.DATA = stored("rows", np.ones((2, 10**6)), "r")
    rows = np.load("rows.npy", mmap_mode="c")
    os.rename("rows.npy", "moved.npy")
    sweep = local(lambda row: holder.DATA.sum() + row.sum(), [(row,) for row in rows], workers=1)
    assert sweep.results(PATIENCE) == [3e6] * 2
    assert sum(path.stat().st_size for path in sweep.folder.glob("submissions/**/*.rec")) < 4e6


def test_a_copy_on_write_map_keeps_the_scripts_changes_and_not_a_tasks(local):
    def task(array):
        array[0] += 1
        return array.tolist()

    clean, changed = stored("a", [0, 0], "c"), stored("b", [0, 0], "c")
    changed[1] = 5
    sweep = local(task, [(clean,), (clean,), (changed,)], workers=1)
    assert sweep.results(PATIENCE) == [[1, 0], [1, 0], [1, 5]]
    assert np.load("a.npy").tolist() == [0, 0]


def test_a_file_that_is_gone_or_temporary_is_copied_and_takes_no_writes(local):
    replaced = stored("a", [1], "r+")
    os.remove("a.npy")
    np.save("a", [2])
    gate = {"setup_commands": "until [ -e gate ]; do sleep 0.05; done"}
    with tempfile.NamedTemporaryFile() as file:
        np.array([3]).tofile(file.name)
        calls = [(list, replaced), (list, np.memmap(file.name, int, "r")), (fill, replaced, 0)]
        sweep = local(lambda f, *args: f(*args), [*calls, (list, stored("b", [4], "r"))], workers=1, **gate)
    os.remove("b.npy")
    Path("gate").touch()
    first, second, written, missing = sweep.results(PATIENCE, return_exceptions=True)
    assert (first, second) == ([1], [3])
    assert "read-only" in str(written)
    assert "b.npy, which a memory-mapped array was made from, is missing" in str(missing)


@pytest.mark.parametrize(("mode", "most_read"), [("r", 100), ("r", 0), ("r+", 100)])
def test_a_resume_follows_the_input_and_not_the_output(local, monkeypatch, mode, most_read):
    monkeypatch.setattr(memmaps, "MOST_BYTES_READ", most_read)
    source, target = stored("source", [1, 2], mode), stored("target", [0, 0], "r+")

    def task(place, number):
        place[0] = source[number]
        return os.urandom(8)

    def run():
        items = [(target[n : n + 1], n) for n in range(2)]
        return local(task, items, name="n", resume=True, workers=1).results(PATIENCE)

    assert run() == run()
    np.load("source.npy", mmap_mode="r+")[:] = [3, 4]
    run()
    assert target.tolist() == [3, 4]


@pytest.mark.parametrize("size", [2, 10**6])
def test_a_resume_fills_an_output_again_that_the_script_has_cleared(local, size):
    def run(target):
        items = [(np.ma.array(target[n : n + 1]), n + 1) for n in range(2)]
        return local(fill, items, name="n", resume=True, workers=1).wait(PATIENCE).job_ids

    target = np.memmap("target", int, "w+", shape=size)
    jobs = run(target)
    target[0] = 7
    assert run(target) == jobs
    if size == 2:
        target[:] = 0
    else:
        target = np.memmap("target", int, "w+", shape=size)
    run(target)
    assert target[:2].tolist() == [1, 2]


def test_on_nfs_elements_may_not_share_a_writable_map(slurm, monkeypatch):
    device = os.stat(".").st_dev
    Path("mounts").write_text(f"1 1 {os.major(device)}:{os.minor(device)} / / rw shared:1 - nfs4 host:/ rw")
    monkeypatch.setattr(mapped_files, "_MOUNTS", Path("mounts"))
    one, other = stored("one", [0, 0], "r+"), stored("other", [0], "r+")
    halves = [(one[:1], 1), (one[1:], 2)]
    for task, items in (fill, halves), (lambda n: fill(one, n), range(2)):
        with pytest.raises(ps.SerializationError, match="one.npy: on NFS.*mode 'r'"):
            ps.submit_array(task, items)
    assert not slurm.live_jobs()
    ps.submit_array(fill, halves, workers=1, hold=True)
    ps.submit_array(fill, [(one, 1), (other, 2)], hold=True)


def test_over_ssh_a_map_is_copied_or_refused(ssh, monkeypatch):
    monkeypatch.setattr(memmaps, "MOST_BYTES_READ", 0)
    options = {**ssh.options, "chdir": os.getcwd(), "python": sys.executable, "name": "n", "resume": True}
    with pytest.raises(
        ps.SerializationError, match="writable memory map of .*a.npy: tasks on .* cannot reach"
    ):
        ps.submit_array(fill, [(stored("a", [1], "r+"), 1)], **options)
    items = [(stored("b", [1, 2], "r"),)]
    sweeps = [ps.submit_array(lambda b: (b.filename, b.sum()), items, **options) for _ in range(2)]
    assert sweeps[1].results(PATIENCE) == [(None, 3)]
    assert len(sweeps[1].job_ids) == 1
