"""Several handles, threads and processes that share one sweep."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, is_there, open_gate, starts, until

import picklesubmit as ps

REFUSE = 'echo "sbatch: error: Batch job submission failed: policy" >&2; exit 1'


@pytest.fixture
def refused_meanwhile(slurm, wrap):
    """Runs an action whose sbatch hangs for as long as the block lasts, or two seconds, and then refuses."""
    wrap(
        "sbatch",
        'mv refuse refusing 2>/dev/null || exec "$REAL" "$@"\n'
        f"for _ in {{1..20}}; do [[ -e refusing ]] && sleep 0.1; done; {REFUSE}",
    )

    @contextlib.contextmanager
    def during(action):
        Path("refuse").touch()
        with ThreadPoolExecutor() as pool:
            refusal = pool.submit(action)
            until(lambda: is_there("refusing"))
            yield
            os.remove("refusing")
        with pytest.raises(ps.SubmitError, match="Nothing was queued"):
            refusal.result()

    return during


def test_an_extension_stands_though_another_is_refused(refused_meanwhile):
    sweep = ps.submit_array(abs, [-1])
    with refused_meanwhile(lambda: ps.load("abs").extend(abs, [-2])):
        [added] = ps.load("abs").extend(abs, [-3])
    assert (added.index, sweep.results(PATIENCE)) == (1, [1, 3])


def test_an_open_handle_never_sees_a_resume_that_is_refused(refused_meanwhile):
    def resume(items):
        return ps.submit_array(abs, items, name="n", resume=True, workers=1)

    handle = resume([-1, -2]).wait(PATIENCE)
    with refused_meanwhile(lambda: resume([-3, -2, -1])):
        assert handle.status() == {"done": 2}
    resume([-1, -30, -2, -40])
    assert handle.results(PATIENCE) == [1, 30, 2, 40]


def test_a_name_never_opens_a_newer_sweep_that_is_then_refused(refused_meanwhile):
    standing = ps.submit_array(abs, [-1], hold=True)
    with refused_meanwhile(lambda: ps.submit_array(abs, [-2])):
        assert ps.load("abs").folder == standing.folder


def test_a_name_opens_a_newer_sweep_whose_submission_was_still_under_way(slurm, wrap):
    ps.submit_array(abs, [-1], hold=True)
    wrap("sbatch", 'touch queueing; sleep 1; exec "$REAL" "$@"')
    with ThreadPoolExecutor() as pool:
        newer = pool.submit(ps.submit_array, abs, [-2], hold=True)
        until(lambda: is_there("queueing"))
        assert ps.load("abs").folder == newer.result().folder


def test_threads_that_extend_at_once_are_all_added(slurm):
    sweep = ps.submit_array(abs, [0], hold=True)

    def extend(n):
        [task] = (sweep if n % 2 else ps.load("abs")).extend(abs, [n], hold=True)
        return task.index, task.args

    with ThreadPoolExecutor(16) as pool:
        added = sorted(pool.map(extend, range(1, 17)))
    assert added == [(task.index, task.args) for task in ps.load("abs")[1:]]
    assert sorted(task.args for task in sweep) == [(n,) for n in range(17)]
    assert len(slurm.live_jobs()) == 17


@pytest.mark.parametrize("action", ["resume", "retry"])
def test_the_same_request_from_several_clients_is_carried_out_once(slurm, action):
    def resume():
        return ps.submit_array(abs, [1, 2], name="n", resume=True, hold=True)

    if action == "retry":
        resume().cancel()
    start = threading.Barrier(6)

    def request(_):
        start.wait()
        return (resume() if action == "resume" else ps.load("n").retry(hold=True)).folder

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(request, range(6))) == {sweep.folder for sweep in ps.sweeps()}
    assert sorted(slurm.live_jobs()) == [task.job_id for task in ps.load("n")]


def test_a_task_that_another_client_retries_during_a_wait_is_awaited_anew(local):
    def flaky(name):
        return 1 / 0 if (name, ps.context().attempt) == ("b", 0) else gated(name)

    sweep = local(flaky, ["a", "b"], workers=1, tasks_at_once=2)
    until(sweep[1].done)
    with ThreadPoolExecutor() as pool:
        results = pool.submit(sweep.results, PATIENCE)
        each = sweep.as_completed(PATIENCE)
        assert next(each).index == 1
        ps.load(sweep.folder).retry()
        has_started("b")
        open_gate("a")
        assert [task.index for task in each] == [0]
        open_gate("b")
    assert results.result() == ["a", "b"]


@pytest.mark.parametrize("can_cancel", [True, False])
def test_a_retry_of_several_jobs_is_all_or_none_or_says_what_is_queued(slurm, wrap, can_cancel):
    sweep = ps.submit_array(abs, [-1], hold=True)
    sweep.extend(abs, [-2], hold=True)
    sweep.cancel()
    wrap("sbatch", f'mkdir first 2>/dev/null && exec "$REAL" "$@"; {REFUSE}')
    wrap("scancel", 'exec "$REAL" "$@"' if can_cancel else "exit 1")
    with pytest.raises(ps.SubmitError, match="is cancelled" if can_cancel else "not be cancelled") as refusal:
        sweep.retry(hold=True)
    assert "Nothing was queued" not in str(refusal.value)
    assert sweep.status() == ({"cancelled": 2} if can_cancel else {"pending": 2})
    assert slurm.live_jobs() == ([] if can_cancel else [sweep[0].job_id])
    wrap("sbatch", 'exec "$REAL" "$@"')
    wrap("scancel", 'exec "$REAL" "$@"')
    sweep.retry(hold=True)
    assert sorted(slurm.live_jobs()) == sorted(task.job_id for task in sweep)


def test_a_refused_tasks_checkpoint_reaches_no_other_task(custom_slurm, wrap):
    def remember(name):
        earlier = ps.context().load_checkpoint()
        ps.context().save_checkpoint(name)
        Path(f"saved-{name}").touch()
        return earlier

    custom_slurm(MaxArraySize=2)
    sweep = ps.submit_array(remember, ["first"])
    wrap(
        "sbatch",
        f'[[ ${{!#}} == 3 ]] || exec "$REAL" "$@"; until [[ -e saved-a ]]; do sleep 0.1; done; {REFUSE}',
    )
    with pytest.raises(ps.SubmitError, match="is cancelled"):
        sweep.extend(remember, ["a", "b", "c"])
    sweep.extend(remember, ["later"])
    assert sweep.results(PATIENCE) == [None, None]


@pytest.mark.parametrize("finder", ["another handle", "the retry"])
def test_a_damaged_large_value_is_run_again(local, finder):
    sweep = local(lambda n: bytes([n]) * 100_000, [1, 2], workers=1).wait(PATIENCE)
    path = sweep.folder / "submissions/0/attempts/0.0.0.rec"
    until(lambda: "done" in path.with_name("0.0.marker").read_text())
    whole = path.read_bytes()
    path.write_bytes(damaged := whole[:50_000] + b"x" + whole[50_001:])
    if finder == "another handle":
        assert isinstance(ps.load(sweep.folder)[0].exception(), ps.TaskLost)
        assert ps.load(sweep.folder).status() == {"done": 1, "failed": 1}
        path.write_bytes(whole)
        assert ps.load(sweep.folder).status() == {"done": 2}
        path.write_bytes(damaged)
    assert ps.load(sweep.folder).retry().results(PATIENCE) == [b"\1" * 100_000, b"\2" * 100_000]
    assert [task.attempts for task in sweep] == [2, 1]


@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_a_copy_spares_the_originals_jobs_and_a_moved_folder_does_not(slurm, is_of_first_release):
    sweep = ps.submit_array(abs, [1], hold=True)
    job_ids = [sweep[0].job_id]
    if is_of_first_release:
        (sweep.folder / "submissions/0/transaction.committed").unlink()
    copy = ps.load(shutil.copytree(sweep.folder, Path("backup", sweep.folder.name)))
    with pytest.warns(ps.PickleSubmitWarning, match="is a copy"):
        copy.cancel()
    copy.delete()
    assert (slurm.live_jobs(), os.listdir("backup")) == (job_ids, [])
    ps.load(sweep.folder.rename("moved")).delete()
    assert slurm.live_jobs() == []


def test_a_copy_spares_the_originals_folder_on_the_cluster(ssh, slurm):
    sweep = ps.submit_array(abs, [1], hold=True, **ssh.options)
    copy = ps.load(shutil.copytree(sweep.folder, Path("backup", sweep.folder.name)))
    with pytest.raises(ps.SubmitError, match="is a copy of"):
        copy.extend(abs, [2])
    copy.delete()
    assert slurm.live_jobs() == [sweep[0].job_id]
    assert (ssh.home / ".picklesubmit" / sweep.folder.name).exists()


def test_cancelling_waits_for_a_submission_and_leaves_no_job(slurm, wrap):
    sweep = ps.submit_array(abs, [1], hold=True)
    wrap("sbatch", 'touch queueing; sleep 1; exec "$REAL" "$@"')
    with ThreadPoolExecutor() as pool:
        extension = pool.submit(ps.load("abs").extend, abs, [2], hold=True)
        until(lambda: is_there("queueing"))
        sweep.cancel()
    assert (slurm.live_jobs(), extension.result()[0].state) == ([], "cancelled")


def test_deleting_does_so_too_even_twice_at_once(slurm, wrap):
    sweep = ps.submit_array(abs, [1], hold=True)
    wrap("sbatch", 'touch queueing; sleep 1; exec "$REAL" "$@"')
    with ThreadPoolExecutor() as pool:
        extension = pool.submit(ps.load("abs").extend, abs, [2], hold=True)
        until(lambda: is_there("queueing"))
        other = pool.submit(ps.load("abs").delete)
        sweep.delete()
    other.result()
    assert extension.exception() is None or "deleted" in str(extension.exception())
    assert (slurm.live_jobs(), ps.sweeps()) == ([], [])


def test_the_cluster_learns_of_a_resume_that_only_changes_the_rows(ssh):
    for items in ([1, 2, 3], [3, 1]):
        sweep = ps.submit_array(abs, items, name="n", resume=True, hold=True, **ssh.options)
    assert [task.args for task in ps.load(ssh.home / ".picklesubmit" / sweep.folder.name)] == [(3,), (1,)]


def test_an_untrusted_folder_cancels_no_job(slurm):
    sweep = ps.submit_array(abs, [1], hold=True)
    sweep.folder.chmod(0o770)
    [listed] = ps.sweeps()
    for action in (listed.cancel, listed.delete):
        with pytest.raises(ps.PickleSubmitError, match="trust=True"):
            action()
    assert (listed.status(), len(slurm.live_jobs())) == ({"pending": 1}, 1)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.every_python
def test_a_forked_child_and_its_parent_both_get_the_results(submit):
    sweep = submit(gated, ["a"])
    has_started("a")
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    is_held, may_go = threading.Event(), threading.Event()

    def hold_the_lock():
        with sweep._tracker._lock:
            is_held.set()
            may_go.wait()

    with ThreadPoolExecutor() as pool:
        results = pool.submit(sweep.results, PATIENCE)
        pool.submit(hold_the_lock)
        is_held.wait()
        child = context.Process(target=lambda: theirs.send((sweep[0].stdout(), sweep.results())), daemon=True)
        child.start()
        may_go.set()
        open_gate()
        assert results.result() == ["a"]
    assert ours.poll(PATIENCE)
    assert (ours.recv()[1], len(starts("a"))) == (["a"], 1)


@pytest.mark.every_python
def test_a_sweep_and_a_task_are_arguments_on_a_python_without_packages(local):
    def read(sweep, task):
        more = ps.submit_array(abs, [-5], backend="local", folder=ps.context().workdir)
        return sweep.results(), task.index, task.result(), more.results()

    venv.create("bare")
    first = local(abs, [-1, -2], workers=1).wait(PATIENCE)
    second = local(read, [(first, first[1])], python=os.path.abspath("bare/bin/python"))
    assert second.results(PATIENCE) == [([1, 2], 1, 2, [5])]
    assert pickle.loads(pickle.dumps(first[1])) == second[0].args[1] == first[1]


def test_a_client_that_has_fallen_silent_is_overtaken_and_nothing_runs_twice(slurm, wrap):
    """Its process lives on, as if it were stopped or on another host."""
    sweep = ps.submit_array(abs, [-1]).wait(PATIENCE)
    wrap("sbatch", 'mkdir stuck 2>/dev/null && until [[ -e go ]]; do sleep 0.1; done; exec "$REAL" "$@"')
    open_gate()
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(ps.load("abs").extend, gated, ["a"])
        until(lambda: is_there("stuck"))

        until(lambda: silence(sweep, 1) and len(sweep) == 2)
        assert sweep.retry().results(PATIENCE) == [1, "a"]
        Path("go").touch()
    until(lambda: not slurm.live_jobs())
    assert (stuck.result()[0].result(PATIENCE), len(starts("a")), len(sweep.job_ids)) == ("a", 1, 3)


def silence(sweep, number):
    """Makes the client of a transaction seem to have been silent for ten minutes."""
    for path in sweep.folder.glob(f"submissions/{number}/transaction.*"):
        with contextlib.suppress(FileNotFoundError):
            os.utime(path, (time.time() - 600,) * 2)
    return True


def test_a_silent_client_that_is_refused_spares_what_others_have_added(slurm, wrap):
    wrap(
        "sbatch",
        f'mkdir stuck 2>/dev/null || exec "$REAL" "$@"; until [[ -e go ]]; do sleep 0.1; done; {REFUSE}',
    )
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(ps.submit_array, abs, [-1])
        until(lambda: is_there("stuck"))
        sweep = ps.load("abs")
        extension = pool.submit(sweep.extend, abs, [-2])
        until(lambda: silence(sweep, 0) and extension.done())
        Path("go").touch()
    with pytest.raises(ps.SubmitError, match="could not be taken back"):
        stuck.result()
    assert sweep.retry().results(PATIENCE) == [1, 2]


def test_a_client_that_is_overtaken_while_it_writes_starts_over(local, monkeypatch):
    is_pickling, may_go = threading.Event(), threading.Event()

    class Slow:
        def __reduce__(self):
            is_pickling.set()
            may_go.wait()
            return int, (-2,)

    sweep = local(abs, [-1])
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ps.load("abs").extend, abs, [Slow()])
        is_pickling.wait()
        quick = pool.submit(sweep.extend, abs, [-3])
        with monkeypatch.context() as patch:  # A clock that is ahead is no reason to overtake it.
            patch.setattr(time, "time", lambda now=time.time: now() + 600)
            time.sleep(0.5)
        was_overtaken_early = not (sweep.folder / "submissions/1/transaction.writing").exists()
        until(lambda: silence(sweep, 1) and quick.done())
        may_go.set()
    assert (was_overtaken_early, slow.result()[0].index, sweep.results(PATIENCE)) == (False, 2, [1, 3, 2])


def test_a_calls_results_are_those_of_its_own_items_whoever_resumes_next(local):
    first, second, third = (local(abs, items, name="n", resume=True) for items in ([-1, -2], [-7], [-8, -1]))
    assert [each.results(PATIENCE) for each in (first, second, third)] == [[1, 2], [7], [8, 1]]
    assert first.results(PATIENCE) == [8, 1]
