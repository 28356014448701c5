"""Options, checked against what Slurm understood."""

import os
import signal
from datetime import datetime, timedelta

import pytest
from helpers import PATIENCE, gated, has_started, open_gate, until
from hypothesis import given, settings
from hypothesis import strategies as st

import picklesubmit as ps

CASES = [
    ({}, {"TimeLimit": "2-00:00:00", "MinMemoryCPU": "512M", "Partition": "cpu", "NumTasks": "1"}),
    ({"job_name": "tune", "account": "science"}, {"JobName": "tune", "Account": "science"}),
    ({"qos": "capped", "partition": ["cpu", "gpu"]}, {"QOS": "capped", "Partition": "cpu,gpu"}),
    ({"constraint": ["bigmem", "intel|amd"]}, {"Features": "bigmem&(intel|amd)"}),
    ({"exclusive": True}, {"OverSubscribe": "NO", "NumTasks": "1"}),
    ({"exclusive": "user"}, {"OverSubscribe": "USER"}),
    ({"priority": 77, "hold": False, "begin": timedelta(hours=1)}, {"Priority": "77"}),
    ({"time": timedelta(seconds=61)}, {"TimeLimit": "00:02:00"}),
    ({"time": 90}, {"TimeLimit": "01:30:00"}),
    ({"time": "1d12h", "time_min": "2h"}, {"TimeLimit": "1-12:00:00", "TimeMin": "02:00:00"}),
    ({"time": "1-2:03"}, {"TimeLimit": "1-02:03:00"}),
    ({"time": 0, "partition": "graceful"}, {"TimeLimit": "UNLIMITED"}),
    ({"mem": "1.5G"}, {"MinMemoryNode": "1.50G"}),
    ({"memory_mb": 700}, {"MinMemoryNode": "700M"}),
    ({"mem_per_cpu": "1 gb", "cpus_per_task": 2}, {"MinMemoryCPU": "1G", "CPUs/Task": "2"}),
    ({"mem_per_gpu": "2GiB", "gpus": 1, "partition": "gpu"}, {"MemPerTres": "gres/gpu:2048"}),
    ({"nodes": 2}, {"NumNodes": "2-2", "NumTasks": "2"}),
    ({"ntasks": 4, "ntasks_per_node": 2}, {"NumNodes": "2-2", "NtasksPerN:B:S:C": "2:0:*:*"}),
    (
        {"gpus": "a100:2", "gres": "scratch:3", "partition": "gpu"},
        {"TresPerNode": "gres/gpu:a100:2,gres/scratch:3"},
    ),
    ({"gpus": 4, "nodes": 2, "partition": "gpu"}, {"TresPerNode": "gres/gpu:2"}),
    (
        {"mail_user": "a@example.org", "mail_type": ["end", "FAIL"]},
        {"MailUser": "a@example.org", "MailType": "END,FAIL"},
    ),
    ({"requeue": False}, {"Requeue": "0"}),
    ({"array_parallelism": 3}, {"ArrayTaskThrottle": "3"}),
    ({"nodelist": "cpu2", "exclude": ["cpu1", "gpu1"]}, {"ReqNodeList": "cpu2", "ExcNodeList": "cpu1,gpu1"}),
    ({"begin": datetime(2099, 1, 2, 3, 4), "hold": None}, {"StartTime": "2099-01-02T03:04:00"}),
    (
        {"sbatch_flags": ["--nice=5", "-t 7", "-n", "2"]},
        {"Nice": "5", "TimeLimit": "00:07:00", "NumTasks": "2"},
    ),
    ({"chdir": "/usr"}, {"WorkDir": "/usr"}),
]


@pytest.mark.parametrize(("options", "expected"), CASES, ids=[",".join(options) for options, _ in CASES])
def test_slurm_understands_the_options_as_submitted_and_as_written(slurm, options, expected):
    options = {"hold": True, **options}
    submitted = ps.submit_array(abs, [1, 2], **options).job_ids[0]
    script = ps.to_array_batch_script("by-hand", abs, [1, 2], **options).script_path
    for job_id in (submitted, slurm.run("sbatch", "--parsable", script).strip()):
        job = slurm.job(job_id)
        # Slurm 22.05 writes gres:gpu where later releases write gres/gpu.
        assert {name: job.get(name, "").replace("gres:", "gres/") for name in expected} == expected


@settings(max_examples=25)
@given(
    st.text(
        st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\n") | st.sampled_from("\"'\\# $%"),
        max_size=20,
    )
)
def test_any_text_survives_a_directive(slurm, text):
    comment = f"<{text}>"
    script = ps.to_array_batch_script("by-hand", abs, [1], comment=comment, hold=True).script_path
    job_id = slurm.run("sbatch", "--parsable", script).strip()
    assert slurm.run("squeue", "--noheader", f"--jobs={job_id}", "--format=%k").startswith(
        f"{comment} picklesubmit:"
    )


@pytest.mark.parametrize(
    ("options", "visible", "own"),
    [
        ({"gpus": 1}, [1], [1]),
        ({"gpus": "a100:3"}, [3], [3]),
        ({"gres": "gpu:v100:2"}, [2], [2]),
        ({"gpus_per_node": "2", "nodes": 2}, [2, 2], [2, 2]),
        ({"gpus": 2, "nodes": 2}, [1, 1], [1, 1]),
        ({"gpus_per_task": 2, "ntasks": 2}, [4, 4], [2, 2]),
        ({"gpus": 0}, [0], [0]),
    ],
)
def test_the_task_sees_its_gpus(slurm, options, visible, own):
    def task():
        return [
            gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu
        ], ps.context().gpus

    ranks = ps.submit_array(task, [()], partition="gpu", **options)[0].rank_results(PATIENCE)
    assert [len(seen) for seen, _ in ranks] == visible
    assert [len(share) for _, share in ranks] == own
    if "gpus_per_task" in options:
        assert ranks[0][1] + ranks[1][1] == ranks[0][0]


def test_an_exclusive_node_still_has_one_rank_and_the_step_gets_its_cpus(slurm):
    def task():
        return [
            os.environ[name] for name in ("SLURM_STEP_NUM_TASKS", "SLURM_CPUS_PER_TASK", "SLURM_JOB_NAME")
        ]

    sweep = ps.submit_array(task, [()], exclusive=True, cpus_per_task=2, srun_flags=["--job-name step"])
    assert sweep[0].rank_results(PATIENCE)[0][:2] == ["1", "2"]
    steps = until(
        lambda: slurm.run("sacct", "-nP", f"--jobs={sweep.job_ids[0]}.0", "--format=JobName,AllocCPUS")
    )
    assert steps.split()[-1] == "step|2"


def test_python_is_the_very_process_that_srun_started(slurm):
    sweep = ps.submit_array(
        lambda: os.getpid() - int(os.environ["SLURM_TASK_PID"]), [()], setup_commands="true"
    )
    assert sweep.results(PATIENCE) == [0]


def test_export_none_still_lets_environment_through(slurm, monkeypatch):
    monkeypatch.setenv("PRIVATE", "x")
    sweep = ps.submit_array(os.getenv, ["PRIVATE", "GIVEN"], export="NONE", environment={"GIVEN": "a,b"})
    assert sweep.results(PATIENCE) == [None, "a,b"]


def test_slurm_sends_the_chosen_warning(slurm):
    def task():
        until(lambda: ps.context().stop_requested)
        return callable(signal.getsignal(signal.SIGUSR2)), signal.getsignal(signal.SIGURG) == signal.SIG_DFL

    sweep = ps.submit_array(task, [()], time=2, signal=signal.SIGUSR2, signal_delay="80s")
    assert sweep.results(PATIENCE) == [(True, True)]


def test_a_dependency_holds_tasks_back_and_its_failure_ends_them(slurm):
    first = ps.submit_array(lambda: 1 / len(gated("a")[:0]), [()])
    after_ok = ps.submit_array(abs, [-1], dependency=f"afterok:{first.job_ids[0]}")
    after_any = ps.submit_array(abs, [-2], dependency=[f"afterany:{first.job_ids[0]}"])
    has_started("a")
    assert until(lambda: after_any[0].reason) == "Dependency"
    open_gate()
    assert after_any.results(PATIENCE) == [2]
    with pytest.raises(ps.TaskCancelled, match="dependency='afterok"):
        after_ok.results(PATIENCE)


def test_a_refusal_has_slurms_words_and_leaves_nothing(slurm):
    with pytest.raises(ps.SubmitError, match="(?i)invalid partition"):
        ps.submit_array(abs, [1], partition="nowhere")
    assert os.listdir() == []
