"""What launch.sh meets on a node."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, only_file, open_gate, starts, until

import picklesubmit as ps


def on_the_node(wrap, command, body):
    wrap(command, f'[[ $SLURM_JOB_ID ]] || exec "$REAL" "$@"\n{body}')


def requeue_once():
    return lambda: ps.context().attempt or ps.context().requeue()


def test_a_job_that_is_being_signalled_still_counts_as_running(slurm, wrap):
    on_the_node(
        wrap, "scontrol", 'set -o pipefail; "$REAL" "$@" | sed s/JobState=RUNNING/JobState=SIGNALING/'
    )
    sweeps = [ps.submit_array(requeue_once(), [()], workers=workers) for workers in (None, 1)]
    assert [sweep.results(PATIENCE) for sweep in sweeps] == [[1], [1]]


def test_a_refused_requeue_costs_no_retry_and_is_explained(slurm, wrap):
    on_the_node(
        wrap, "scontrol", '[[ $1 == requeue ]] && echo "Access denied" >&2 && exit 1; exec "$REAL" "$@"'
    )
    (late_failure,) = ps.submit_array(lambda: time.sleep(1) or 1 / 0, [()], retries=4, time="5s")
    with pytest.raises(ps.TaskError, match="scontrol failed on its node: Access denied"):
        ps.submit_array(requeue_once(), [()]).results(PATIENCE)
    assert (type(late_failure.exception(PATIENCE)), late_failure.attempts) == (ZeroDivisionError, 5)


@pytest.mark.parametrize(
    "fault",
    ["exit 127", "echo Welcome", "echo 'Unable to contact slurm controller' >&2; exit 1"],
    ids=["missing", "chatter", "cut off"],
)
def test_a_node_without_a_working_scontrol_retries_at_once(slurm, wrap, fault):
    on_the_node(wrap, "scontrol", fault)
    sweep = ps.submit_array(
        lambda: os.environ["MASTER_ADDR"] * (1 // ps.context().attempt), [()], retries=1, nodes=2
    )
    assert sweep.results(PATIENCE) == ["cpu1"]


@pytest.mark.one_release
def test_a_term_that_reaches_only_scontrol_leaves_the_verdict_to_slurm(slurm, wrap):
    on_the_node(wrap, "scontrol", "kill -TERM $$")
    sweep = ps.submit_array(lambda: 1 / 0, [()]).wait(PATIENCE)
    (marker,) = sweep.folder.rglob("*.marker")
    assert " stopped " in marker.read_text()
    assert isinstance(sweep[0].exception(), ZeroDivisionError)


def test_a_controller_that_comes_back_at_once_costs_no_requeue(slurm, wrap):
    away = "echo 'Unable to contact slurm controller' >&2 && exit 1"
    on_the_node(
        wrap, "scontrol", f'mkdir {os.getcwd()}/$SLURM_JOB_ID 2>/dev/null && {away}; exec "$REAL" "$@"'
    )
    sweeps = [ps.submit_array(requeue_once(), [()], workers=workers) for workers in (None, 1)]
    assert [sweep.results(PATIENCE) for sweep in sweeps] == [[1], [1]]


def test_a_controller_that_is_away_when_srun_starts_costs_no_attempt(slurm, wrap):
    said = "srun: error: Unable to confirm allocation for job 1: Connection reset by peer"
    wrap("srun", f'mkdir {os.getcwd()}/once 2>/dev/null && echo "{said}" >&2 && exit 1; exec "$REAL" "$@"')
    (task,) = ps.submit_array(abs, [-1])
    assert (task.result(PATIENCE), task.attempts, os.path.exists("once")) == (1, 1, True)


def test_an_element_asks_the_controller_for_its_own_record_alone(slurm, wrap):
    on_the_node(wrap, "scontrol", f'echo "${{!#}}" >>{os.getcwd()}/asked; exec "$REAL" "$@"')
    sweep = ps.submit_array(lambda _: 1 / 0, range(3)).wait(PATIENCE)
    # The last element's raw id is that of the array, so there the index must be named.
    raw = [slurm.job(task.job_id)["JobId"] for task in sweep[:2]]
    assert sorted(Path("asked").read_text().split()) == sorted([*raw, sweep[2].job_id])


def test_where_requeues_are_off_by_default(custom_slurm):
    slurm = custom_slurm(JobRequeue=0)
    asking = ps.submit_array(requeue_once(), [()])
    late_failure = ps.submit_array(
        lambda: time.sleep(2) or 1 / ps.context().attempt, [()], retries=1, time="9s"
    )
    packed = ps.submit_array(
        lambda name: gated(name) and until(lambda: ps.context().stop_requested), ["a", "b", "c"], workers=1
    )
    has_started("a")
    slurm.run("scancel", "--signal=URG", packed[0].job_id)
    open_gate()
    assert packed.results(PATIENCE) == [True] * 3
    assert late_failure.results(PATIENCE) == [1.0]
    with pytest.raises(ps.TaskError, match=r"(?s)requeues are off by default.*retry\(requeue=True\)"):
        asking.results(PATIENCE)


@pytest.mark.long
def test_a_packed_element_honours_a_limit_that_is_extended_though_the_controller_is_slow(slurm, wrap):
    # Slurm's shortest limit is a minute, so each element's is cut just before its first look at it.
    is_first_look = f"mkdir {os.getcwd()}/cut-$SLURM_JOB_ID 2>/dev/null"
    cut = '"$REAL" update "JobId=${!#}" EndTime=now+40'
    on_the_node(wrap, "scontrol", f'if {is_first_look}; then {cut}; else sleep 4; fi; exec "$REAL" "$@"')
    names = ["longer", "unlimited", "unchanged"]
    sweep = ps.submit_array(gated, names, workers=3, time=5, partition="graceful")
    for task, limit in zip(sweep, ["10", "UNLIMITED"], strict=False):
        has_started(names[task.index])
        slurm.run("scontrol", "update", f"JobId={task.job_id}", f"TimeLimit={limit}")
    assert isinstance(sweep[2].exception(PATIENCE), ps.TaskTimedOut)
    with pytest.raises(TimeoutError):
        sweep[0].result(4)
    open_gate()
    assert [(task.result(PATIENCE), len(starts(task.args[0]))) for task in sweep[:2]] == [
        ("longer", 1),
        ("unlimited", 1),
    ]


def test_a_task_can_start_steps_of_its_own(slurm):
    def task():
        command = "srun -n1 -c2 printenv CUDA_VISIBLE_DEVICES"
        return subprocess.run(command.split(), capture_output=True, text=True, timeout=60).stdout

    options = {"cpus_per_task": 4, "mem": "1G", "partition": "gpu", "gpus": "v100:2"}
    assert ps.submit_array(task, [()], **options).results(PATIENCE) == ["0,1\n"]
    assert ps.submit_array(abs, [-1], srun_flags="--exclusive").results(PATIENCE) == [1]


def test_master_addr_is_the_node_of_rank_0_whatever_the_topology(custom_slurm, wrap):
    topology = "SwitchName=a Nodes=gpu[1-2]\nSwitchName=b Nodes=cpu[1-2]\nSwitchName=top Switches=a,b\n"
    slurm = custom_slurm(
        partitions={"all": "Nodes=ALL Default=YES"},
        TopologyPlugin="topology/tree",
        files={"topology.conf": topology},
    )
    # All nodes have one address, so each is given its name for one.
    on_the_node(wrap, "scontrol", '"$REAL" "$@" | sed "s/NodeAddr=[^ ]*/NodeAddr=${!#}/"')
    names = ["MASTER_ADDR", "SLURMD_NODENAME"]
    sweep = ps.submit_array(lambda: [os.environ[name] for name in names], [()], nodes=4, ntasks_per_node=2)
    assert sweep.results(PATIENCE) == [["gpu1" if slurm.release >= (26, 5) else "cpu1"] * 2]


def test_a_batch_script_that_is_killed_is_named_with_the_signal(slurm, wrap):
    on_the_node(wrap, "srun", f'echo $PPID >{os.getcwd()}/script; exec "$REAL" "$@"')
    sweep = ps.submit_array(gated, ["a"])
    pid = has_started("a")
    os.kill(int(Path("script").read_text()), signal.SIGKILL)
    with pytest.raises(ps.TaskLost, match="its batch script was killed by SIGKILL"):
        sweep.results(PATIENCE)
    assert "exit" not in only_file(sweep, "attempts/0.0.marker").read_text()
    open_gate()
    until(lambda: not os.path.exists(f"/proc/{pid}/cwd"))
