import concurrent.futures as futures
import os
import sys
import threading
import time

import pytest
from helpers import PATIENCE, gated, has_started, interval, most_at_once, open_gate, run_script, starts, until

import picklesubmit as ps


@pytest.fixture
def make(backend):
    made = []

    def make(**options):
        made.append(ps.Executor(backend=backend, **options))
        return made[-1]

    yield make
    open_gate()
    for executor in made:
        executor.shutdown(cancel_futures=True)


def test_calls_close_in_time_are_one_array_and_later_ones_join_the_sweep(make):
    with make(name="calls") as executor:
        first = [
            executor.submit(pow, 2, exp=3),
            executor.submit(abs, -1),
            executor.submit(lambda fn: fn, fn=5),
        ]
        assert all(isinstance(future, futures.Future) for future in first)
        assert [future.result(PATIENCE) for future in first] == [8, 1, 5]
        assert len(executor.sweep.job_ids) == 1
        later = executor.submit(len, {"a": 1})
    assert (isinstance(executor, futures.Executor), later.result(0)) == (True, 1)
    assert (ps.load("calls").results(0), len(executor.sweep.job_ids)) == ([8, 1, 5, 1], 2)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_map_is_one_array_in_order_and_a_chunksize_packs_it(make):
    executor = make()
    assert list(executor.map(pow, range(40), [2] * 41, chunksize=20)) == [n * n for n in range(40)]
    assert list(executor.map(len, [(1, 2), {"a": 1}])) == [2, 1]
    assert list(executor.map(abs, [])) == []
    assert len(executor.sweep.job_ids) == 2
    assert len({task.job_id for task in executor.sweep[:40]}) <= 2


def test_map_raises_in_order_times_out_and_cancels_the_rest(make):
    executor = make(array_parallelism=1)
    values = executor.map(lambda x: 6 // x, [1, 0])
    assert next(values) == 6
    with pytest.raises(ZeroDivisionError):
        next(values)
    values = executor.map(gated, "ab", timeout=0.1)
    has_started("a")
    with pytest.raises(futures.TimeoutError):
        next(values)
    until(lambda: executor.sweep[3].state == "cancelled")


def test_wait_as_completed_and_callbacks(make):
    executor, called = make(), []
    slow, quick = executor.submit(gated, "a"), executor.submit(int, "x")
    slow.add_done_callback(lambda future: called.append(executor.submit(str.upper, future.result())))
    assert futures.wait([slow, quick], PATIENCE, futures.FIRST_EXCEPTION) == ({quick}, {slow})
    assert type(quick.exception()) is ValueError
    until(slow.running)
    assert not slow.cancel()
    open_gate()
    assert list(futures.as_completed([slow, quick], PATIENCE))[-1] is slow
    assert until(lambda: called)[0].result(PATIENCE) == "A"


def test_a_cancelled_future_never_runs(make):
    executor = make(array_parallelism=1)
    running, queued, early = (executor.submit(gated, name) for name in "abc")
    assert early.cancel()
    until(running.running)
    assert queued.cancel()
    assert futures.wait([queued, early], PATIENCE).not_done == set()
    assert [task.state for task in executor.sweep] == ["running", "cancelled"]
    open_gate()
    executor.shutdown()
    assert (running.result(0), starts("b"), starts("c")) == ("a", [], [])


def test_shutdown_cancels_what_has_not_started_and_waits_for_the_rest(make):
    executor = make(array_parallelism=1)
    running, *rest = (executor.submit(gated, name) for name in "abc")
    until(running.running)
    threading.Thread(
        target=lambda: until(lambda: executor.sweep.status()["cancelled"] == 2) and open_gate()
    ).start()
    executor.shutdown(cancel_futures=True)
    assert (running.result(0), [future.cancelled() for future in rest]) == ("a", [True, True])


def test_the_limit_holds_across_arrays_and_a_block_is_one_array(make):
    executor, calls = make(array_parallelism=1), []
    for _ in range(3):
        calls.append(executor.submit(interval, 0))
        time.sleep(0.3)
    assert most_at_once([call.result(PATIENCE) for call in calls]) == 1
    with make() as executor, executor.batch():
        for _ in range(2):
            executor.submit(abs, 1).add_done_callback(lambda _: sys.exit())
            time.sleep(0.4)
    assert (executor.sweep.results(0), len(executor.sweep.job_ids)) == ([1, 1], 1)


def test_each_bad_call_fails_alone(make):
    executor = make()
    calls = [(abs, threading.Lock()), (lambda: 1, "extra"), (os._exit, 3), (abs, -1)]
    *bad, good = (executor.submit(*call) for call in calls)
    errors = [type(future.exception(PATIENCE)) for future in bad]
    assert (errors, good.result(PATIENCE)) == ([ps.SerializationError, TypeError, ps.TaskCrashed], 1)


def test_no_future_is_left_waiting(slurm):
    with pytest.raises(ps.OptionError, match="Did you mean array_parallelism"):
        ps.Executor(max_workers=2)
    with ps.Executor(partition="nowhere") as executor:
        assert type(executor.submit(abs, 1).exception(PATIENCE)) is ps.SubmitError
    with ps.Executor(hold=True) as executor:
        future = executor.submit(abs, 1)
        until(lambda: executor.sweep is not None)
        time.sleep(0.2)
        executor.sweep.delete()
        for each in (future, executor.submit(abs, 2)):
            assert isinstance(each.exception(PATIENCE), ps.PickleSubmitError)


def test_a_script_waits_for_its_futures_and_then_exits():
    source = """
        import picklesubmit as ps
        ps.Executor(backend="local").submit(abs, -3).add_done_callback(lambda future: print(future.result()))
    """
    assert run_script(source) == "3\n"


def test_extending_a_sweep_adds_rows(submit):
    sweep = submit(abs, [-1], environment={"A": 1})
    (added,) = sweep.extend(os.getenv, ["A"])
    assert (added.index, sweep.extend(abs, []), ps.load("abs").results(PATIENCE)) == (1, [], [1, "1"])


def test_a_future_has_its_task_once_it_is_queued(slurm):
    with ps.Executor() as executor:
        with executor.batch():
            future, unpicklable = executor.submit(print, "hello"), executor.submit(id, threading.Lock())
            with pytest.raises(RuntimeError, match="Ask for its task afterwards"):
                future.task  # noqa: B018
        assert (future.task.job_id, unpicklable.task) == (f"{executor.sweep.job_ids[0]}_0", None)
    assert future.task.stdout() == "hello\n"
