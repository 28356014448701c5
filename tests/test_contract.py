"""What every back end owes. Each test runs on a real Slurm, on that Slurm over SSH, and locally."""

import collections
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pandas
import pytest
from helpers import (
    PATIENCE,
    gated,
    has_started,
    interval,
    is_running,
    most_at_once,
    open_gate,
    run_script,
    speak,
    starts,
    until,
)

import picklesubmit as ps


@pytest.fixture(params=["slurm", "ssh", "local"])
def backend(request):
    if request.param == "ssh":
        # The tasks work where the tests look for their traces. test_ssh.py does without a shared disk.
        request.getfixturevalue("ssh").make_default(chdir=os.getcwd())
    elif request.param == "slurm":
        request.getfixturevalue("slurm")
    return request.param.replace("ssh", "slurm")


@pytest.fixture
def interpreter(request, backend):
    is_remote = request.node.callspec.params["backend"] == "ssh"
    return str(request.getfixturevalue("ssh").python) if is_remote else sys.executable


@pytest.mark.quick
def test_results_come_in_input_order(submit):
    sweep = submit(lambda x: time.sleep(0.3 * (x == 0)) or x * x, iter(range(5)), name="squares")
    assert sweep.results(PATIENCE) == [0, 1, 4, 9, 16]
    assert sweep.status() == {"done": 5}
    assert sweep.status()["failed"] == 0
    assert repr(sweep) == "<Sweep 'squares': 5 done>"
    assert [task.index for task in sweep] == [0, 1, 2, 3, 4]
    assert [task.job_id for task in sweep[3:]] == [f"{sweep.job_ids[0]}_{index}" for index in (3, 4)]
    assert (sweep[-1].result(), sweep[-1].exception(), sweep[-1].attempts) == (16, None, 1)
    assert sweep[-1] == sweep[4]
    with pytest.raises(IndexError, match="has 5 tasks"):
        sweep[5]


@pytest.mark.quick
def test_each_kind_of_item(submit):
    Point = collections.namedtuple("Point", "x y")
    items = [(1, 2), {"a": 1}, [1, 2], Point(1, 2), ps.call(1, b=2), ({"a": 1},), (), None]
    sweep = submit(lambda *args, **kwargs: (args, kwargs), items)
    expected = [
        ((1, 2), {}),
        ((), {"a": 1}),
        (([1, 2],), {}),
        ((Point(1, 2),), {}),
        ((1,), {"b": 2}),
        (({"a": 1},), {}),
        ((), {}),
        ((None,), {}),
    ]
    assert sweep.results(PATIENCE) == expected
    assert [(task.args, task.kwargs) for task in sweep] == expected


def test_a_data_frame_gives_a_task_a_row(submit):
    frame = pandas.DataFrame({"n": [2, 3], "rate": [0.5, 0.25]})
    assert submit(lambda n, rate: [rate] * n, frame).results(PATIENCE) == [[0.5] * 2, [0.25] * 3]


def test_an_empty_list_is_a_finished_sweep(submit):
    sweep = submit(abs, [], name="empty")
    assert (sweep.results(0), len(sweep), sweep.status(), sweep.job_ids) == ([], 0, {}, [])
    assert ps.load("empty").results(0) == []


@pytest.mark.quick
def test_a_scripts_definitions_travel_both_ways(backend):
    source = """
        import dataclasses, enum, sys
        import picklesubmit as ps

        SCALE = 10

        class Kind(enum.Enum):
            BIG = 1

        @dataclasses.dataclass
        class Box:
            size: int
            kind: Kind = Kind.BIG
            def scaled(self):
                return self.size * SCALE

        def make(offset):
            return lambda box: (Box(box.scaled() + offset), lambda y: y + box.size)

        method = Box.scaled
        [(box, add)] = ps.submit_array(make(3), [Box(2)], backend=sys.argv[1]).results(120)
        SCALE = 100
        print(box == Box(23), add(1), box.kind is Kind.BIG, Box.scaled is method, box.scaled())
    """
    assert run_script(source, backend) == "True 3 True True 2300\n"


def test_the_working_directory_and_import_path_are_restored(submit, interpreter, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/only_here.py").write_text("VALUE = 7")
    (tmp_path / "data.txt").write_text("data")
    monkeypatch.syspath_prepend("lib")

    def task():
        import only_here

        return only_here.VALUE, Path("data.txt").read_text(), os.getcwd(), sys.executable

    sweep = submit(task, [()])
    assert sweep.results(PATIENCE) == [(7, "data", str(tmp_path), interpreter)]


def test_a_users_module_cannot_shadow_what_the_runner_needs(submit):
    for name in ("json", "signal", "cloudpickle"):
        Path(f"{name}.py").write_text("raise SystemExit('shadowed')")
    assert submit(abs, [-1]).results(PATIENCE) == [1]


@pytest.mark.quick
def test_one_failure_leaves_the_other_values_reachable(submit):
    sweep = submit(lambda x: 6 // x, [1, 0, 3])
    assert sweep.wait(PATIENCE) is sweep
    with pytest.raises(ZeroDivisionError):
        sweep.results()
    first, error, last = sweep.results(return_exceptions=True)
    assert (first, type(error), last) == (6, ZeroDivisionError, 2)
    assert [task.state for task in sweep] == ["done", "failed", "done"]


def test_results_raises_without_waiting_for_later_tasks(submit):
    sweep = submit(lambda x: gated(x) if x else 1 / x, [0, 1])
    with pytest.raises(ZeroDivisionError):
        sweep.results(PATIENCE)
    assert not sweep[1].done()


def test_states_logs_and_time_outs_while_running(submit):
    sweep = submit(gated, ["a", "b"], array_parallelism=1)
    until(lambda: sweep[0].stdout() == "a is waiting\n")
    until(lambda: sweep.status() == {"running": 1, "pending": 1})
    assert until(lambda: sweep[1].reason) in ("JobArrayTaskLimit", "Resources")
    assert (sweep[1].stdout(), sweep[1].attempts, sweep[0].reason) == ("", 0, None)
    for wait in (sweep.results, sweep.wait, sweep[0].result, sweep[0].exception):
        with pytest.raises(TimeoutError, match="have not ended after 0.1 s"):
            wait(timeout=0.1)
    completed = sweep.as_completed(PATIENCE)
    open_gate("a")
    assert next(completed).index == 0
    assert not sweep[1].done()
    open_gate()
    assert [task.result() for task in completed] == ["b"]


def test_ctrl_c_stops_the_wait_and_not_the_tasks(submit):
    sweep = submit(gated, ["a"])
    has_started("a")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            sweep.results()
    finally:
        signal.signal(signal.SIGINT, previous)
    open_gate()
    assert sweep.results(PATIENCE) == ["a"]


@pytest.mark.quick
def test_cancelling_one_task_spares_the_rest(submit):
    sweep = submit(gated, ["running", "pending", "spared"], array_parallelism=1)
    pid = has_started("running")
    assert sweep[1].cancel()
    assert sweep[0].cancel()
    assert [task.state for task in sweep[:2]] == ["cancelled"] * 2
    until(lambda: not is_running(pid))
    open_gate()
    assert sweep[2].result(PATIENCE) == "spared"
    assert not sweep[2].cancel()
    assert starts("pending") == []
    for view in (sweep, ps.load(sweep.folder)):
        assert [type(task.exception(PATIENCE)) for task in view[:2]] == [ps.TaskCancelled] * 2


def test_cancelling_a_sweep_keeps_stored_results(submit):
    open_gate("a")
    sweep = submit(gated, ["a", "b", "c", "d"], array_parallelism=1)
    pid = has_started("b")
    sweep.cancel()
    until(lambda: not is_running(pid))
    assert sweep.wait(PATIENCE).status() == {"done": 1, "cancelled": 3}
    assert (sweep[0].result(), starts("c")) == ("a", [])


def test_delete_ends_the_tasks_and_other_waits(submit):
    sweep = submit(gated, ["a"])
    pid = has_started("a")
    other = ps.load(sweep.folder)
    sweep.delete()
    until(lambda: not is_running(pid))
    assert os.listdir(".picklesubmit") == [".gitignore"]
    with pytest.raises(ps.PickleSubmitError, match="deleted"):
        other.wait(PATIENCE)


def test_tasks_outlive_their_submitter_and_another_process_loads_them(backend):
    source = """
        import sys, helpers, picklesubmit as ps
        ps.submit_array(helpers.gated, ["a", "b", "c"], name="overnight", backend=sys.argv[1])
    """
    run_script(source, backend)
    sweep = ps.load("overnight")
    assert not sweep[0].done()
    open_gate()
    assert sweep.results(PATIENCE) == ["a", "b", "c"]


def test_array_parallelism_is_kept(submit):
    assert most_at_once(submit(interval, range(4), array_parallelism=1).results(PATIENCE)) == 1


def test_several_ranks_each_have_a_result_and_a_log(submit):
    def task(x):
        context = ps.context()
        print("rank", context.rank)
        return x, context.rank, context.local_rank, context.world_size, len(context.hostnames)

    (task,) = submit(task, [7], nodes=2, ntasks_per_node=2)
    assert task.rank_results(PATIENCE) == [(7, rank, rank % 2, 4, 2) for rank in range(4)]
    assert task.result() == (7, 0, 0, 4, 2)
    assert (task.stdout(), task.stdout(rank=3)) == ("rank 0\n", "rank 3\n")


def test_environment_comes_before_set_up_which_comes_before_python(submit):
    sweep = submit(
        lambda: [os.environ[name] for name in ("A", "B", "N", "WHICH")],
        [(), ()],
        environment={"A": "$HOME `id`", "N": 3},
        setup_commands=['greet() { export B="$1 $A"; }', "greet hello"],
        job_index_variable="WHICH",
    )
    assert sweep.results(PATIENCE) == [["$HOME `id`", "hello $HOME `id`", "3", index] for index in "01"]


def test_each_prefix_takes_its_place(submit):
    sweep = submit(
        lambda: os.environ["TRAIL"],
        [()],
        command_prefix="env 'TRAIL=prefix $x'",
        command_template="bash -c 'TRAIL+=,template; exec bash {script}'",
        setup_commands="TRAIL+=,setup",
        python_command_prefix=["bash", "-c", 'TRAIL+=,python; exec "$@"', "-"],
        folder="a folder",
    )
    assert sweep.results(PATIENCE) == ["prefix $x,template,setup,python"]


def test_environment_info_is_logged_without_the_environment(submit, interpreter, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    (task,) = submit(abs, [1], print_environment_info=True, cpus_per_task=1).wait(PATIENCE)
    for fact in (os.uname().nodename, interpreter, ps.__version__, "SLURM_CPUS_PER_TASK: 1"):
        assert fact in task.stdout()
    assert "hunter2" not in task.stdout() + task.stderr()


def test_logs_with_names_of_ones_own(submit):
    sweep = submit(speak, [5, 6], name="n", output="logs/%x/%A/%3a-100%%.txt", error="all.err").wait(PATIENCE)
    assert sweep[1].stdout() == Path(f"logs/n/{sweep.job_ids[0]}/001-100%.txt").read_text() == "out 6\n"
    assert Path("all.0.err").read_text() == sweep[0].stderr() == "err 5\n"


def test_ranks_never_share_a_log(submit):
    submit(lambda: print(ps.context().rank), [()], ntasks=2, output_file="%a.log").wait(PATIENCE)
    assert [Path(f"0.{rank}.log").read_text() for rank in (0, 1)] == ["0\n", "1\n"]


@pytest.mark.parametrize(("mode", "kept"), [(None, "old\n"), ("truncate", "")])
def test_open_mode(submit, mode, kept):
    Path("0.log").write_text("old\n")
    submit(speak, [1], output_file="%a.log", error_file="%a.log", open_mode=mode).wait(PATIENCE)
    assert Path("0.log").read_text() == f"{kept}out 1\nerr 1\n"


def test_the_client_is_a_good_guest(backend):
    source = """
        import logging, signal, sys, picklesubmit as ps
        handlers = lambda: [signal.getsignal(number) for number in signal.Signals]
        before = handlers()
        in_task = lambda: signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not logging.root.handlers
        print(ps.submit_array(in_task, [()], backend=sys.argv[1]).results(120))
        print(handlers() == before, logging.root.handlers)
    """
    assert run_script(source, backend) == "[True]\nTrue []\n"
