"""Tasks that work together: the ranks of one task, and the roles of a group."""

import functools
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, cli, gated, has_started, is_running, open_gate, shellcheck, starts, until

import picklesubmit as ps


def all_reduce(offset):
    """It meets as torch.distributed does: rank 0 listens at MASTER_ADDR and MASTER_PORT."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank:
        until(lambda: send(address, offset + rank))
        return rank, int(os.environ["LOCAL_RANK"])
    with socket.create_server(address) as server:
        return offset + sum(int(server.accept()[0].recv(99)) for _ in range(size - 1)), address[1]


@pytest.fixture
def submit_group(submit, backend):
    return functools.partial(ps.submit_group, backend=backend)


def send(address, value):
    with socket.socket() as client:
        return client.connect_ex(address) == 0 and client.send(str(value).encode())


@pytest.mark.filterwarnings("ignore:Each task asks for")
@pytest.mark.parametrize("dry_run", [False, True], ids=["slurm", "dry run"])
def test_ranks_meet_through_the_usual_variables(slurm, dry_run):
    sweep = ps.submit_array(
        all_reduce, [0, 100], nodes=2, ntasks_per_node=2, array_parallelism=2, dry_run=dry_run
    )
    (first, *others), (second, *_) = (task.rank_results(PATIENCE) for task in sweep)
    assert (first[0], second[0], others) == (6, 406, [(1, 1), (2, 0), (3, 1)])
    assert 20000 <= first[1] < 30000  # The kernel could give a higher port to another program first.
    assert dry_run or first[1] != second[1]  # A dry run may have run them in turn.


@pytest.mark.parametrize(("ntasks", "expected"), [(2, "1"), (3, None)])
def test_ranks_per_node_are_given_where_all_nodes_have_equally_many(submit, ntasks, expected):
    (task,) = submit(os.getenv, ["SLURM_NTASKS_PER_NODE"], nodes=2, ntasks=ntasks)
    assert task.rank_results(PATIENCE) == [expected] * ntasks


def test_one_rank_gets_none_of_them_even_from_a_parent_that_has_them(submit, backend):
    def parent():
        if ps.context().rank == 0:
            return ps.submit_array(os.getenv, ["RANK", "MASTER_PORT"], backend=backend).results(PATIENCE)

    assert submit(parent, [()], ntasks=2).results(PATIENCE) == [[None, None]]


@pytest.mark.every_python
def test_roles_run_together_and_find_each_other(submit_group):
    def serve():
        with socket.create_server((ps.context().addresses["server"], 0)) as server:
            Path("port").write_text(str(server.getsockname()[1]))
            return int(server.accept()[0].recv(99)), ps.context().hostnames

    def call(value):
        context = ps.context()
        port = until(lambda: Path("port").exists() and Path("port").read_text())
        assert send((context.addresses["server"], int(port)), value)
        return context.role, context.roles["server"], sorted(context.roles)

    roles = {
        "server": ps.role(serve),
        "client": ps.role(call, {"value": 7}),
        "pair": ps.role(all_reduce, 1, ntasks=2, partition="gpu"),
    }
    group = submit_group(roles, name="team")
    (received, hosts), told, (total, _) = group.results(PATIENCE)
    assert (received, told, total) == (7, ("client", hosts, sorted(roles)), 3)
    again = ps.load("team")
    assert (again["client"].result(), again[2].role, len(again.job_ids)) == (told, "pair", 1)
    assert again.to_dict()["role"] == list(roles)
    with pytest.raises(KeyError, match="no role 'sever'"):
        again["sever"]


def test_it_is_one_heterogeneous_job_with_resources_per_role(slurm):
    def describe():
        return gated(ps.context().role) and (ps.context().hostnames, len(ps.context().gpus))

    roles = {
        "gpu": ps.role(describe, partition="auto", gpu_memory="40G", gpus=2, mem="2G", cpus_per_task=2),
        "cpu": ps.role(describe, constraint="bigmem", mem_per_cpu="300M"),
    }
    group = ps.submit_group(roles, time=9, folder="a b's")
    has_started("cpu")
    (leader,) = group.job_ids
    assert [task.job_id for task in group] == [f"{leader}+0", f"{leader}+1"]
    first, second = (slurm.job(task.job_id) for task in group)
    assert (first["MinMemoryNode"], second["MinMemoryNode"], second["TimeLimit"]) == (
        "2G",
        "300M",
        "00:09:00",
    )
    open_gate()
    assert group.results(PATIENCE) == [(["gpu2"], 2), (["cpu2"], 0)]
    assert "#SBATCH hetjob" in group.script
    assert shellcheck(*group.folder.glob("submissions/*/*.sh")) == ""


def test_a_role_inherits_nothing_from_the_one_before_but_all_get_the_longest_time(slurm):
    particular = {"mem": "3G", "qos": "capped", "account": "science", "exclude": "cpu1", "time": 5}
    roles = {
        "a": ps.role(abs, 1, partition="gpu", **particular),
        "b": ps.role(abs, 1, cpus_per_task=2, time=8),
    }
    first, second = (slurm.job(task.job_id) for task in ps.submit_group(roles, hold=True))
    fields = ("MinMemoryNode", "QOS", "Account", "TimeLimit")
    assert [first[name] for name in fields] == ["3G", "capped", "science", "00:08:00"]
    assert [second[name] for name in fields] == ["1G", "normal", "root", "00:08:00"]
    assert "cpu1" not in second["ExcNodeList"]


def test_a_particular_role_chooses_its_node_first_and_keeps_its_row(slurm):
    def task():
        context = ps.context()
        return context.role, context.index, context.roles[context.role]

    group = ps.submit_group({"any": ps.role(task), "intel": ps.role(task, constraint="intel")})
    for _ in range(2):
        assert group.results(PATIENCE) == [("any", 0, ["cpu2"]), ("intel", 1, ["cpu1"])]
        assert (group["intel"].index, group[1].role, group.to_dict()["role"]) == (
            1,
            "intel",
            ["any", "intel"],
        )
        group.retry(only=0)


@pytest.mark.parametrize("first", [True, False], ids=["first", "last"])
@pytest.mark.parametrize(
    ("how", "error"),
    [("raise", ZeroDivisionError), ("kill", ps.TaskCrashed), ("set-up", ps.SetupFailed)],
)
def test_one_failure_ends_the_rest(submit_group, how, error, first):
    def fail():
        has_started("waits")
        time.sleep(1)
        return 1 / 0 if how == "raise" else os.kill(os.getpid(), signal.SIGKILL)

    setup = "until [[ -s started-waits ]]; do sleep 0.1; done; sleep 1; false" if how == "set-up" else None
    roles = [
        ("bad", ps.role(fail, setup_commands=setup)),
        ("quick", ps.role(lambda: Path("x").touch() or 1, partition="gpu")),
        ("waits", ps.role(gated, "waits", setup_commands="until [[ -e x ]]; do sleep 0.1; done")),
    ]
    group = submit_group(dict(roles if first else roles[::-1])).wait(PATIENCE)
    for view in (group, ps.load(group.folder)):
        assert (type(view["bad"].exception()), view["quick"].result()) == (error, 1)
        with pytest.raises(ps.TaskCancelled, match="Role 'waits' .* because role 'bad' failed"):
            view["waits"].result()
        with pytest.raises(error):
            view.results()
    until(lambda: not is_running(starts("waits")[0]))


def test_cancelling_one_role_ends_the_group_and_a_retry_runs_it_whole(submit_group):
    group = submit_group({name: ps.role(gated, name) for name in "ab"})
    pids = [has_started(name) for name in "ab"]
    group["b"].cancel()
    assert group.wait(PATIENCE).status() == {"cancelled": 2}
    until(lambda: not any(map(is_running, pids)))
    open_gate()
    assert group.retry(only=1).results(PATIENCE) == ["a", "b"]
    assert len(group.job_ids) == 2


def test_roles_are_spread_where_they_may_move_and_a_dry_run_warns_where_they_may_not(slurm):
    roles = dict.fromkeys("abc", ps.role(os.getenv, "SLURMD_NODENAME"))
    assert len(set(ps.submit_group(roles, partition="auto", time=5).results(PATIENCE))) == 3
    assert cli("logs", "group", "c") == ""
    with pytest.warns(ps.PickleSubmitWarning, match="would be refused.*need 3"):
        assert ps.submit_group(roles, dry_run=True).results(PATIENCE) == [None] * 3


@pytest.mark.long
def test_the_first_roles_time_limit_is_warned_of_and_named(slurm):
    roles = {"short": ps.role(abs, -1, partition="urgent"), "long": ps.role(gated, "a", partition="gpu")}
    with pytest.warns(ps.PickleSubmitWarning, match="whole group ends after 10m"):
        group = ps.submit_group(roles)
    has_started("a")
    assert group["short"].result(PATIENCE) == 1
    slurm.run("scontrol", "update", f"JobId={group['short'].job_id}", "EndTime=now+2")
    assert type(group["long"].exception(PATIENCE)) is ps.TaskTimedOut


def test_a_held_group_shows_its_reason_and_can_be_cancelled_from_a_shell(slurm):
    group = ps.submit_group({name: ps.role(abs, 1) for name in "ab"}, hold=True)
    assert [task.reason for task in group] == ["JobHeldUser"] * 2
    slurm.run("scancel", *group.job_ids)
    assert group.wait(PATIENCE).status() == {"cancelled": 2}


def test_a_group_of_one_and_a_role_that_is_retried_in_place(submit_group):
    group = submit_group({"only": ps.role(lambda: list(ps.context().addresses))})
    assert group.results(PATIENCE) == [["only"]]
    roles = {"flaky": ps.role(lambda: 1 / ps.context().attempt, retries=1), "other": ps.role(abs, -2)}
    assert submit_group(roles).results(PATIENCE) == [1, 2]


def test_local_roles_get_gpus_of_their_own_or_else_share(monkeypatch):
    def task():
        Path(ps.context().role).touch()
        until(lambda: Path("a").exists() and Path("b").exists())
        return ps.context().gpus

    roles = {name: ps.role(task, gpus=1) for name in "ab"}
    for visible, wanted in (("4,5", [["4"], ["5"]]), ("4", [["4"], ["4"]])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert sorted(ps.submit_group(roles, dry_run=True).results(PATIENCE)) == wanted
        for name in roles:
            os.remove(name)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: ps.submit_group({}), ps.OptionError, "mapping from names to roles"),
        (lambda: ps.submit_group({"a": abs}), ps.OptionError, "ps.role"),
        (
            lambda: ps.submit_group(dict.fromkeys("abc", ps.role(abs, 1))),
            ps.OptionError,
            "need 3 out of cpu1",
        ),
        (
            lambda: ps.submit_group({"a": ps.role(abs, 1, ntasks=6), "b": ps.role(abs, 1)}),
            ps.OptionError,
            "need 3",
        ),
        (lambda: ps.role(abs, (1, 2)), ps.OptionError, "does not fit"),
        (lambda: ps.role(abs, 1, workers=2), ps.OptionError, "workers=2 cannot be used in a group"),
        (lambda: ps.role(abs, 1, hold=True), ps.OptionError, "Give it to submit_group"),
        (
            lambda: ps.submit_group({"a": ps.role(abs, 1), "b": ps.role(abs, 1, mem="1T")}),
            ps.OptionError,
            "Role 'b'",
        ),
        (
            lambda: ps.submit_group({"a": ps.role(abs, 1), "b": ps.role(abs, socket.socket())}),
            ps.SerializationError,
            "socket",
        ),
        (
            lambda: ps.submit_group({"a": ps.role(abs, 1), "b": ps.role(abs, 1, qos="no")}),
            ps.SubmitError,
            "(?i)qos",
        ),
    ],
)
def test_a_bad_group_leaves_nothing(slurm, make, error, words):
    with pytest.raises(error, match=words):
        make()
    assert (slurm.live_jobs(), os.listdir()) == ([], [])
