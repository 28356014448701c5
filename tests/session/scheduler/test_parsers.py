"""Text from Slurm versions and sites that the test cluster cannot be, written after their forms."""

import pytest

from picklesubmit.picklerunner.format.rank_info import RankInfo
from picklesubmit.session.scheduler import replies
from picklesubmit.session.tracking import joblog


def test_squeue():
    text = (
        "CLUSTER: big\nARRAY_JOB_ID|ARRAY_TASK_ID|HET_JOB_ID|HET_JOB_OFFSET|STATE|EXIT_CODE|...\n"
        "7|1-9:2%3|N/A|N/A|PENDING|0|ReqNodeNotAvail, UnavailableNodes:a[1-2]|a|b|/x.sh 0\n"
        "a comment's second line\n"
        "9|N/A|8|1|EXPEDITING|9|None|(null)|/x.sh\n"
    )
    pending, other = replies.parse_squeue(text)
    assert replies.expand_indices(pending.indices) == [1, 3, 5, 7, 9]
    assert (pending.reason, pending.origin) == ("ReqNodeNotAvail, UnavailableNodes:a[1-2]", "a|b|/x.sh 0")
    assert (other.state, other.exit_code, other.reason) == ("EXPEDITING", "0:9", None)
    assert (other.array, other.indices) == ("8", "1")
    assert replies.parse_squeue("slurm_load_jobs error: Socket timed out") is None


@pytest.mark.parametrize(
    ("printed", "exit_code"),
    [("256", "1:0"), ("9", "0:9"), ("4021", "0:53"), ("1:0", "1:0"), ("0:9", "0:9"), ("", "0:0")],
)
def test_squeues_exit_code_in_each_release(printed, exit_code):
    (row,) = replies.parse_squeue(f"ARRAY_JOB_ID|...\n7|0|N/A|N/A|FAILED|{printed}|None|tag|/x.sh\n")
    assert row.exit_code == exit_code


def test_a_new_array_that_sacct_shows_without_indices_is_not_unreadable():
    assert replies.unread_lines("170|CANCELLED by 0|0:0|sbatch launch.sh\n170;FAILED;1:0;\n") == [
        "170;FAILED;1:0;"
    ]


def test_sacct():
    text = (
        "JobID|State|ExitCode|SubmitLine\n7_[1-3%1]|CANCELLED by 0|0:0|sbatch a|b\n7_0|OUT_OF_MEMORY|0:125|\n"
    )
    rows = [(row.indices, row.state, row.exit_code) for row in replies.parse_sacct(text)]
    assert rows == [("1-3%1", "CANCELLED", "0:0"), ("0", "OUT_OF_MEMORY", "0:125")]


@pytest.mark.parametrize(
    ("text", "job"),
    [
        ("123;big\n", ("123", "big")),
        ("Submitted batch job 123 on cluster big2\n", ("123", "big2")),
        ("You have 500 hours left\n\x1b[32m123\x1b[0m\r\n", ("123", None)),
        ("500\n123\n", None),
        ("", None),
    ],
)
def test_sbatch(text, job):
    assert replies.parse_sbatch(text) == job


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.", "OUT_OF_MEMORY"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "OUT_OF_MEMORY"),
        ("srun: error: n1: task 0: Out Of Memory", "OUT_OF_MEMORY"),
        ("error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "TIMEOUT"),
        ("error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated ***", "CANCELLED"),
        ("error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO JOB REQUEUE ***", None),
        ("srun: error: Node failure on n1", "NODE_FAIL"),
        ("error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", None),
    ],
)
def test_the_job_log(line, state):
    assert joblog.implied_state(line) == state


def test_rank_info():
    variables = {
        "SLURM_PROCID": "4",
        "SLURM_LOCALID": "1",
        "SLURM_NODEID": "1",
        "SLURM_STEP_TASKS_PER_NODE": "3,2(x4)",
        "SLURM_STEP_NODELIST": "r[1-2]n[09,10],big.example",
        "CUDA_VISIBLE_DEVICES": "1,2,5,GPU-ab",
    }
    hosts = ["r1n09", "r1n10", "r2n09", "r2n10", "big.example"]
    assert RankInfo.from_environment(variables) == (4, 1, hosts, ["5", "GPU-ab"])
